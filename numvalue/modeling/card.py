"""The part of a model card that says how to install and load."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from numvalue.modeling.configuration import INSTALL_COMMAND
from numvalue.plugins import plugins_in

CARD_FILE = "README.md"
_PEFT_INSTALL_COMMANDS = 'pip install "PATH_TO_CLONE[peft]"\n# or: pip install "numvalue[peft] @ git+REPOSITORY_URL"'

ANY_NAME = "FOLDER_OR_HUB_ID"
_BLANK_TITLE = "# Model Card for Model ID"  # of the form that transformers and peft leave unfilled


def usage(*, adapter: bool, name: str = ANY_NAME, prompt: str | None = None, options: Mapping[str, Any]) -> str:
    """`options` are those of `attach`."""
    commands = _PEFT_INSTALL_COMMANDS if adapter else INSTALL_COMMAND
    what = "This is a LoRA adapter, and `load` fetches its backbone too. " if adapter else ""
    if own := plugins_in({key: options.get(key) for key in ("encoder", "heads")}):  # it loads without its losses
        names = " and ".join(f"`{key.partition(' ')[2]}`" for key in own)
        what += f"First import the module that registers {names}. "
        if modules := sorted({each.module for each in own.values() if each.module}):
            flags = " ".join(f"--plugin {module}" for module in modules)
            what += f"That is `import {', '.join(modules)}`, or `{flags}` in a command. It is not in this folder. "
    return (
        f"## Use\n\n{what}Loading needs numvalue, which is not on PyPI. Install it from its repository:\n\n"
        f"```sh\n{commands}\n```\n\n"
        f'```python\nimport numvalue\n\nmodel, tokenizer = numvalue.load("{name}")\n'
        f"print(numvalue.complete(model, tokenizer, [{json.dumps(prompt or '12.5 + 7 =')}]))\n```"
    )


def add_usage(
    folder: Path, *, adapter: bool, name: str = ANY_NAME, base_model: str | None = None, options: Mapping[str, Any]
) -> None:
    """Add `usage` to the folder's card, and keep whatever someone has written in it."""
    path = folder / CARD_FILE
    card: Any = ModelCard.load(path) if path.exists() else ModelCard(f"---\ntags: []\n---\n{_BLANK_TITLE}")
    text = card.text.strip()
    if text.startswith(_BLANK_TITLE):
        text = "# A causal language model with value-aware numbers\n\nThe method is from arXiv:2601.09706."
    if "numvalue.load(" not in text:
        text += f"\n\n{usage(adapter=adapter, options=options)}"
    card.text = f"\n{text.replace(ANY_NAME, name)}\n"
    card.data.tags = list(dict.fromkeys([*(card.data.tags or ()), "numvalue"]))
    card.data.library_name = "peft" if adapter else "transformers"
    card.data.pipeline_tag = "text-generation"
    card.data.base_model = base_model or card.data.base_model or None
    card.save(path)


class CardMixin:
    """`push_to_hub` and `save_pretrained(push_to_hub=True)` both write their own card last, and then call this."""

    config: Any

    def _upload_modified_files(self, working_dir: str, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        add_usage(Path(working_dir), adapter=False, name=repo_id, options=vars(self.config))
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)  # type: ignore[misc]
