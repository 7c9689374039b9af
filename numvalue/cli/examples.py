"""The examples that a command scores a run on."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numvalue
from numvalue.cli.shared import load
from numvalue.data import Example
from numvalue.data.corpus import holds_text
from numvalue.data.example import as_chat
from numvalue.data.tables import MissingColumn
from numvalue.errors import NumValueError
from numvalue.eval.report import PREDICTIONS_FILE

logger = logging.getLogger(__name__)


def load_with_examples(
    run: str, data: Path | None, chat: bool | None = None, **columns: str | None
) -> tuple[list[Example], Any, Any]:
    """The examples of `data`, or else the run's own test set, or else NUPA's; and the model and its tokenizer."""
    own = Path(run, PREDICTIONS_FILE)
    trained = {} if data is None and own.is_file() else trained_on(Path(run))  # its own rows say what they are
    examples = None if data is None else _read(data, trained, **columns)  # a bad file is refused before the load
    model, tokenizer = load(run)
    if examples is None:
        logger.info("Scoring the run's own test set." if own.is_file() else "Scoring NUPA's test split.")
        examples = numvalue.data.read(own) if own.is_file() else numvalue.data.nupa.generate()
    if asks_in_chat(model.config, trained) if chat is None else chat:
        examples = list(map(as_chat, examples))
    return examples, model, tokenizer


def asks_in_chat(config: Any, trained: dict[str, Any]) -> bool:
    """Whether a command's prompts are a user's turns by default: by a calculator's config, or by `trained_on`."""
    return bool(getattr(config, "chat", False) or trained.get("chat"))


def _read(path: Path, trained: dict[str, Any], **asked: str | None) -> list[Example]:
    """Columns that are not asked for have the names that the run trained with, or else the usual ones."""
    given = {key: name for key, name in asked.items() if name is not None}
    own: dict[str, str] = {key: trained[key] for key in ("prompt_column", "completion_column") if key in trained}
    try:
        return numvalue.data.read(path, **{**own, **given})
    except MissingColumn as error:
        with suppress(MissingColumn):
            return numvalue.data.read(path, **given)
        if not given and holds_text(path, ("prompt", "completion")):
            raise NumValueError(
                f"{error} If it is raw text, score it with numvalue eval RUN --perplexity FILE."
            ) from None
        raise error


def trained_on(run: Path) -> dict[str, Any]:
    """The `data` section of the recipe that a run or one of its checkpoints comes from, if it is one."""
    from numvalue.training.recipe_files import load_recipe
    from numvalue.training.record import RECIPE_FILE, RUN_FILE

    run = run.parent if run.name.startswith("checkpoint-") else run
    if not ((run / RECIPE_FILE).is_file() and (run / RUN_FILE).is_file()):
        return {}
    without_losses: dict[str, Any] = {"method.losses": {}, "method.cross_entropy": {}}  # a plain model needs no plugin
    return load_recipe(run / RECIPE_FILE, without_losses).data.model_dump()
