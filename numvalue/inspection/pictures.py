"""The pictures of `numvalue inspect`."""

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats

from numvalue.eval.plots import save
from numvalue.eval.report import PLOT_STYLE, task_label
from numvalue.inspection.measures import Measures

_BINS = 10
_DIGIT_COLOURS = {"cmap": "tab10", "vmin": -0.5, "vmax": 9.5}


def draw(found: Measures, folder: Path) -> dict[Path, str | None]:
    """Save the pictures. Returns each one's file, with the reason if it does not apply and was left out."""
    files: dict[Path, str | None] = {}
    with matplotlib.rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        for picture in (embeddings, projection, errors, confidence):
            path, figure = folder / f"{picture.__name__}.png", picture(found)
            files[path] = figure if isinstance(figure, str) else None
            if isinstance(figure, Figure):
                save(figure, path)
    return files


def embeddings(found: Measures) -> Figure | str:
    count = 2 * (found.values is not None) + (found.digits is not None)
    if not count:
        return "the model has no f(x) that depends on the value, and no token for each digit"
    figure = Figure(figsize=(4.3 * count, 3.9), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    if found.values is not None:
        values = np.arange(len(found.values))
        for axes, name, colours, options in (
            (panels[0], "value", values, {}),
            (panels[1], "last digit", values % 10, _DIGIT_COLOURS),
        ):
            dots = axes.scatter(*_plane(axes, found.values).T, c=colours, s=9, **options)
            figure.colorbar(dots, ticks=range(10) if options else None)
            axes.set_title(f"f(x) for 0 to {values[-1]}, by {name}")
    if found.digits is not None:
        axes = panels[-1]
        points = _plane(axes, found.digits)
        axes.plot(*points.T, color="lightgray", zorder=0)
        axes.scatter(*points.T, c=range(10), s=200, **_DIGIT_COLOURS)
        for digit, point in enumerate(points):
            axes.text(*point, str(digit), color="white", weight="bold", ha="center", va="center_baseline")
        axes.set_title("The digits' token embeddings")
        axes.margins(0.1)
    return figure


def projection(found: Measures) -> Figure | str:
    if found.projections.empty:
        return "no answer holds a number" if found.places.empty else "the model has no proj(h), or no answer a <num>"
    frame = found.projections
    tasks = frame.groupby("task")["right"].agg(["mean", "size"]).sort_values("mean", kind="stable")
    figure = Figure(figsize=(8.5, min(1.6 + 0.19 * len(tasks), 100)), layout="constrained")
    axes, rows = figure.subplots(), range(len(tasks))
    for label, part, column, style in (
        ("Right answers", frame[frame["right"]], "own", "oC0"),
        ("Wrong answers", frame[~frame["right"]], "own", "XC3"),
        ("With f(x) of the task's other answers", frame, "other", "|k"),
    ):
        axes.plot(part.groupby("task")[column].mean().reindex(tasks.index), rows, style, label=label, alpha=0.8)
    labels = [
        f"{task_label(str(task))} ({right:.0%} of {size:.0f})".strip() for task, (right, size) in tasks.iterrows()
    ]
    axes.set_yticks(rows, labels)
    axes.set(xlabel="Mean cosine of proj(h) with f(x) of the true answer", ylim=(-1, len(tasks)))
    axes.set_ylabel("Task (exact match)")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def errors(found: Measures) -> Figure | str:
    if found.places.empty:
        return "no answer holds a number"
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    _error_rates(left, found.places, "place")
    left.set(xlabel="Place, as a power of ten: 0 is the units, -1 the first decimal", ylabel="Wrong or missing digits")
    left.invert_xaxis()
    _error_rates(right, found.answers, "last_digit")
    right.set(xlabel="Last digit of the true answer", ylabel="Wrong answers", xticks=range(10))
    figure.suptitle("Error rates, with 95% Wilson intervals")
    return figure


def confidence(found: Measures) -> Figure | str:
    if found.written.empty:
        return "the model wrote no digit token before its first mistake, or is a rival that gives no logits"
    figure = Figure(figsize=(11, 4.9), layout="constrained")
    panels = figure.subplots(2, 5, sharex=True, sharey=True).flatten()
    for digit, axes in enumerate(panels):
        own = found.written[found.written["digit"] == digit]
        bins = own.groupby((own["confidence"] * _BINS).astype(int).clip(upper=_BINS - 1))
        axes.plot([0, 1], [0, 1], color="lightgray")
        _shares(axes, bins["confidence"].mean(), bins["right"].sum(), bins.size())
        axes.set(title=f"{digit}, written {len(own):,} times", xlim=(-0.04, 1.04))
    figure.suptitle("Each digit written up to an answer's first mistake, with 95% Wilson intervals")
    figure.supxlabel("The model's confidence")
    figure.supylabel("Share that is right")
    return figure


def _plane(axes: Axes, vectors: np.ndarray) -> np.ndarray:
    """(N, 2): the first two principal components. The axes' labels say how much of the variance each holds."""
    exact = vectors.astype(float)  # so that equal vectors leave no rounding to draw
    left, sizes, _ = np.linalg.svd(exact - exact.mean(0), full_matrices=False)
    shares = sizes**2 / ((sizes**2).sum() or 1)
    axes.set(xlabel=f"Component 1 ({shares[0]:.0%} of the variance)", ylabel=f"Component 2 ({shares[1]:.0%})")
    return np.asarray(left[:, :2] * sizes[:2])


def _error_rates(axes: Axes, frame: pd.DataFrame, column: str) -> None:
    groups = frame.groupby(column)["right"]
    _shares(axes, groups.size().index, groups.size() - groups.sum(), groups.size())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)


def _shares(axes: Axes, at: pd.Series | pd.Index, hits: pd.Series, totals: pd.Series) -> None:
    tests = [stats.binomtest(int(k), int(n)).proportion_ci(method="wilson") for k, n in zip(hits, totals, strict=True)]
    axes.vlines(at, [each.low for each in tests], [each.high for each in tests], alpha=0.4)
    axes.plot(at, hits / totals, "o", markersize=4)
    axes.set_ylim(-0.04, 1.04)
