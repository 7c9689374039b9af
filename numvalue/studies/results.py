"""A trial's small results file, which is all that a study's page is made from."""

import hashlib
import json
import math
from collections.abc import Iterable
from decimal import Context, Decimal
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
from pydantic import BaseModel

from numvalue.data.nupa.tasks import TASKS
from numvalue.errors import NumValueError
from numvalue.eval import answers
from numvalue.eval.quantities import numeric_metrics, paired_values
from numvalue.eval.report import METRICS, bucket
from numvalue.folders import read_json, writing
from numvalue.studies.study import Trial
from numvalue.training.recipe_files import validated
from numvalue.training.record import digests

FORMAT_VERSION = 1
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
        groups: dict[str, Any] = {
            f"by_{key}": frame.groupby(key, sort=False)["exact_match"].mean().to_dict()
            for key in ("length", "task", "bucket")
        }
        values = paired_values(predictions)
        numeric = numeric_metrics(*values[:2]) if values else {}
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
    versions: dict[str, str]
    steps: int
    parameters: int | None = None
    trained_parameters: int | None = None
    seconds: float | None  #: of training and scoring. None for a run that was resumed
    core_seconds: float | None
    curve: dict[int, float]  #: the periodic exact match, by step
    test: Scores
    longer: Scores | None


def mape(predictions: Iterable[dict[str, Any]]) -> float | None:
    """In percent, over the answers that are not 0. A prediction that is no number counts as 0, so as 100%."""
    errors = []
    for each in predictions:
        true, written = _value(answers.reference(each["completion"]) or each["completion"]), _value(each["prediction"])
        if not true.is_finite():
            return None
        if true:
            errors.append(100.0 if written.is_nan() else 100 * abs(float(_QUIET.divide(written, true)) - 1))
    return fmean(errors) if errors and math.isfinite(sum(errors)) else None


def _value(text: str) -> Decimal:
    top, _, bottom = text.strip().partition("/")
    return _QUIET.divide(_QUIET.create_decimal(top), _QUIET.create_decimal(bottom or 1) or Decimal("NaN"))


def settings_of(trial: Trial) -> dict[str, Any]:
    """By dotted key. Defaults are left out and data files stand as hashes, so another release or machine agrees."""
    recipe = trial.recipe.model_dump(mode="json", exclude_defaults=True, exclude={"format_version"})
    flat = {f"{name}.{key}": value for name, section in recipe.items() for key, value in section.items()}
    lora = {} if trial.recipe.lora is None else {"lora": True}
    return flat | lora | digests(trial.recipe) | ({"longer": trial.longer.model_dump()} if trial.longer else {})


def path_of(folder: Path, trial: Trial) -> Path:
    return folder / "results" / f"{trial.name}.json"


def save(folder: Path, trial: Trial, result: Result) -> None:
    path = path_of(folder, trial)
    path.parent.mkdir(exist_ok=True)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in result.model_dump(mode="json").items())
    with writing(path) as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def load(folder: Path, trial: Trial) -> Result | None:
    """None if the trial has not ended. A result from other settings is refused."""
    if not (path := path_of(folder, trial)).exists():
        return None
    content = read_json(path, FORMAT_VERSION, "is damaged. Restore it, or delete it to have it made again.")
    result, asked = validated(Result, content, str(path)), settings_of(trial)
    for key in {**result.settings, **asked}:
        if result.settings.get(key) != asked.get(key):
            was, now = (repr(each[key]) if key in each else "its default" for each in (result.settings, asked))
            change = f"a {key} whose content differs" if key.endswith(".file") else f"{key} = {was}, not {now}"
            raise NumValueError(
                f"{path} was made with {change}. Choose another --out or another name for the method, or delete "
                f"that file and {folder / 'runs' / trial.name}."
            )
    return result
