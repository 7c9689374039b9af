"""A study's exact match by length, by task and over training."""

from collections.abc import Callable, Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from numvalue.data.nupa.tasks import TASKS
from numvalue.eval.plots import RANGE, drawing, length_axis
from numvalue.eval.report import task_label
from numvalue.studies.results import Result

_MARKERS = "osD^vPX<>p*"

Frames = dict[str, pd.DataFrame]  # by label, with a column for each seed


def draw(done: Mapping[str, Mapping[int, Result]], folder: Path, name: str) -> dict[str, Path]:
    """The files, by what they show. A plot with nothing to show is left out."""
    plots: dict[str, tuple[Callable[[Result], Any], Callable[[Axes, Frames], list[Any]]]] = {
        "by length": (lambda run: run.test.by_length | (run.longer.by_length if run.longer else {}), _by_length),
        "by task": (lambda run: run.test.by_task, _by_task),
        "over training": (lambda run: run.curve, _over_training),
    }
    trained = max((max(run.test.by_length) for runs in done.values() for run in runs.values() if run.longer), default=0)
    files = {}
    for what, (values, plot) in plots.items():
        frames = {
            label: pd.DataFrame({seed: values(run) for seed, run in runs.items()}) for label, runs in done.items()
        }
        if all(frame.empty for frame in frames.values()):
            continue
        files[what] = folder / f"{name}-{what.replace(' ', '-')}.png"
        with drawing(files[what]) as axes:
            axes.figure.legend(plot(axes, frames), list(frames), loc="outside right upper", frameon=False)
            if trained and plot is _by_length:
                axes.axvline(trained, color="gray", linestyle=":")
                axes.text(trained, 1, " beyond the\n trained lengths", color="gray", va="top")
    return files


def _lines(axes: Axes, frames: Frames) -> list[Any]:
    handles = []
    for (_, frame), marker in zip(frames.items(), cycle(_MARKERS)):
        frame = frame.sort_index()
        handles += axes.plot(frame.index, frame.mean(axis=1), marker=marker, markersize=4)
        low, high = frame.min(axis=1), frame.max(axis=1)
        axes.fill_between(frame.index, low, high, color=handles[-1].get_color(), alpha=0.15, linewidth=0)
    several = any(len(frame.columns) > 1 for frame in frames.values())
    axes.set(ylim=RANGE, ylabel="Exact match" + " (mean and range of seeds)" * several)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return handles


def _by_length(axes: Axes, frames: Frames) -> list[Any]:
    handles = _lines(axes, frames)
    length_axis(axes, (length for frame in frames.values() for length in frame.index))
    return handles


def _over_training(axes: Axes, frames: Frames) -> list[Any]:
    axes.set_xlabel("Step (scored on the periodic items)")
    return _lines(axes, frames)


def _by_task(axes: Axes, frames: Frames) -> list[Any]:
    means = pd.DataFrame({label: frame.mean(axis=1) for label, frame in frames.items()})
    means = means.loc[means.mean(axis=1).sort_values(kind="stable").index]
    rows = range(len(means))
    handles = []
    for label, marker in zip(means, cycle(_MARKERS)):
        handles += axes.plot(means[label], rows, linestyle="", marker=marker, markersize=5, alpha=0.8)
    short = [task_label(task) if task in TASKS else task for task in means.index]
    axes.set_yticks(rows, short)
    axes.set(xlim=RANGE, ylim=(-1, len(means)), xlabel="Exact match (mean of seeds)")
    axes.figure.set_figheight(min(max(3, 1 + 0.17 * len(means)), 100))  # type: ignore[union-attr]
    return handles
