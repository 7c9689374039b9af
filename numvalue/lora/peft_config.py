"""The `LoraConfig` that saves our record with itself. This module imports peft, so import it only when needed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel

from numvalue.lora.record import Recorder, hub_id
from numvalue.modeling.card import add_usage


@dataclass
class NumValueLoraConfig(LoraConfig):
    numvalue: Recorder | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """A plain `LoraConfig`'s, with the backbone's name.

        The attribute stays empty over an attached model. With a name in it, peft would see that the vocabulary
        has grown, and save the whole embedding matrix.
        """
        values: dict[str, Any] = super().to_dict()
        if (recorder := values.pop("numvalue")) is not None:
            values.update(base_model_name_or_path=recorder.record.backbone, revision=self.revision)
        return values

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        if self.numvalue is not None:
            self.numvalue.record.revision = self.revision
            self.numvalue.save(Path(save_directory))
        super().save_pretrained(save_directory, **kwargs)


def _upload_with_card(model: Any, working_dir: str, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    recorder = getattr(model.active_peft_config, "numvalue", None)
    if recorder is not None and recorder.is_numvalue:
        base, options = hub_id(recorder.record.backbone), recorder.record.attached or {}
        add_usage(Path(working_dir), adapter=True, name=repo_id, base_model=base, options=options)
    return _upload(model, working_dir, repo_id, *args, **kwargs)


# `push_to_hub` writes a blank card over the saved one, and peft picks the model's class, so no subclass can step in.
_upload, PeftModel._upload_modified_files = PeftModel._upload_modified_files, _upload_with_card
