"""Changes to our own models that might lower their error, each tried on one model and on the tuning tables.

python benchmarks/table_ideas.py DATA ideas [--out results/tables]
"""

import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
from sklearn.tree import DecisionTreeRegressor
from table_data import command_line, results_of, split

import numvalue
from numvalue.modeling.parts import quantiles
from numvalue.studies.page import markdown_table
from numvalue.tabular import networks, vocabulary
from numvalue.tabular.columns.scale import Scale

ROWS = {"California": 3000, "Concrete": 824, "USDA": 3000}


def noisy(size, table, target):
    """In training, each measurement moves by this many of its column's standard deviations."""
    exact, rng = quantiles._squashed, np.random.default_rng(0)

    def moved(numbers):
        values = exact(numbers)
        return values + rng.normal(0, size, len(values)) * quantiles.torch.is_grad_enabled()

    return patch.object(quantiles, "_squashed", moved)


def tree_bins(table, target):
    """Half of a column's resolution goes to the 32 bins that a tree of the target on that column chooses."""
    even = Scale.of

    def of(values):
        scale, known = even(values), ~np.isnan(values)
        if len(values) == len(target) and len(scale.knots) > 8:
            tree = DecisionTreeRegressor(max_leaf_nodes=32, min_samples_leaf=16).fit(values[known, None], target[known])
            edges = np.r_[scale.knots[0], np.sort(tree.tree_.threshold[tree.tree_.feature >= 0]), scale.knots[-1]]
            by_tree = np.interp(scale.knots, edges, np.linspace(scale.ranks[0], scale.ranks[-1], len(edges)))
            scale.ranks = ((by_tree + scale.ranks) / 2).tolist()
        return scale

    return patch.object(Scale, "of", of)


def steps_times(factor, table, target):
    usual = networks.default_steps
    return patch.object(networks, "default_steps", lambda *args, **kwargs: int(factor * usual(*args, **kwargs)))


BASE, SHORT_PIECES = "The defaults", "Shorter pieces of words"
IDEAS = {
    BASE: lambda *_: nullcontext(),
    "Noise of 0.03": partial(noisy, 0.03),
    "Bins chosen by a tree": tree_bins,
    SHORT_PIECES: lambda *_: patch.object(vocabulary, "_LEAST_COUNT", 40),
    "Twice the steps": partial(steps_times, 2),
    "Half the steps": partial(steps_times, 0.5),
}


def trial(data, idea, name):
    table, target, test, true = split(data, name, 0, ROWS[name])
    with IDEAS[idea](table, target.to_numpy()):
        start = time.process_time()
        model = numvalue.NumValueRegressor(n_models=1, blend=False).fit(table, target)
    seconds = time.process_time() - start
    return {"rmse": float(np.sqrt(np.mean((model.predict(test) - true) ** 2))), "core_seconds": seconds}


if __name__ == "__main__":
    options = command_line(__doc__)
    keys = [("ideas", idea, name) for idea in IDEAS for name in ROWS if idea != SHORT_PIECES or name == "USDA"]
    found = results_of({key: partial(trial, options.data, *key[1:]) for key in keys}, options)

    def cell(idea, name):
        own, base = (found.get(("ideas", each, name)) for each in (idea, BASE))
        return f"{own['rmse'] / base['rmse']:.3f} in {own['core_seconds']:.0f} s" if own and base else ""

    grid = markdown_table(["Idea", *ROWS], [[idea, *(cell(idea, name) for name in ROWS)] for idea in IDEAS])
    about = (
        "One model's test RMSE over that of the defaults, with one seed. `benchmarks/table_ideas.py` wrote this page."
    )
    (options.out / "ideas.md").write_text(f"# Ideas for our own models\n\n{about}\n\n{grid}\n", encoding="utf-8")
