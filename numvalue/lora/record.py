"""`numvalue_adapter.json`: what it takes, beside peft's own files, to build the model under an adapter again."""

import json
import logging
import math
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from numvalue.errors import explaining
from numvalue.folders import read_json, write_json
from numvalue.modeling.card import add_usage
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.pretrained import first_values, origin, sample_weights

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD_FILE = "numvalue_adapter.json"
START_FILE = "numvalue_start.safetensors"  #: our parts as `attach` made them, which `disable_adapter()` goes back to

# These describe one copy of a model's files, or one process.
_NOT_SETTINGS = ("architectures", "auto_map", "dtype", "quantization_config", "transformers_version", "use_cache")
# A backbone keeps its own. In an earlier format, the last two differ from those that it is loaded with.
_OF_THE_BACKBONE = ("vocab_size", "format_version", "place_attention")


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    backbone: str | None  #: the folder or hub id under the adapter
    revision: str | None = None
    subfolder: str | None = None
    dtype: str | None = None
    quantization: dict[str, Any] | None = None
    settings: dict[str, Any] = {}  #: of its config, as they were in training
    sample: dict[str, list[float]] = {}  #: the first values of some of its matrices
    attached: dict[str, Any] | None = None  #: the `NumValueConfig`, if `attach` came between it and the adapter
    num_bias: float | None = None  #: the output layer's for `<num>`, which peft does not keep
    generation_config: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path, FORMAT_VERSION, "is damaged. Restore it, or save the adapter again.")
        with explaining(f"{path} is damaged:", "Restore it, or save the adapter again.", ValidationError):
            return cls.model_validate(content)

    @property
    def adds_num(self) -> bool:
        """Whether `attach` gave the backbone a row for `<num>`."""
        return self.attached is not None and self.attached.get("num_token", True)

    def apply_settings(self, config: PreTrainedConfig) -> None:
        own = settings(config)
        for name, value in self.settings.items():
            if name in own and own[name] != value and name not in _OF_THE_BACKBONE:
                setattr(config, name, value)

    def differs_from(self, backbone: PreTrainedModel) -> str | None:
        """The name of a matrix that is not the one that the adapter was trained over."""
        weights = dict(backbone.named_parameters(remove_duplicate=False))
        rounded = self.quantization or str(backbone.dtype) != f"torch.{self.dtype}"
        for name, values in self.sample.items():
            found = first_values(weights[name]) if name in weights else None
            if found and not all(
                math.isclose(one, other, rel_tol=0.01 if rounded else 0, abs_tol=1e-7)
                for one, other in zip(found, values, strict=False)
            ):
                return name
        return None


class Recorder:
    """Made before peft changes `model`, and kept by the adapter's config, which peft asks to save itself."""

    def __init__(self, model: Any, record: Record | None = None) -> None:
        """With the `record` that it was loaded from, an adapter goes on naming the same backbone."""
        self.config, self.origin = model.config, origin(model)
        self.generation_config = model.generation_config
        self.is_numvalue = isinstance(model, NumValueForCausalLM)
        self.is_attached = self.is_numvalue and not model.name_or_path
        base = model.backbone if self.is_attached else model
        name = base.name_or_path or None
        quantization = getattr(base.config, "quantization_config", None)
        adds_num = self.is_attached and model.config.num_token
        bias = getattr(model.get_output_embeddings(), "bias", None) if adds_num else None
        self.record = Record(
            backbone=str(Path(name).absolute()) if name and Path(name).is_dir() else name,
            revision=origin(base).revision,
            subfolder=origin(base).subfolder,
            dtype=str(base.dtype).removeprefix("torch."),
            quantization=None if quantization is None else quantization.to_dict(),
            sample=sample_weights(base),
            num_bias=None if bias is None else bias[self.config.num_token_id].item(),
        )
        if name and Record(backbone=name, sample=origin(base).sample).differs_from(base):
            self.record.backbone = None
            logger.warning(
                "These weights are no longer those of %s, so an adapter over them will not load by itself. "
                "First save this model and load it again, or merge the adapter in the end and save that.",
                name,
            )
        if record is not None and name is None:
            self.record.backbone, self.record.revision = record.backbone, record.revision
            self.record.subfolder = record.subfolder
        parts = model.parts().items() if self.is_attached else ()
        self.start = {
            f"{part}.{name}": each.to("cpu", copy=True)
            for part, module in parts
            for name, each in module.state_dict().items()
            if isinstance(each, Tensor)
        }

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def save(self, folder: Path) -> None:
        record = self.record
        record.settings = settings(self.config.text_config if self.is_attached else self.config)
        record.attached = settings(self.config) if self.is_attached else None
        record.generation_config = json.loads(self.generation_config.to_json_string(ignore_metadata=True))
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / RECORD_FILE, record.model_dump())
        if self.start:
            save_file({name: each.contiguous() for name, each in self.start.items()}, folder / START_FILE)
        if self.origin.tokenizer is not None:
            self.origin.tokenizer.save_pretrained(folder)
        if self.is_numvalue:
            add_usage(folder, adapter=True, base_model=hub_id(record.backbone), options=record.attached or {})
        if record.backbone is None:
            logger.warning(
                "The adapter in %s names no backbone, since its own came from no folder or hub id. Keep that "
                "backbone, and load with numvalue.load(adapter, backbone=...). Or merge the adapter and save that.",
                folder,
            )


def hub_id(name: str | None) -> str | None:
    """The hub refuses a card whose `base_model` is a path."""
    return None if name is None or Path(name).is_absolute() or Path(name).is_dir() else name


def settings(config: PreTrainedConfig) -> dict[str, Any]:
    values = json.loads(config.to_json_string(use_diff=False))
    left_out = {*_NOT_SETTINGS, *config.sub_configs}
    return {name: value for name, value in values.items() if name not in left_out and not name.startswith("_")}
