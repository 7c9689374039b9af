"""Predict a quantity from one column of text, with a 90% interval.

    python examples/regression.py TRAIN.csv TEST.csv --input smiles --target logS --out OUT.csv

`numvalue fit` does this for whole tables, and saves the models.
"""

import argparse
from pathlib import Path

import numvalue

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("train", type=Path)
parser.add_argument("test", type=Path, help="it needs no target")
parser.add_argument("--input", required=True, help="the column with the text")
parser.add_argument("--target", required=True, help="the column with the quantity")
parser.add_argument("--out", type=Path, required=True, help="a new CSV file")
parser.add_argument("--models", type=int, default=4)
parser.add_argument("--steps", type=int, default=1000, help="for each model")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
if options.out.exists() or not options.out.parent.is_dir():
    parser.error(f"Cannot write {options.out}. Name a new file, in a folder that exists.")

try:
    train = numvalue.data.read_table(options.train, [options.input, options.target])
    test = numvalue.data.read_table(options.test, [options.input])
    for name in test.columns.intersection(["prediction", "low", "high"]):
        parser.error(f"{options.test} already has a column {name!r}. Rename it.")
    model = numvalue.NumValueRegressor(n_models=options.models, max_steps=options.steps, random_state=options.seed)
    model.fit(train[[options.input]], train[options.target])
    low, high = model.predict_interval(test[[options.input]], coverage=0.9)
    out = test.assign(prediction=model.predict(test[[options.input]]), low=low, high=high)
except numvalue.NumValueError as error:
    parser.exit(2, f"{error}\n")
numvalue.data.write_table(out, options.out)
print(f"Wrote {len(out)} predictions to {options.out}.")
