"""Results by task and length: as JSON, and as a table."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from numvalue.data.nupa.tasks import TASKS
from numvalue.eval.answers import reference
from numvalue.eval.quantities import NUMERIC, numeric_metrics, paired_values, value_match
from numvalue.eval.text import text_headline
from numvalue.folders import write_json, writing

FORMAT_VERSION = 1
METRICS = ["exact_match", "digit_match", "dlength"]
RESULTS_FILE, PREDICTIONS_FILE = "results.json", "predictions.jsonl"
PLOT_FILE = "by-length.png"
#: The fields of a run's results that have predictions of their own, and their files.
PART_FILES = {"longer": "predictions-longer.jsonl", "hard": "predictions-hard.jsonl"}

# NUPA's buckets, by their greatest length, for tasks of the short group (True) and of the long one.
_BUCKETS = {True: {"S": 4, "M": 8, "L": 14, "XL": 20}, False: {"S": 10, "M": 20, "L": 60, "XL": 100}}
BUCKET_NAMES = tuple(_BUCKETS[True])
# NUPA's levels: the least exact match, the least digit match and the greatest dlength of each.
_LEVELS = {"well_learned": (0.9, 0.9, 0.1), "has_performance": (0.1, 0.5, 1.0)}
_MOST_COLUMNS = 8
#: For matplotlib. A `$` in a user's label stays a `$`.
PLOT_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
_NO_TASK = "(no task)"


def bucket(task: str, length: int) -> str | None:
    """The official bucket of a NUPA item. Other items, and those past the official lengths, have none."""
    limits = _BUCKETS[TASKS[task].short] if task in TASKS else {}
    return next((name for name, limit in limits.items() if length <= limit), None)


def summarize(predictions: list[dict[str, Any]], **counts: int) -> dict[str, Any]:
    """Means over all items, and by length, by task, and within each task by length and bucket."""
    frame = _frame(predictions)
    by_task = {}
    for task, items in frame.groupby("task", sort=False):
        by_length = _grouped(items, "length")
        by_task[str(task)] = entry = {**_means(items), "by_length": by_length}
        if task in TASKS:
            entry["by_bucket"] = _grouped(items, "bucket")
            entry["greatest_length"] = {level: _greatest_length(by_length, level) for level in _LEVELS}
    values = paired_values(predictions)
    return {
        "format_version": FORMAT_VERSION,
        **_means(frame),
        **({**numeric_metrics(*values[:2]), "not_numeric": values[2]} if values else {}),
        **value_match(predictions),
        **counts,
        "unfinished": int((~frame["finished"]).sum()),
        "no_answer": sum(not record["prediction"] for record in predictions),
        "by_length": _grouped(frame, "length"),
        "by_task": by_task,
        "predictions": predictions,
    }


def without_predictions(results: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in results.items() if key != "predictions"}
    return kept | {part: without_predictions(kept[part]) for part in PART_FILES if part in kept}


def save(results: dict[str, Any], folder: Path) -> None:
    parts = {name: results.get(part, {}) for part, name in PART_FILES.items()}
    for name, part in {PREDICTIONS_FILE: results, **parts}.items():
        if not part.get("predictions"):
            (folder / name).unlink(missing_ok=True)
            continue
        with writing(folder / name) as file:
            file.writelines(json.dumps(record) + "\n" for record in part["predictions"])
    write_json(folder / RESULTS_FILE, without_predictions(results))


def table(results: dict[str, Any]) -> Table:
    """Exact match with a row for each task and a column for each length, or for each bucket if lengths are many."""
    frame = _frame(results["predictions"])
    lengths, title = frame["length"], "length"
    if are_word_problems(results) or not lengths.any():
        return _table_of_counts(frame.assign(silent=[not each["prediction"] for each in results["predictions"]]))
    if lengths.nunique() <= _MOST_COLUMNS:
        frame["column"] = lengths.astype(str)
    elif frame["task"].isin(list(TASKS)).all():
        frame["column"], title = frame["bucket"].fillna("longer"), "NUPA's length bucket"
    else:
        spans = lengths.groupby(lengths.rank(method="dense", pct=True).mul(_MOST_COLUMNS - 2).sub(1e-9) // 1)
        frame["column"] = spans.transform("min").astype(str) + "-" + spans.transform("max").astype(str)
    columns = list(frame.groupby("column")["length"].mean().sort_values().index)

    def cells(items: pd.DataFrame) -> list[str]:
        means = items.groupby("column")["exact_match"].mean()
        by_column = [f"{means[name]:.2f}" if name in means else "" for name in columns]
        return [*by_column, f"{items['exact_match'].mean():.3f}"]

    has_tasks = bool((frame["task"] != _NO_TASK).any())
    grid = Table(title=f"Exact match by {'task and ' * has_tasks}{title}", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    grid.add_column("task", overflow="fold")
    for name in (*columns, "all"):
        grid.add_column(name, justify="right", no_wrap=True)
    if has_tasks:
        for task, items in frame.groupby("task", sort=False):
            grid.add_row(Text(task_label(str(task))), *cells(items))
        grid.add_section()
    grid.add_row("all", *cells(frame), style="bold")
    return grid


def are_word_problems(results: dict[str, Any]) -> bool:
    """Then only the final answer counts, and neither its digits nor the length of the prompt's numbers say much."""
    records = results.get("predictions", ())
    return bool(records) and all(each["task"] not in TASKS and reference(each["completion"]) for each in records)


def _table_of_counts(frame: pd.DataFrame) -> Table:
    grid = Table("task", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for name in ("items", "exact match", "no answer", "unfinished"):
        grid.add_column(name, justify="right")
    tasks = [(task_label(str(task)), items) for task, items in frame.groupby("task", sort=False)]
    for label, items in [*(tasks if len(tasks) > 1 else ()), ("all", frame)]:
        cells = len(items), f"{items['exact_match'].mean():.3f}", items["silent"].sum(), (~items["finished"]).sum()
        grid.add_row(Text(label), *map(str, cells))
    return grid


def headline(results: dict[str, Any]) -> str:
    if "bits_per_byte" in results:
        return text_headline(results)
    means = ", ".join(f"{name} {results[name]:.3f}" for name in METRICS[: 1 if are_word_problems(results) else None])
    missing = f", {results['no_answer']} of them without an answer" if results.get("no_answer") else ""
    if "rmse" in results and not results["by_task"].keys() <= TASKS.keys():  # NUPA's answers span too many sizes
        means += "".join(f", {name} {results[name]:.4g}" for name in NUMERIC)
        count = results["not_numeric"]
        missing = f", {count} of them without an answer that is a number" if count else ""
    if count := _in_other_words(results):
        share = results["value_match"]
        missing += f". {count} more have the right value in other words: scored by value, value_match is {share:.3f}"
    return f"{means} over {results['items']} items{missing}"


def _in_other_words(results: dict[str, Any]) -> int:
    """How many answers have the right value, but are no exact match."""
    if "value_match" not in results:
        return 0
    return round(float(results["value_match"] - results["exact_match"]) * int(results["items"]))


def against_untouched(results: dict[str, Any]) -> list[str]:
    """The sentences with which a run from a pretrained model ends."""
    lines, key = [], "bits_per_byte" if "bits_per_byte" in results else "exact_match"
    if before := results.get("before"):
        names = [key, *(name for name in ["rmse"] if name in headline(results) and name in before)]
        names += ["value_match"] * any(map(_in_other_words, (before, results)))
        changes = ", ".join(f"{name} {before[name]:.4g} -> {results[name]:.4g}" for name in names)
        lines.append(f"Before and after tuning, on the same test: {changes}")
    if forgetting := results.get("forgetting"):
        was, now = (forgetting[f"bits_per_byte_{when}"] for when in ("before", "after"))
        lines.append(
            f"On ordinary text, where more is forgetting: bits_per_byte {was:.4f} -> {now:.4f} ({now / was - 1:+.1%})"
        )
    return lines


def task_label(task: str) -> str:
    if task in TASKS:
        return f"{TASKS[task].op} {TASKS[task].a.removesuffix('Notation')}"
    return task if task.isprintable() else repr(task)


def _frame(predictions: list[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(predictions, columns=["task", "length", "finished", *METRICS]).fillna({"task": _NO_TASK})
    frame["bucket"] = [bucket(record["task"], record["length"]) for record in predictions]
    return frame


def _means(items: pd.DataFrame) -> dict[str, Any]:
    return {**{name: float(items[name].mean()) for name in METRICS}, "items": len(items)}


def _grouped(items: pd.DataFrame, key: str) -> dict[str, dict[str, Any]]:
    return {str(name): _means(group) for name, group in items.sort_values("length").groupby(key, sort=False)}


def _greatest_length(by_length: dict[str, dict[str, Any]], level: str) -> int:
    exact, digits, dlength = _LEVELS[level]
    reached = (
        int(length)
        for length, means in by_length.items()
        if means["exact_match"] >= exact and means["digit_match"] >= digits and means["dlength"] <= dlength
    )
    return max(reached, default=0)
