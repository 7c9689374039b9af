"""`training.push_to_hub`. `Trainer`'s own would push its pickles, and a card that does not say how to load."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from numvalue.errors import NumValueError
from numvalue.modeling.card import ANY_NAME, CARD_FILE
from numvalue.training.recipe import Recipe
from numvalue.training.record import RECIPE_FILE, resume_command

logger = logging.getLogger(__name__)

_SHARED = ("*.safetensors", "*.json", "*.jinja", "additional_chat_templates/*.jinja", "*.model", "merges.txt")
_NAMED = (RECIPE_FILE, "modeling_numvalue.py")


def open_repository(recipe: Recipe) -> str | None:
    """The id to push to, if any. It is made before training, so that a missing token shows at once."""
    given = recipe.training.arguments
    if not given.get("push_to_hub"):
        return None
    with _refusals(given["hub_model_id"], "Check the name and HF_TOKEN, or remove training.push_to_hub."):
        return HfApi().create_repo(given["hub_model_id"], private=given.get("hub_private_repo"), exist_ok=True).repo_id


def push(folder: Path, recipe: Recipe, repository: str, processes: int) -> None:
    """The finished run in one commit, without its checkpoints, logs and predictions."""
    paths = {path for pattern in (*_SHARED, *_NAMED) for path in folder.glob(pattern) if path.name[0] != "."}
    card = (folder / CARD_FILE).read_text(encoding="utf-8").replace(ANY_NAME, repository)
    files = [CommitOperationAdd(path.relative_to(folder).as_posix(), path) for path in sorted(paths)]
    files.append(CommitOperationAdd(CARD_FILE, card.encode()))
    api, branch = HfApi(), recipe.training.arguments.get("hub_revision")
    with _refusals(repository, f"The run is saved. Try again with: {resume_command(folder, processes)}"):
        if branch is not None:
            api.create_branch(repository, branch=branch, exist_ok=True)
        api.create_commit(repository, operations=files, commit_message="Upload a numvalue run", revision=branch)
    logger.info("Pushed to %s.", repository)


@contextmanager
def _refusals(repository: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of the hub's HTTP client share no narrower base with its own
        cause = " ".join(str(error).split()).rstrip(".")
        raise NumValueError(f"Cannot push to {repository}: {cause}. {remedy}") from error
