"""What a run folder says about its run, and how a run is taken up again."""

import hashlib
import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from numvalue.errors import NumValueError, check_version
from numvalue.eval.report import headline
from numvalue.folders import write_json
from numvalue.modeling.configuration import INSTALL_COMMAND
from numvalue.training.recipe import Recipe
from numvalue.training.recipe_files import load_recipe, save_recipe

FORMAT_VERSION = 1
RECIPE_FILE, RUN_FILE = "recipe.yaml", "run.json"

_PACKAGES = ("numvalue", "torch", "transformers", "tokenizers")
# What a resumed run may change: how far it goes, and what it reports on the way.
_MAY_CHANGE = (
    "max_steps",
    "num_train_epochs",
    "save_",
    "logging_",
    "eval_",
    "per_device_eval_",
    "dataloader_num_workers",
)


def stored_recipe(folder: Path) -> Path:
    if not (folder / RECIPE_FILE).is_file():
        raise NumValueError(f"{folder} holds no run to resume. Check --out, or leave out --resume to start one.")
    return folder / RECIPE_FILE


def start(folder: Path, recipe: Recipe, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    versions = {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
    facts = {"format_version": FORMAT_VERSION, "seed": seed, "versions": versions, "sha256": _digests(recipe)}
    write_json(folder / RUN_FILE, facts)
    save_recipe(recipe, folder / RECIPE_FILE)


def check_same_run(folder: Path, recipe: Recipe) -> None:
    """Refuse to resume with other settings or other data."""
    before, now = load_recipe(stored_recipe(folder)).model_dump(), recipe.model_dump()
    for section in ("backbone", "method", "data", "training", "eval"):
        for key in sorted({*before[section], *now[section]}):
            was, asked = before[section].get(key), now[section].get(key)
            if was != asked and not (section == "training" and key.startswith(_MAY_CHANGE)):
                raise NumValueError(
                    f"{folder} was started with {section}.{key} = {was!r}, not {asked!r}. "
                    "Resume without a recipe and without that setting, or start anew with another --out."
                )
    facts = json.loads((folder / RUN_FILE).read_text(encoding="utf-8"))
    check_version(f"{folder / RUN_FILE}: format_version", facts.get("format_version"), FORMAT_VERSION)
    if facts["sha256"] != _digests(recipe):
        raise NumValueError(f"A data file has changed since {folder} was started. Restore it, or choose another --out.")


def last_checkpoint(folder: Path) -> tuple[Path | None, int]:
    """The newest whole checkpoint and its step. `Trainer` writes its state last, so that shows which are whole."""
    found: tuple[Path | None, int] = (None, 0)
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            step = json.loads(state.read_text(encoding="utf-8"))["global_step"]
        except json.JSONDecodeError:
            continue
        if step > found[1]:
            found = (state.parent, step)
    return found


def write_card(folder: Path, recipe: Recipe, steps: int, results: dict[str, Any] | None) -> None:
    plain = recipe.method.name == "plain"
    lines = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [numvalue]\n---",
        f"# A causal language model with {'plain tokens' if plain else 'value-aware numbers'}",
        f"Trained with numvalue for {steps} steps. `{RECIPE_FILE}` has the settings.",
    ]
    if results is not None:
        lines.append(f"By greedy generation on the run's test set: {headline(results)}.")
    if not plain:
        lines += [
            "The method is from arXiv:2601.09706. Loading needs numvalue, which is not on PyPI. Install it from its "
            f"repository with `{INSTALL_COMMAND}`.",
            '```python\nimport numvalue\n\nmodel, tokenizer = numvalue.load("FOLDER_OR_HUB_ID")\n```',
        ]
    (folder / "README.md").write_text("\n\n".join(lines) + "\n", encoding="utf-8")


def _digests(recipe: Recipe) -> dict[str, str]:
    digests = {}
    for key, path in (("data.file", recipe.data.file), ("eval.file", recipe.eval.file)):
        if path is not None:
            with open(path, "rb") as file:
                digests[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
