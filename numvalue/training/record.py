"""A run folder: what it says about its run, its model and card, and their upload to the hub."""

import hashlib
import logging
import platform
import shlex
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue import processes
from numvalue.data.corpus import files_of
from numvalue.data.files import paths_of
from numvalue.errors import NumValueError, explaining
from numvalue.eval.report import PART_FILES, PLOT_FILE, PREDICTIONS_FILE, RESULTS_FILE, against_untouched, headline
from numvalue.folders import drafted, filling, in_use, naming_full_disk, read_json, write_json, writing
from numvalue.lora.record import hub_id
from numvalue.modeling.card import ANY_NAME, CARD_FILE, usage
from numvalue.plugins import plugins_in
from numvalue.pretrained import MODEL_MARKS
from numvalue.training.logs import LOG_FILE
from numvalue.training.recipe import LONGER_KEYS, Recipe
from numvalue.training.recipe_files import load_recipe, save_recipe

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECIPE_FILE, RUN_FILE = "recipe.yaml", "run.json"
_PACKAGES = ("numvalue", "torch", "transformers", "tokenizers")
# What a resumed run may change, by how its key starts: how far it goes, and what it reports.
_LENGTH, _REPORTS = ("max_steps", "num_train_epochs"), ("save_", "logging_", "eval_", "per_device_eval_", "hub_")
_MAY_CHANGE = {"training": (*_LENGTH, *_REPORTS, "push_to_hub", "dataloader_num_workers"), "eval": LONGER_KEYS}
_SHARED = ("*.safetensors", "*.json", "*.jinja", "additional_chat_templates/*.jinja", "*.model", "merges.txt")
_NAMED = (RECIPE_FILE, "modeling_numvalue.py")


def stored_recipe(folder: Path) -> Path:
    if not (folder / RECIPE_FILE).is_file():
        raise NumValueError(f"{folder} holds no run to resume. Check --out, or leave out --resume to start one.")
    return folder / RECIPE_FILE


def has_begun(folder: Path) -> bool:
    """Whether there is a run to resume, rather than an unused folder."""
    return in_use(folder) and bool(stored_recipe(folder))


def built_in(folder: Path, unknown: str | None = None) -> str | None:
    """The name of the built-in recipe that the run began with, or None. A run that has no such note gives `unknown`."""
    return _facts(folder).get("built_in", unknown) if (folder / RUN_FILE).exists() else unknown


def _facts(folder: Path) -> dict[str, Any]:
    problem = "is missing or damaged. Restore it, or start anew with another --out."
    return read_json(folder / RUN_FILE, FORMAT_VERSION, problem)


def start(folder: Path, recipe: Recipe, seed: int, built_in: str | None) -> None:
    """The recipe comes first: with it alone, the run can be resumed."""
    with drafted(folder / RECIPE_FILE) as draft:
        save_recipe(recipe, draft)
    packages = _PACKAGES if recipe.lora is None else (*_PACKAGES, "peft")
    versions = {"python": platform.python_version(), **{name: version(name) for name in packages}}
    facts = {"seed": seed, "processes": processes.count(), "versions": versions, "sha256": digests(recipe)}
    facts |= {"code": code} if (code := code_digests(recipe)) else {}
    write_json(folder / RUN_FILE, {"format_version": FORMAT_VERSION, **facts, "built_in": built_in})


def check_same_run(folder: Path, recipe: Recipe) -> None:
    """Refuse to resume with other settings, other data, other code of a plugin or another number of processes."""
    before, now = load_recipe(stored_recipe(folder)).model_dump(), recipe.model_dump()
    for section in ("backbone", "method", "data", "training", "lora", "eval"):
        old, new = before[section] or {}, now[section] or {}
        for key in {**old, **new}:
            was, asked = old.get(key), new.get(key)
            if was != asked and not key.startswith(_MAY_CHANGE.get(section, ())):
                raise NumValueError(
                    f"{folder} was started with {section}.{key} = {was!r}, not {asked!r}. "
                    "Resume without a recipe and without that setting, or start anew with another --out."
                )
    if not (folder / RUN_FILE).exists() and not (folder / LOG_FILE).exists():
        return  # it was killed before its first step
    facts = _facts(folder)
    if facts.get("sha256") != digests(recipe):
        raise NumValueError(f"A data file has changed since {folder} was started. Restore it, or choose another --out.")
    for part, digest in code_digests(recipe).items():
        if facts.get("code", {}).get(part, digest) != digest:
            raise NumValueError(
                f"The code of the {part} has changed since {folder} was started. Restore it, or start anew elsewhere."
            )
    if (count := facts.get("processes", 1)) != processes.count():
        raise NumValueError(
            f"{folder} was started in {count} process(es), not {processes.count()}, so its batches would change. "
            f"Resume it with: {resume_command(folder, count)}"
        )


def resume_command(folder: Path, count: int) -> str:
    launcher = f"torchrun --nproc_per_node {count} -m " if count > 1 else ""
    return f"{launcher}numvalue train --out {shlex.quote(str(folder))} --resume"


def watching_disk(folder: Path) -> AbstractContextManager[None]:
    return naming_full_disk(folder, f"Then go on with: {resume_command(folder, processes.count())}")


def save_model(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Replace the folder's model, and remove the former one's scores.

    The config goes first and comes last, so a folder that has one holds a whole model.
    """
    with watching_disk(folder), filling(folder, MODEL_MARKS) as draft:
        model.save_pretrained(draft)  # not trainer.save_model, which adds a pickle
        tokenizer.save_pretrained(draft)
        for name in (CARD_FILE, RESULTS_FILE, PREDICTIONS_FILE, *PART_FILES.values(), PLOT_FILE, *MODEL_MARKS):
            (folder / name).unlink(missing_ok=True)


def write_plot(folder: Path, results: dict[str, Any]) -> None:
    from numvalue.eval.plots import draw_run  # matplotlib is slow to import, and only one process needs it

    draw_run(results, folder / PLOT_FILE)


def write_card(folder: Path, recipe: Recipe, steps: int, results: dict[str, Any] | None) -> None:
    name, adapter = recipe.method.name, recipe.lora is not None and recipe.method.name != "calculator"
    kinds = {"numvalue": "value-aware numbers", "plain": "plain tokens", "calculator": "a calculator head"}
    kind = kinds.get(name, f"the number method {name}")
    facts: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "text-generation"}
    base = hub_id(recipe.backbone.name) if recipe.backbone.pretrained else None
    lines = [
        f"---\n{ModelCardData(**facts, tags=['numvalue'], base_model=base).to_yaml()}\n---",
        f"# A causal language model with {kind}",
        f"Trained with numvalue for {steps} steps. `{RECIPE_FILE}` has the settings.",
    ]
    if results is not None:
        how = "By greedy generation on the run's test set" if "predictions" in results else "On the run's test text"
        lines.append(f"{how}: {headline(results)}.")
        lines += [f"{line}." for line in against_untouched(results)]
    if recipe.method.rival:
        lines.append("It reads and writes rewritten text: open it with `numvalue.load`, and call `numvalue.complete`.")
    if name == "numvalue":
        lines.append("The method is from arXiv:2601.09706.")
    if adapter or recipe.method.attaches or name == "calculator":
        own_data = recipe.data.file or recipe.data.dataset or recipe.eval.file  # which a card must not give away
        prompt = None if own_data or results is None else results["predictions"][0]["prompt"]
        options = recipe.method.attach_options if name == "numvalue" else {}
        lines.append(usage(adapter=adapter, prompt=prompt, options=options))
    with writing(folder / CARD_FILE) as file:
        file.write("\n\n".join(lines) + "\n")


def digests(recipe: Recipe) -> dict[str, str]:
    files = {"data.file": recipe.data.file, "eval.file": recipe.eval.file}
    return {key: " ".join(map(digest_of, paths_of(named))) for key, named in files.items() if named is not None}


def code_digests(recipe: Recipe) -> dict[str, str]:
    """Of each encoder, head and loss of the user's own, under a key such as `loss overshoot`."""
    return {part: plugin.digest for part, plugin in plugins_in(dict(recipe.method)).items() if plugin.digest}


def digest_of(path: Path) -> str:
    if path.is_dir():
        listing = "".join(f"{digest_of(each)} {each.relative_to(path).as_posix()!a}\n" for each in files_of(path))
        return hashlib.sha256(listing.encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_repository(recipe: Recipe) -> str | None:
    """The id to push to, if any. It is made before training, so that a missing token shows at once."""
    given = recipe.training.arguments
    if not given.get("push_to_hub"):
        return None
    remedy = "Check the name and HF_TOKEN, or remove training.push_to_hub."
    with explaining(f"Cannot push to {given['hub_model_id']}:", remedy, Exception):  # its errors share no other base
        return HfApi().create_repo(given["hub_model_id"], private=given.get("hub_private_repo"), exist_ok=True).repo_id


def push(folder: Path, recipe: Recipe, repository: str) -> None:
    """The finished run in one commit. `Trainer`'s own push would add its pickles, and a card without our usage."""
    paths = {path for pattern in (*_SHARED, *_NAMED) for path in folder.glob(pattern) if path.name[0] != "."}
    card = (folder / CARD_FILE).read_text(encoding="utf-8").replace(ANY_NAME, repository)
    files = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in sorted(paths)]
    files.append(CommitOperationAdd(CARD_FILE, card.encode()))
    api, branch = HfApi(), recipe.training.arguments.get("hub_revision")
    remedy = f"The run is saved. Try again with: {resume_command(folder, processes.count())}"
    with explaining(f"Cannot push to {repository}:", remedy, Exception):
        if branch is not None:
            api.create_branch(repository, branch=branch, exist_ok=True)
        api.create_commit(repository, operations=files, commit_message="Upload a numvalue run", revision=branch)
    logger.info("Pushed to %s.", repository)
