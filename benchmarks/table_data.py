"""The tables of `tables.py` and `table_controls.py`, and how both keep their results."""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from numvalue.cli.tuning import tune_process

SEEDS = (1, 2, 3)  # the defaults were chosen on the splits of seed 0
ESOL = ["smiles", "measured log solubility in mols per litre"]
FILES = {
    "Gifts": "tables/gifts.csv",
    "Diamonds": "tables/diamonds.csv",
    "California": "tables/california_housing.csv",
    "Concrete": "tables/concrete.csv",
    "USDA": "tables/usda_foods.csv",
    "ESOL": "esol/delaney-processed.csv",
}


def split(data, name, seed, most=8000, most_test=2000):
    """Four fifths of the shuffled rows to learn from, or `most`, and the last ones to test on. The target is last."""
    table = pd.read_csv(data / FILES[name])
    table = table[ESOL] if name == "ESOL" else table
    table = table.drop(columns=["water_g", "protein_g", "fat_g", "carbohydrate_g"] * (name == "USDA"))
    table = table.iloc[np.random.default_rng(seed).permutation(len(table))]
    train, test = table[: min(most, len(table) * 4 // 5)], table[-min(most_test, len(table) // 5) :]
    return train.iloc[:, :-1], train.iloc[:, -1], test.iloc[:, :-1], test.iloc[:, -1].to_numpy(float)


def spread(values, form=None):
    form = form or (",.0f" if np.mean(values) > 200 else ".3g")
    return format(np.mean(values), form) + (f" ± {np.std(values, ddof=1):{form}}" if len(values) > 1 else "")


def command_line(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(FILES.values())}")
    parser.add_argument("parts", nargs="*", help="each may go on with a table and a seed, as in defaults-gifts-1")
    parser.add_argument("--out", type=Path, default=Path("results/tables"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    tune_process()
    return options


def stored(out, key, job=None):
    """A result that is in `out` is not measured again."""
    if not (path := out / f"{_name(key)}.json").exists() and job:
        path.write_text(json.dumps(job()) + "\n")
    return json.loads(path.read_text()) if path.exists() else None


def results_of(jobs, options):
    """By key, of the jobs that are asked for and of those that have run before."""
    asked = {part: [key for key in jobs if f"{_name(key)}-".startswith(f"{part}-")] for part in options.parts}
    for part, keys in asked.items():
        if not keys:
            raise SystemExit(f"There is no part {part}.")
        for key in keys:
            stored(options.out, key, jobs[key])
    return {key: found for key in jobs if (found := stored(options.out, key))}


def _name(key):
    return "-".join("".join(filter(str.isalnum, str(part).lower())) for part in key)
