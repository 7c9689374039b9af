"""A study's results as a Markdown page."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from urllib.parse import quote

import numpy as np
from scipy import stats

from numvalue.eval.quantities import NUMERIC, numeric_metrics
from numvalue.eval.report import BUCKET_NAMES
from numvalue.folders import writing
from numvalue.studies.plots import draw
from numvalue.studies.results import Result, Scores
from numvalue.studies.study import Study

Found = Mapping[str, Mapping[int, Result]]  # by label and seed

_METRICS = {
    "exact_match": ("Exact match", ".3f"),
    "digit_match": ("Digit match", ".3f"),
    "dlength": ("Length error", ".2f"),
    "value_match": ("Value match", ".3f"),
    "mape": ("MAPE, %", ".3g"),
    **{name: (title, ".3f" if higher else ".4g") for name, (title, higher) in NUMERIC.items()},
}
_HOW = (
    "Figures are means over seeds, ± their standard deviation, by greedy generation. A difference has "
    "a 95% t-interval, paired by the seeds that both methods have. Times include scoring."
)
_ONE_SEED = "† One seed. The interval is paired by item, and leaves out the spread between seeds, often the greater."


def write_page(study: Study, found: Found, folder: Path, name: str) -> str:
    """Write `name`.md and its plots, and return the text without those."""
    done = {label: runs for label, runs in found.items() if runs}
    tests = {label: {seed: run.test for seed, run in runs.items()} for label, runs in done.items()}
    header, rows = _scores(study, tests)
    for row, runs in zip(rows, done.values(), strict=True):
        row.append(_mean([run.steps for run in runs.values()], ",.0f"))
        row.append(_mean([run.seconds / 60 for run in runs.values() if run.seconds is not None], ".1f"))
        row.append(_mean([run.core_seconds / 60 for run in runs.values() if run.core_seconds is not None], ".1f"))
    header += ["Steps", "Minutes", "Core-minutes"]
    if any(run.parameters for runs in done.values() for run in runs.values()):
        header.append("Parameters")
        rows = [[*row, _size(runs)] for row, runs in zip(rows, done.values(), strict=True)]
    if any(run.hard is not None for runs in done.values() for run in runs.values()):
        header.append("Hard cases")
        for row, runs in zip(rows, done.values(), strict=True):
            row.append(_spread([run.hard for run in runs.values()], ".3f"))
    parts = [f"# {_text(study.title or name)}", markdown_table(header, rows)]
    if study.longer:
        parts += _longer(study, done)
    parts.append(_HOW)
    if any(cell.endswith("†") for row in rows for cell in row[1:]):
        parts.append(_ONE_SEED)
    missing = [f"{_text(label)} (seed {seed})" for label in found for seed in study.seeds if seed not in found[label]]
    if missing:
        parts.append(f"Not yet run: {', '.join(missing)}.")
    pictures = [f"![Exact match {what}]({quote(path.name)})" for what, path in draw(done, folder, name).items()]
    with writing(folder / f"{name}.md") as file:
        file.write("\n\n".join([*parts, *pictures]) + "\n")
    return "\n\n".join(parts)


def paired(differences: Sequence[float]) -> tuple[float, float, float]:
    """The mean of two or more differences, and its 95% t-interval."""
    mean, count = fmean(differences), len(differences)
    half = stats.t.ppf(0.975, count - 1) * stdev(differences) / math.sqrt(count)
    return mean, mean - half, mean + half


def _scores(study: Study, scores: Mapping[str, Mapping[int, Scores]]) -> tuple[list[str], list[list[str]]]:
    baseline = str(study.baseline)
    shown, every = list[str](study.metrics), [run for runs in scores.values() for run in runs.values()]
    in_words = any(round((run.metrics.get("value_match") or 0) * run.items) > run.right.count("1") for run in every)
    shown += ["value_match"] * (in_words and "value_match" not in shown)
    if "metrics" not in study.model_fields_set and all(run.values for run in every):
        shown += NUMERIC
    compared = ["exact_match", *(name for name in shown if name in NUMERIC)]
    rows = [
        [
            _text(label),
            str(len(runs)),
            *(_spread([run.metrics.get(name) for run in runs.values()], _METRICS[name][1]) for name in shown),
            *("" if label == baseline else _difference(name, runs, scores.get(baseline, {})) for name in compared),
            _mean([run.items for run in runs.values()], ",.0f"),
        ]
        for label, runs in scores.items()
    ]
    against = [f"{_METRICS[name][0]} against {_text(baseline)}" for name in compared]
    return ["Method", "Seeds", *(_METRICS[name][0] for name in shown), *against, "Items"], rows


def _size(runs: Mapping[int, Result]) -> str:
    run = max(runs.values(), key=lambda each: each.parameters or 0)
    if not run.parameters:
        return "n/a"
    return f"{run.parameters:,}" + f" ({run.trained_parameters:,} trained)" * (run.trained_parameters != run.parameters)


def _longer(study: Study, done: Found) -> list[str]:
    assert study.longer is not None
    scores = {label: {seed: run.longer for seed, run in runs.items() if run.longer} for label, runs in done.items()}
    header, rows = _scores(study, scores)
    met = {name for runs in scores.values() for run in runs.values() for name in run.by_bucket}
    buckets = [name for name in BUCKET_NAMES if name in met]
    for row, runs in zip(rows, scores.values(), strict=True):
        row += [_spread([run.by_bucket.get(name) for run in runs.values()], ".3f") for name in buckets]
    lengths = " and ".join(", ".join(map(str, sorted(set(study.longer.lengths)))).rsplit(", ", 1))
    caption = f"Beyond the trained lengths, at {lengths}, with exact match in each of NUPA's buckets:"
    return [caption, markdown_table([*header, *buckets], rows)]


def _difference(metric: str, ours: Mapping[int, Scores], theirs: Mapping[int, Scores]) -> str:
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if any(a.digest != b.digest for a, b in pairs):
        return "other items"
    if metric in NUMERIC:
        return _numeric_difference(metric, pairs)
    if len(pairs) == 1:
        differences: list[float] = [int(a) - int(b) for a, b in zip(*(each.right for each in pairs[0]), strict=True)]
    else:
        differences = [(a.right.count("1") - b.right.count("1")) / a.items for a, b in pairs]
    if len(differences) < 2:
        return "n/a"
    return _with_interval(*paired(differences), "+z.3f") + " †" * (len(pairs) == 1)


def _with_interval(mean: float, low: float, high: float, form: str) -> str:
    """Differences that are all the same say nothing of their spread, and a zero width would claim certainty."""
    return f"{mean:{form}} ({low:{form}} to {high:{form}})" if low < high else f"{mean:{form}} (no interval)"


def _numeric_difference(metric: str, pairs: list[tuple[Scores, Scores]]) -> str:
    """Over seeds by the t-interval. These metrics are no means over items, so with one seed by the bootstrap."""
    figures = [(a.metrics.get(metric), b.metrics.get(metric)) for a, b in pairs]
    differences = [a - b for a, b in figures if a is not None and b is not None]
    if len(differences) > 1:
        return _with_interval(*paired(differences), "+z.3g")
    if len(pairs) != 1 or not ((ours := pairs[0][0].values) and (theirs := pairs[0][1].values)) or len(ours[0]) < 2:
        return "n/a"

    def difference(true: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
        return numeric_metrics(true, first)[metric] - numeric_metrics(true, second)[metric]

    options = {"paired": True, "vectorized": False, "method": "percentile", "n_resamples": 500, "rng": 0}
    low, high = stats.bootstrap((*ours, theirs[1]), difference, **options).confidence_interval
    return _with_interval(differences[0], low, high, "+z.3g") + " †"


def _mean(values: Sequence[float], form: str) -> str:
    return format(fmean(values), form) if values else "n/a"


def _spread(values: Sequence[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return "n/a"
    return _mean(known, form) + (f" ± {stdev(known):{form}}" if len(known) > 1 else "")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _text(text: str) -> str:
    """A user's words, which Markdown must show as they are."""
    return re.sub(r"[\\`*_\[\]<>|~&$#!:@]", r"\\\g<0>", " ".join(text.split()))
