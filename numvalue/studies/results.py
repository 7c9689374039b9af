"""A trial's small results file, which is all that a study's page is made from."""

import hashlib
import json
import logging
import math
from collections.abc import Iterable
from decimal import Context, Decimal
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
from pydantic import BaseModel

from numvalue.data.nupa.tasks import TASKS
from numvalue.errors import NumValueError
from numvalue.eval.quantities import final_answers, numeric_metrics, paired_values, value_match
from numvalue.eval.report import METRICS, bucket
from numvalue.folders import read_json, writing
from numvalue.numerals import NO_NUM, plainly
from numvalue.studies.study import Trial
from numvalue.training.recipe_files import validated
from numvalue.training.record import code_digests, digest_of, digests

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "config.json", "tokenizer*.json", "*.jinja")
_QUIET = Context(traps=[])  # what is no number becomes NaN


class Scores(BaseModel):
    items: int
    digest: str  #: of the prompts and their answers, in order
    metrics: dict[str, float | None]
    right: str  #: 1 or 0 for each item
    by_length: dict[int, float]  #: exact match, as are the next two
    by_task: dict[str, float]
    by_bucket: dict[str, float]
    values: tuple[list[float], list[float]] | None = None  #: true and written, if all are numbers and not NUPA's

    @classmethod
    def of(cls, predictions: list[dict[str, Any]]) -> "Scores":
        frame = pd.DataFrame(predictions).sort_values("length", kind="stable")
        frame["bucket"] = [bucket(*pair) for pair in zip(frame["task"], frame["length"], strict=True)]
        asked = json.dumps([(each["prompt"], each["completion"]) for each in predictions])
        asked = asked.replace(NO_NUM, "")  # a label's mark does not make it another test
        groups: dict[str, Any] = {
            f"by_{key}": frame.groupby(key, sort=False)["exact_match"].mean().to_dict()
            for key in ("length", "task", "bucket")
        }
        values = paired_values(predictions)
        numeric = (numeric_metrics(*values[:2]) if values else {}) | value_match(predictions)
        if values and not frame["task"].isin(list(TASKS)).all():
            groups["values"] = values[0].tolist(), values[1].tolist()
        return cls(
            items=len(predictions),
            digest=hashlib.sha256(asked.encode()).hexdigest(),
            metrics={**{name: frame[name].mean() for name in METRICS}, "mape": mape(predictions), **numeric},
            right="".join(str(each["exact_match"]) for each in predictions),
            **groups,
        )


class Result(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    sources: dict[str, str] = {}  #: those of `sources_of`
    versions: dict[str, str]
    steps: int
    parameters: int | None = None
    trained_parameters: int | None = None
    seconds: float | None  #: of training and scoring. None for a run that was resumed
    core_seconds: float | None
    curve: dict[int, float]  #: the periodic exact match, by step
    test: Scores
    longer: Scores | None
    hard: float | None = None  #: exact match on NUPA's hard cases, at the greatest trained length


def mape(predictions: Iterable[dict[str, Any]]) -> float | None:
    """In percent, over the answers that are not 0. A prediction that is no number counts as 0, so as 100%."""
    errors = []
    for each in predictions:
        true, written = map(_value, final_answers(each))
        if not true.is_finite():
            return None
        if true:
            errors.append(100.0 if written.is_nan() else 100 * abs(float(_QUIET.divide(written, true)) - 1))
    return fmean(errors) if errors and math.isfinite(sum(errors)) else None


def _value(text: str) -> Decimal:
    top, _, bottom = plainly(text).partition("/")
    return _QUIET.divide(_QUIET.create_decimal(top), _QUIET.create_decimal(bottom or 1) or Decimal("NaN"))


def settings_of(trial: Trial) -> dict[str, Any]:
    """By dotted key. Defaults are left out and data files stand as hashes, so another release or machine agrees."""
    recipe = trial.recipe.model_dump(mode="json", exclude_defaults=True, exclude={"format_version"})
    flat = {f"{name}.{key}": value for name, section in recipe.items() for key, value in section.items()}
    lora = {} if trial.recipe.lora is None else {"lora": True}
    return flat | lora | digests(trial.recipe) | ({"longer": trial.longer.model_dump()} if trial.longer else {})


def sources_of(trial: Trial) -> dict[str, str]:
    """Hashes of what the settings only name, and this machine may lack: plugins, and a backbone's folder."""
    found = {f"the code of the {part}": digest for part, digest in code_digests(trial.recipe).items()}
    for key in ("name", "tokenizer"):
        if (name := getattr(trial.recipe.backbone, key)) and Path(name).is_dir():
            files = sorted(path for pattern in _MODEL_FILES for path in Path(name).glob(pattern))
            hashes = (_digest_once(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size) for path in files)
            found[f"the folder in backbone.{key}"] = hashlib.sha256("".join(hashes).encode()).hexdigest()
    return found


@cache
def _digest_once(path: Path, *state: int) -> str:
    return digest_of(path)


def path_of(folder: Path, trial: Trial) -> Path:
    return folder / "results" / f"{trial.name}.json"


def save(folder: Path, trial: Trial, result: Result) -> None:
    path = path_of(folder, trial)
    path.parent.mkdir(exist_ok=True)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in result.model_dump(mode="json").items())
    with writing(path) as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def load(folder: Path, trial: Trial) -> Result | None:
    """None if the trial has not ended. A result from other settings, data or code is refused."""
    if not (path := path_of(folder, trial)).exists():
        return None
    content = read_json(path, FORMAT_VERSION, "is damaged. Restore it, or delete it to have it made again.")
    result, asked = validated(Result, content, str(path)), settings_of(trial)
    run = folder / "runs" / trial.name
    remedy = f"Choose another --out or another name for the method, or delete that file and {run}."
    for key in {**result.settings, **asked}:
        if result.settings.get(key) != asked.get(key):
            was, now = (repr(each[key]) if key in each else "its default" for each in (result.settings, asked))
            change = f"a {key} whose content differs" if key.endswith(".file") else f"{key} = {was}, not {now}"
            raise NumValueError(f"{path} was made with {change}. {remedy}")
    for source, digest in sources_of(trial).items():
        if source not in result.sources:
            logger.warning("%s does not record %s. If that has changed since: %s", path, source, remedy)
        elif result.sources[source] != digest:
            raise NumValueError(f"{path} was made before {source} changed. {remedy}")
    return result
