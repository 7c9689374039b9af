"""Our own models on a table, without a blend: other ways to read a number, and a pretrained backbone.

OMP_NUM_THREADS=1 python benchmarks/table_controls.py DATA [controls] [pretrained] [--out results/tables]
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from table_data import SEEDS, command_line, results_of, split, spread, stored
from torch.optim.optimizer import register_optimizer_step_post_hook

import numvalue
from numvalue.data import Example
from numvalue.eval.quantities import numeric_metrics
from numvalue.studies.page import markdown_table
from numvalue.tabular.cells import texts_of
from numvalue.tabular.columns import Oddities, column_of, read
from numvalue.tabular.columns.base import END_TOKEN, MISSING_TOKEN
from numvalue.tabular.facts import Facts, Settings
from numvalue.tabular.fitting import default_steps
from numvalue.tabular.networks import Networks
from numvalue.tabular.target import Transform

BACKBONE, PRETRAINED_STEPS, PRETRAINED_TEST = "distilbert/distilgpt2", {300: 50, 3000: 150}, 300


def untrained(kind, settings, table, target):
    """The model, and a function that gives its arguments for a table."""
    columns, transform = [column_of(*each) for each in table.items()], Transform.of(target.to_numpy(float))
    facts = Facts(settings=settings, columns=columns, target=target.name, transform=transform)
    return kind(facts, []), lambda rows: (rows, read(columns, rows, Oddities.none()))


def scored(kind, settings, rows):
    """One model, which stops early on a tenth of the rows."""
    (table, target, test, true), start = rows, time.process_time()
    networks, reading = untrained(kind, settings, table, target)
    held, rest = np.split(np.arange(len(table)), [len(table) // 10])
    networks.fit(*reading(table), target.to_numpy(float), [(rest, held)], progress=False)
    seconds, predicted = time.process_time() - start, networks.predict(*reading(test), None).mean
    methods = {"numvalue": numeric_metrics(true, predicted), "mean": numeric_metrics(true, 0 * true + target.mean())}
    return {"methods": methods, "rows": len(table), "steps": networks.facts.steps, "core_seconds": round(seconds)}


class Raw(Networks):
    """Each number as the table spells it."""

    marked = True  # whether a letter stands before each cell: where digits stay, a position does not tell the column

    def spelled(self, scale, values):
        return [f" {text}" if text else MISSING_TOKEN for text in texts_of(pd.Series(values))]

    def prompts(self, table, readings):
        parts = []
        for place, field, values in {each.place: each for each in reversed(readings)}.values():  # each column's first
            own = field.spelled(values, place) if field.tokens(place) else self.spelled(field, values)
            parts.append([chr(ord("A") + place) * self.marked + each for each in own])
        return ["".join(row) + END_TOKEN for row in zip(*parts[::-1], strict=True)]


class Digits(Raw):
    """No `<num>` but the target's, before which the head reads."""

    def rows(self, *arguments):
        num = self.models[0].config.num_token_id
        rows = super().rows(*arguments)
        return [row._replace(prompt=[token for token in row.prompt if token != num], dropped=0) for row in rows]


class Ranks(Digits):
    marked = False

    def spelled(self, scale, values):
        ranks = np.interp(values, scale.knots, scale.ranks)
        return [MISSING_TOKEN * 3 if np.isnan(rank) else f" {int(rank * 1000):03}" for rank in ranks]


def with_digits(encoder):
    return {"method.encoder": encoder, "method.encoder_options": None, "method.given_digits": True}


#: By label: the class and the overrides. Each trains one model, for as long as the first.
CONTROLS = {
    "One model of the defaults": (Networks, {}),
    "Plain digits": (Digits, {}),
    "Ranks as three digits": (Ranks, {}),
    "A constant `<num>` and digits": (Raw, with_digits("constant")),
    "The GRU encoder and digits": (Raw, with_digits("gru")),
}


def step_seconds(data, label):
    """The median processor time of a step."""
    (kind, overrides), times = CONTROLS[label], []
    settings = Settings(max_steps=40, overrides={**overrides, "training.eval_steps": 40})
    with register_optimizer_step_post_hook(lambda *_: times.append(time.process_time())):
        scored(kind, settings, split(data, "California", 0, 1000))
    return {"seconds": float(np.median(np.diff(times[:: len(times) // 40])))}


def control(data, label, seed, seconds):
    (kind, overrides), own = CONTROLS[label], seconds(next(iter(CONTROLS)))
    steps = round(default_steps(8000, pretrained=False) * own / seconds(label))
    settings = Settings(max_steps=steps, random_state=seed, overrides=overrides)
    return scored(kind, settings, split(data, "California", seed))


def pretrained(data, name, count, ours):
    """Both get the same prompts, LoRA, rate and steps. Without our parts, the model writes the target's digits."""
    table, target, test, true = rows = split(data, name, 1, count, PRETRAINED_TEST)
    steps = PRETRAINED_STEPS[count]
    if ours:  # it is checked only at its end, as the plain one is
        settings = Settings(
            backbone=BACKBONE, max_steps=steps, random_state=1, overrides={"training.eval_steps": steps}
        )
        return scored(Networks, settings, rows)
    (networks, reading), start = untrained(Networks, Settings(backbone=BACKBONE), table, target), time.process_time()
    prompts, asked = (networks.prompts(*reading(each)) for each in (table, test))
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


def page(results):
    def runs(*key):
        return [result for found, result in results.items() if found[: len(key)] == key]

    rows = []
    for label, own in ((label, own) for label in CONTROLS if (own := runs("controls", label))):
        errors, steps = [run["methods"]["numvalue"]["rmse"] for run in own], [run["steps"][0] for run in own]
        seconds = spread([run["core_seconds"] for run in own], ".0f")
        rows.append([label, str(len(own)), spread(errors), spread(steps, ",.0f"), seconds])
    parts = ["# Our own models on tables", "Test RMSE. `benchmarks/table_controls.py` wrote this page."]
    parts += ["## Controls on California", markdown_table(["Input", "Seeds", "RMSE", "Steps", "Core-seconds"], rows)]
    rows = []
    for name, count in dict.fromkeys(key[1:3] for key in results if key[0] == "pretrained"):
        pair = runs("pretrained", name, count)
        methods = {method: found["rmse"] for run in pair for method, found in run["methods"].items()}
        errors = [spread([methods[each]]) if each in methods else "" for each in ("numvalue", "plain", "mean")]
        rows.append([name, str(count), *errors, " and ".join(str(run["core_seconds"]) for run in pair)])
    header = ["Table", "Rows", "With our parts", "Without", "Mean", "Core-seconds, with and without"]
    return "\n\n".join([*parts, f"## {BACKBONE} under LoRA, one seed", markdown_table(header, rows)]) + "\n"


if __name__ == "__main__":
    options = command_line(__doc__)

    def seconds(label):
        return stored(options.out, ("step", label), partial(step_seconds, options.data, label))["seconds"]

    jobs = {
        ("controls", label, seed): partial(control, options.data, label, seed, seconds)
        for seed in SEEDS
        for label in CONTROLS
    }
    jobs |= {
        ("pretrained", name, count, side): partial(pretrained, options.data, name, count, side == "ours")
        for count in PRETRAINED_STEPS
        for name in ("USDA", "California")
        for side in ("ours", "plain")
    }
    (options.out / "controls.md").write_text(page(results_of(jobs, options)), encoding="utf-8")
