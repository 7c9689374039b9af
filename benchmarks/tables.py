"""NumValueRegressor's defaults on five tables, beside ridge and boosted trees; controls; and a pretrained model.

python benchmarks/tables.py DATA [PART ...] [--out results/tables]

DATA has tables/{california_housing,concrete,diamonds,usda_foods}.csv and esol/delaney-processed.csv. The parts are
defaults, controls, pretrained and cost. Run cost while nothing else runs; the others take OMP_NUM_THREADS=1.
A result that is in --out is not measured again, and the page is written from all that are.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from numvalue.tabular.prompts import END_TOKEN, MISSING_TOKEN, Oddities, category_tokens, named_prompts
from timing import describe
from torch.optim.optimizer import register_optimizer_step_post_hook

import numvalue
from numvalue.cli.tuning import tune_process
from numvalue.data import Example
from numvalue.eval.quantities import numeric_metrics
from numvalue.studies.page import markdown_table
from numvalue.tabular import report
from numvalue.tabular.cells import texts_of
from numvalue.tabular.columns import Column
from numvalue.tabular.ensemble import Ensemble, Settings
from numvalue.tabular.fitting import default_steps

SEEDS = (1, 2, 3)  # the defaults were chosen on the splits of seed 0
ESOL = ["smiles", "measured log solubility in mols per litre"]
FILES = {
    "California": "tables/california_housing.csv",
    "Concrete": "tables/concrete.csv",
    "Diamonds": "tables/diamonds.csv",
    "USDA": "tables/usda_foods.csv",
    "ESOL": "esol/delaney-processed.csv",
}
BACKBONE, PRETRAINED_STEPS, PRETRAINED_TEST = "distilbert/distilgpt2", {300: 50, 3000: 150}, 300


def split(data, name, seed, most=8000, most_test=2000):
    """Four fifths of the shuffled rows to learn from, or `most`, and the last ones to test on. The target is last."""
    table = pd.read_csv(data / FILES[name])
    table = table[ESOL] if name == "ESOL" else table
    table = table.drop(columns=["water_g", "protein_g", "fat_g", "carbohydrate_g"] * (name == "USDA"))
    table = table.iloc[np.random.default_rng(seed).permutation(len(table))]
    train, test = table[: min(most, len(table) * 4 // 5)], table[-min(most_test, len(table) // 5) :]
    return train.iloc[:, :-1], train.iloc[:, -1], test.iloc[:, :-1], test.iloc[:, -1].to_numpy(float)


def scored(kind, settings, rows, *, baselines=False):
    table, target, test, true = rows
    start = time.process_time()
    ensemble = kind.fit(table, target, settings)
    seconds, columns = time.process_time() - start, ensemble.facts.columns
    others = report.baselines(columns, table, target.to_numpy(float), test, settings.random_state) if baselines else {}
    results = report.scores(true, ensemble.predict(test, 0.9, Oddities.none()), others, 0.9)
    return {**results, "rows": len(table), "steps": ensemble.facts.steps, "core_seconds": round(seconds)}


class Raw(Ensemble):
    """Each number as the table spells it."""

    marked = True  # whether a letter stands before each cell: where digits stay, a position does not tell the column

    def spelled(self, column, cells):
        return [f" {text}" if text else MISSING_TOKEN for text in texts_of(cells)]

    def prompts(self, table, odd):
        parts = []
        for place, (column, (_, cells)) in enumerate(zip(self.facts.columns, table.items(), strict=True)):
            tokens = category_tokens(column, place)
            own = [tokens.get(cell, MISSING_TOKEN) for cell in cells] if tokens else self.spelled(column, cells)
            parts.append([chr(ord("A") + place) * self.marked + each for each in own])
        return ["".join(row) + END_TOKEN for row in zip(*parts, strict=True)]


class Digits(Raw):
    """No `<num>` but the target's, before which the head reads."""

    def rows(self, *arguments):
        num = self.models[0].config.num_token_id
        rows = super().rows(*arguments)
        return [row._replace(prompt=[token for token in row.prompt if token != num], dropped=0) for row in rows]


class Ranks(Digits):
    marked = False

    def spelled(self, column, cells):
        (scale,) = column.measurements
        ranks = np.interp(cells.to_numpy(float), scale.knots, scale.ranks)
        return [MISSING_TOKEN * 3 if np.isnan(rank) else f" {int(rank * 1000):03}" for rank in ranks]


def with_digits(encoder):
    return {"method.encoder": encoder, "method.encoder_options": None, "method.given_digits": True}


#: By label: the class and the overrides. Each trains one model, for as long as the first.
CONTROLS = {
    "One model of the defaults": (Ensemble, {}),
    "Plain digits": (Digits, {}),
    "Ranks as three digits": (Ranks, {}),
    "A constant `<num>` and digits": (Raw, with_digits("constant")),
    "The GRU encoder and digits": (Raw, with_digits("gru")),
}


def step_seconds(data, label):
    """The median processor time of a step."""
    (kind, overrides), (table, target, *_), times = CONTROLS[label], split(data, "California", 0, 1000), []
    with register_optimizer_step_post_hook(lambda *_: times.append(time.process_time())):
        kind.fit(table, target, Settings(n_models=1, max_steps=40, overrides={**overrides, "training.eval_steps": 40}))
    return {"seconds": float(np.median(np.diff(times[:: len(times) // 40])))}


def control(data, label, seed, seconds):
    (kind, overrides), own = CONTROLS[label], seconds(next(iter(CONTROLS)))
    steps = round(default_steps(8000, pretrained=False) * own / seconds(label))
    settings = Settings(n_models=1, max_steps=steps, random_state=seed, overrides=overrides)
    return scored(kind, settings, split(data, "California", seed))


def pretrained(data, name, count, ours):
    """Both get the same prompts, LoRA, rate and steps. Without our parts, the model writes the target's digits."""
    table, target, test, true = rows = split(data, name, 1, count, PRETRAINED_TEST)
    steps = PRETRAINED_STEPS[count]
    if ours:  # it is checked only at its end, as the plain one is
        settings = Settings(
            backbone=BACKBONE, max_steps=steps, random_state=1, overrides={"training.eval_steps": steps}
        )
        return scored(Ensemble, settings, rows, baselines=True)
    columns, start = [Column.of(*each) for each in table.items()], time.process_time()
    prompts, asked = (named_prompts(columns, each, Oddities.none(), target.name) for each in (table, test))
    training = {"max_steps": steps, "per_device_train_batch_size": 16, "learning_rate": 0.001, "warmup_steps": 0.05}
    with tempfile.TemporaryDirectory() as folder:
        shown = pd.DataFrame({"prompt": prompts, "completion": [f" {text}" for text in texts_of(target)]})
        shown.to_json(file := Path(folder, "rows.jsonl"), orient="records", lines=True)
        recipe = {"backbone": {"name": BACKBONE}, "method": {"name": "plain"}, "lora": {"r": 8}, "eval": {"holdout": 0}}
        recipe |= {"data": {"file": str(file)}, "training": {**training, "save_strategy": "no", "seed": 1}}
        run = numvalue.train(recipe, out=Path(folder, "run"))
    seconds = time.process_time() - start
    found = numvalue.evaluate(run.model, run.tokenizer, list(map(Example, asked, texts_of(pd.Series(true)))))
    metrics = {key: found[key] for key in (*numeric_metrics(true, true), "not_numeric")}
    return {"methods": {"plain": metrics}, "rows": count, "steps": [steps], "core_seconds": round(seconds)}


#: By label: the table, its rows, how many times each column stands, and the estimator's options.
COSTS = {
    "Defaults, numbers": ("California", 8000, 1, {}),
    "Defaults, text": ("USDA", 8000, 1, {}),
    "One model": ("California", 1600, 1, {"n_models": 1}),
    "One model, ten times the rows": ("California", 16000, 1, {"n_models": 1}),
    "100 steps": ("California", 1600, 1, {"n_models": 1, "max_steps": 100}),
    "100 steps, ten times the columns": ("California", 1600, 10, {"n_models": 1, "max_steps": 100}),
}


def cost(data, label):
    """In a process of its own, whose peak memory is that of this fit."""
    tune_process()
    name, count, copies, options = COSTS[label]
    whole = pd.concat(split(data, name, 1, 10**6)[:2], axis=1).sample(count, replace=name == "USDA", random_state=0)
    table = pd.concat([whole.iloc[:, :-1].add_suffix(f"_{copy}") for copy in range(copies)], axis=1)
    start = time.perf_counter()
    model = numvalue.NumValueRegressor(**options).fit(table, whole.iloc[:, -1])
    middle = time.perf_counter()
    model.predict_interval(table)
    rate = len(table) * options.get("n_models", 4) / (time.perf_counter() - middle)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    found = {"Rows": len(table), "Columns": table.shape[1], "Seconds to fit": middle - start, "Peak MB": peak}
    return {**found, "Rows a second for each model": rate, "machine": describe()}


def apart(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def spread(values, form=None):
    form = form or (",.0f" if np.mean(values) > 200 else ".3g")
    return format(np.mean(values), form) + (f" ± {np.std(values, ddof=1):{form}}" if len(values) > 1 else "")


def figures(runs, method, key="rmse"):
    return np.array([run["methods"][method][key] for run in runs])


def write_page(results, out):
    def runs(*key):
        return [result for found, result in results.items() if found[: len(key)] == key]

    ours, rows, ratios = report.OURS, [], {}
    for name in (name for name in FILES if runs("defaults", name)):
        own = runs("defaults", name)
        ratios[name] = figures(own, ours) / figures(own, "boosted trees")
        errors = [spread(figures(own, each)) for each in (ours, "boosted trees", "ridge", "mean")]
        more = spread(ratios[name], ".3f"), spread(100 * figures(own, ours, "coverage"), ".1f")
        minutes = f"{np.mean([run['core_seconds'] for run in own]) / 60:.1f}"
        rows.append([name, f"{own[0]['rows']:,}", str(len(own)), *errors, *more, minutes])
    header = [
        "Table",
        "Rows",
        "Seeds",
        "numvalue",
        "Trees",
        "Ridge",
        "Mean",
        "Against trees",
        "Covered, %",
        "Core-minutes",
    ]
    parts = [
        "# Tables",
        "Test RMSE, as the mean and standard deviation over seeds. `benchmarks/tables.py` wrote this page.",
    ]
    parts.append(markdown_table(header, rows))
    if len(numeric := [ratios[name] for name in list(FILES)[:3] if name in ratios]) == 3:
        mean = np.exp(np.mean([np.log(each).mean() for each in numeric]))
        parts.append(f"Over the first three, the geometric mean against the trees is {mean:.3f}.")
    rows = [
        [label, str(len(own)), spread(figures(own, ours)), spread([run["steps"][0] for run in own], ",.0f"), seconds]
        for label in CONTROLS
        if (own := runs("controls", label)) and (seconds := spread([run["core_seconds"] for run in own], ".0f"))
    ]
    parts += ["## Controls on California", markdown_table(["Input", "Seeds", "RMSE", "Steps", "Core-seconds"], rows)]
    rows = []
    for name, count in dict.fromkeys(key[1:3] for key in results if key[0] == "pretrained"):
        pair = runs("pretrained", name, count)
        methods = {method: found["rmse"] for run in pair for method, found in run["methods"].items()}
        errors = [
            spread([methods[each]]) if each in methods else ""
            for each in (ours, "plain", "boosted trees", "ridge", "mean")
        ]
        rows.append([name, str(count), *errors, " and ".join(str(run["core_seconds"]) for run in pair)])
    header = ["Table", "Rows", "With our parts", "Without", "Trees", "Ridge", "Mean", "Core-seconds, with and without"]
    parts += [f"## {BACKBONE} under LoRA, one seed", markdown_table(header, rows)]
    if costs := {key[1]: result for key, result in results.items() if key[0] == "cost"}:
        keys = [key for key in next(iter(costs.values())) if key != "machine"]
        rows = [[label, *(f"{result[key]:,.0f}" for key in keys)] for label, result in costs.items()]
        parts += ["## Cost", next(iter(costs.values()))["machine"], markdown_table(["Fit", *keys], rows)]
    (out / "tables.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("results/tables"))
    options = parser.parse_args()
    data, out = options.data, options.out
    out.mkdir(parents=True, exist_ok=True)
    tune_process()

    def stored(key, job=None):
        words = ("".join(filter(str.isalnum, str(part).lower())) for part in key)
        if not (path := out / f"{'-'.join(words)}.json").exists() and job:
            path.write_text(json.dumps(job()) + "\n")
        return json.loads(path.read_text()) if path.exists() else None

    def seconds(label):
        return stored(("step", label), partial(step_seconds, data, label))["seconds"]

    def defaults(name, seed):
        return scored(Ensemble, Settings(random_state=seed), split(data, name, seed), baselines=True)

    jobs = {("defaults", name, seed): partial(defaults, name, seed) for seed in SEEDS for name in FILES}
    jobs |= {
        ("controls", each, seed): partial(control, data, each, seed, seconds) for seed in SEEDS for each in CONTROLS
    }
    for key in (
        (name, count, ours) for count in PRETRAINED_STEPS for name in ("USDA", "California") for ours in (True, False)
    ):
        jobs["pretrained", *key[:2], "ours" if key[2] else "plain"] = partial(pretrained, data, *key)
    jobs |= {("cost", label): partial(apart, cost, data, label) for label in COSTS}
    if unknown := set(options.parts) - {key[0] for key in jobs}:
        parser.error(f"there is no part {', '.join(unknown)}")
    results = {key: stored(key, job if key[0] in options.parts else None) for key, job in jobs.items()}
    write_page({key: result for key, result in results.items() if result}, out)


if __name__ == "__main__":
    main()
