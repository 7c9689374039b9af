"""A run's plot of exact match by length, and what a study's plots share with it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, NullLocator

from numvalue.eval.lengths import curves
from numvalue.eval.report import PLOT_STYLE
from numvalue.folders import drafted

logger = logging.getLogger(__name__)

RANGE = (-0.02, 1.02)
_MOST_TICKS = 20


@contextmanager
def drawing(path: Path) -> Iterator[Axes]:
    """Axes that are saved as a PNG at the block's end."""
    with matplotlib.rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(7.5, 4), layout="constrained")
        axes = figure.subplots()
        yield axes
        axes.grid(alpha=0.25)
        save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """Characters that the usual font lacks get another installed font, or else are written as their code points."""
    texts = figure.findobj(Text)
    lacking = {char for text in texts for char in text.get_text() if not char.isascii()}
    families = list(matplotlib.rcParams["font.family"])
    lacking -= _drawn_by(font_manager.findfont(font_manager.FontProperties()), lacking)
    for font in font_manager.fontManager.ttflist:
        if lacking and "last" not in font.name.lower() and (found := _drawn_by(font.fname, lacking)):  # Last Resort
            families.append(font.name)
            lacking -= found
    escapes = {ord(char): ascii(char)[1:-1] for char in lacking}
    for text in texts:
        text.set(fontfamily=families, text=text.get_text().translate(escapes))
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis) if lacking):
        labels = [each.label1.get_text() for each in axis.majorTicks]
        if any(escape in label for label in labels for escape in escapes.values()):
            axis.set_ticklabels(labels)  # or else its formatter would write them anew
    if lacking:
        logger.warning(
            "No installed font has %r, so %s shows code points. Install one, such as Noto.", min(lacking), path
        )
    with drafted(path) as draft:
        figure.savefig(draft, dpi=110, metadata={"Software": None})


def _drawn_by(font: str, characters: set[str]) -> set[str]:
    return {char for char in characters if font_manager.get_font(font).get_char_index(ord(char))}


def length_axis(axes: Axes, shown: Iterable[int]) -> None:
    """Logarithmic where a few lengths lie far apart."""
    lengths = sorted(set(shown))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(lengths) <= _MOST_TICKS and lengths[0] > 0 and lengths[-1] > 2 * len(lengths):
        axes.set_xscale("log")
        axes.set_xticks(lengths, list(map(str, lengths)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("Length of the longest number")


def draw_run(results: dict[str, Any], path: Path) -> None:
    """The `trained_lengths` are shaded, and a mean over fewer tasks is hollow."""
    found = curves(results)
    with drawing(path) as axes:
        for (label, curve), marker in zip(found.items(), "os^", strict=False):
            means = curve["exact_match"]
            (line,) = axes.plot(means, marker=marker, markersize=5, label=label)
            axes.plot(means[~curve["whole"]], marker, markersize=5, color=line.get_color(), markerfacecolor="white")
        if not all(curve["whole"].all() for curve in found.values()):
            axes.plot([], "o", markersize=5, color="gray", markerfacecolor="white", label="only some of them")
        for at, (_, run) in enumerate(groupby(enumerate(results["trained_lengths"]), lambda each: each[1] - each[0])):
            span = [length for _, length in run]
            axes.axvspan(
                span[0] - 0.1, span[-1] + 0.1, color="gray", alpha=0.15, label=None if at else "trained lengths"
            )
        length_axis(axes, next(iter(found.values())).index)
        axes.set(ylim=RANGE, ylabel="Exact match")
        axes.figure.legend(loc="outside right upper", frameon=False)
