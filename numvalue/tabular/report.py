"""How a fit did on held-out rows, beside each of its parts, and which columns it leans on."""

from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Column, Table
from rich.text import Text

from numvalue.eval.plots import drawing
from numvalue.eval.quantities import NUMERIC, numeric_metrics
from numvalue.tabular.facts import Facts
from numvalue.tabular.networks import Prediction

OURS = "numvalue"
_MOST_POINTS, _MOST_COLUMNS = 5000, 15


def scores(
    true: np.ndarray, ours: Prediction, others: dict[str, np.ndarray], coverage: float | None, weights: dict[str, float]
) -> dict[str, Any]:
    found = {name: numeric_metrics(true, each) for name, each in {OURS: ours.mean, **others}.items()}
    for name, weight in weights.items():
        found[name]["weight"] = weight
    if coverage is not None:
        covered = float(((ours.low <= true) & (true <= ours.high)).mean())
        found[OURS] |= {"interval": coverage, "coverage": covered, "width": float((ours.high - ours.low).mean())}
    return {"format_version": 1, "items": len(true), "methods": found}


def importances(facts: Facts) -> dict[str, float]:
    """By column, the greatest first."""
    pairs = zip((column.name for column in facts.columns), facts.importances or (), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def tables(results: dict[str, Any]) -> list[Table]:
    """For the terminal: the importances and the scores, of which `results` may lack either."""
    grids = []
    if ranked := list(results.get("importances", {}).items()):
        grids.append(grid := _grid("Importances", ["RMSE added by shuffling"]))
        for name, growth in ranked[:_MOST_COLUMNS]:
            grid.add_row(Text(name), _figure(growth))
        grid.caption = f"and {len(ranked) - _MOST_COLUMNS} more" if len(ranked) > _MOST_COLUMNS else None
    if methods := results.get("methods"):
        rows = "held-out rows" if len(methods) > 1 else "rows"  # without the parts, they may be any
        shares = {"weight": "Weight", "coverage": f"Coverage of {methods[OURS].get('interval', 0):.0%}"}
        shares = {key: title for key, title in shares.items() if any(key in own for own in methods.values())}
        titles = [*(title for title, _ in NUMERIC.values()), *shares.values()]
        grids.append(grid := _grid(f"On {results['items']:,} {rows}", titles))
        for name, own in methods.items():
            cells = [f"{own[key]:z.3f}" if higher else _figure(own[key]) for key, (_, higher) in NUMERIC.items()]
            grid.add_row(name, *cells, *(f"{own[key]:.1%}" if key in own else "" for key in shares))
    return grids


def _grid(title: str, columns: list[str]) -> Table:
    grid = Table(Column(no_wrap=True, max_width=40), title=title, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for each in columns:
        grid.add_column(each, justify="right")
    return grid


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e12 else f"{value:.4g}"


def draw(true: np.ndarray, predicted: np.ndarray, target: str, path: Path) -> None:
    shown = np.random.default_rng(0).permutation(len(true))[:_MOST_POINTS]
    with drawing(path) as axes:
        axes.plot(true[shown], predicted[shown], ".", markersize=4, alpha=0.4)
        axes.axline((true[0], true[0]), slope=1, color="gray", linewidth=1)
        title = "Held-out rows" + f", {len(shown):,} of {len(true):,}" * (len(shown) < len(true))
        axes.set(xlabel=f"True {target}", ylabel="Predicted", title=title)


def draw_importances(ranked: dict[str, float], target: str, path: Path) -> None:
    names, growths = zip(*list(ranked.items())[:_MOST_COLUMNS][::-1], strict=True)
    with drawing(path) as axes:
        axes.barh(range(len(names)), growths, tick_label=[name[:40] for name in names])
        axes.set(xlabel=f"RMSE of {target} that shuffling the column adds")
