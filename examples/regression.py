"""Predict a quantity from text, with a 90% interval.

    python examples/regression.py TRAIN.csv TEST.csv --input smiles --target logS --out OUT.csv

Small language models learn, from scratch, to write the target after the text. Each predicts the mean of the middle
80% of its distribution, so a stray digit does no harm, and the median of those is taken.
The interval comes from the errors on rows that are held out of training (split conformal prediction).
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import numvalue

ADDED = ["prediction", "low", "high"]
COVERAGE, HELD_OUT, LEAST_HELD_OUT, BATCH = 0.9, 0.15, 9, 32
RECIPE = {
    "backbone": {
        "model_type": "qwen3",
        "config": {
            "num_hidden_layers": 3,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "head_dim": 16,
            "max_position_embeddings": 2**20,  # no weights depend on it
        },
        "init": "ordered_digits",
        "max_vocab_size": 300,  # little more than single characters
    },
    "method": {
        "encoder": "mlp",
        "place_values": True,
        "emitted_places": True,
        "losses": {"ntl_was": 0.3},
        "overflow": "fallback",
    },
    "training": {
        "num_train_epochs": 1,
        "per_device_train_batch_size": BATCH,
        "train_sampling_strategy": "sequential",
        "muon": {"learning_rate": 0.01},
        "learning_rate": 0.005,
        "warmup_steps": 0.05,
        "save_strategy": "no",
        "logging_steps": 0.25,
    },
    "eval": {"holdout": 0},
}


def targets(column):
    values = pd.to_numeric(column.str.strip().str.replace("\N{MINUS SIGN}", "-"), errors="coerce")
    for origin in column.index[~np.isfinite(values)]:
        raise numvalue.NumValueError(f"{origin}: the target {column[origin]!r} is not a number. Write it like -1234.5.")
    return values.to_numpy(float)


def prompts(texts):
    return [f"{text.strip()} =" for text in texts]


def batches(texts, steps, rng):
    """Random rows, in batches of roughly like length, which need less padding."""
    drawn = rng.integers(len(texts), size=steps * BATCH)
    sizes = [len(text) * rng.uniform(0.5, 1) for text in texts[drawn]]
    return rng.permutation(drawn[np.argsort(sizes)].reshape(steps, BATCH))


def fit(texts, values, *, noise, steps, seed, recipe=RECIPE):
    """A target gets new `noise` each time that it is shown, which leaves no last digits to learn by heart."""
    rng = np.random.default_rng(seed)
    shown = batches(texts, steps, rng).flatten()
    size = math.floor(math.log10(abs(values).max() or 1))
    shift = 0 if -6 < size < 12 else size  # targets with many zeros are written in a unit of their own size
    values = (values[shown] + rng.normal(0, noise, len(shown))) / 10.0**shift
    # A float holds 15 digits: past those of the greatest target is noise, as in -4.593999999999999.
    decimals = shift - max(size - 14, math.floor(math.log10(noise)) if noise else -math.inf)
    completions = [" " + np.format_float_positional(value + 0, trim="-") for value in values.round(decimals)]  # no -0
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        rows = pd.DataFrame({"prompt": prompts(texts[shown]), "completion": completions})
        rows.to_json(file, orient="records", lines=True)
        run = numvalue.train(recipe, out=Path(folder, "run"), overrides={"data.file": str(file), "training.seed": seed})

    def predict(texts):
        found = numvalue.predict_numbers(run.model, run.tokenizer, prompts(texts), samples=64)
        return [10.0**shift * np.mean([each.quantile(q) for q in np.linspace(0.1, 0.9, 17)]) for each in found]

    return predict


def regress(texts, values, new_texts, *, models, steps, seed):
    """The predictions for `new_texts`, and the half-width of their intervals."""
    held = max(round(HELD_OUT * len(values)), LEAST_HELD_OUT)
    if len(values) < 3 * held:
        raise numvalue.NumValueError(f"There are {len(values)} training rows. Give {3 * held} or more.")
    calibration, training = np.split(np.random.default_rng(seed).permutation(len(values)), [held])

    # A short first run tells how closely the target can be known. The others blur it by less than that.
    probe, rest = np.split(training, [held])
    first = fit(texts[rest], values[rest], noise=0, steps=max(steps // 2, 1), seed=seed)
    noise = np.median(abs(first(texts[probe]) - values[probe])) / 2

    asked = [*texts[calibration], *new_texts]
    fits = (fit(texts[training], values[training], noise=noise, steps=steps, seed=seed + 1 + n) for n in range(models))
    means = np.median([predict(asked) for predict in fits], axis=0)
    errors = np.sort(abs(means[:held] - values[calibration]))
    return means[held:], errors[math.ceil((held + 1) * COVERAGE) - 1]


def main():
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
    if min(options.models, options.steps) < 1 or options.seed < 0:
        parser.error("--models and --steps must be 1 or more, and --seed 0 or more.")
    try:
        train = numvalue.data.read_table(options.train, [options.input, options.target])
        test = numvalue.data.read_table(options.test, [options.input])
        for name in test.columns.intersection(ADDED):
            parser.error(f"{options.test} already has a column {name!r}. Rename it.")
        known = train[options.input].to_numpy(), targets(train[options.target])
        means, width = regress(
            *known, test[options.input], models=options.models, steps=options.steps, seed=options.seed
        )
    except numvalue.NumValueError as error:
        parser.exit(2, f"{error}\n")
    test.assign(prediction=means, low=means - width, high=means + width).to_csv(options.out, index=False)
    print(f"Wrote {len(test)} predictions to {options.out}. Their 90% intervals are ± {width:.3g}.")


if __name__ == "__main__":
    main()
