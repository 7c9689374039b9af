"""Train on lengths up to 7, and score up to 100: the built-in recipes, their rivals and the ablation.

python benchmarks/lengths.py official_sample.json [NAME ...] [--runs runs/lengths] [--out results/lengths]

It trains and scores each named run that has no result in --out yet, and then writes the page from all that have one.
A run that was stopped goes on. Two calls with other names may work side by side, each with OMP_NUM_THREADS=1.

A rival or an ablation gets the steps that take as long as its recipe's own, by step-seconds.json in --out. The script
first times the steps that this file lacks. A run whose name begins with random- has no hard rows and no chain heads.
"""

import argparse
import json
import tempfile
from itertools import pairwise
from pathlib import Path
from time import process_time

import pandas as pd
from timing import describe
from torch.optim.optimizer import register_optimizer_step_post_hook

import numvalue
from numvalue.cli.tuning import tune_process
from numvalue.data.nupa.hard import KINDS
from numvalue.data.nupa.tasks import ALIGNED
from numvalue.eval import report
from numvalue.eval.hard import score_hard
from numvalue.eval.lengths import items_at, score_longer
from numvalue.eval.plots import RANGE, drawing, length_axis
from numvalue.studies.page import markdown_table
from numvalue.training.logs import logged
from numvalue.training.recipe_files import load_recipe

RIVALS = {name: {"method": {"name": name}} for name in ("plain", "abacus")}
ABLATION = {
    "no-bias": {"method.place_attention.bias": False},
    "no-shared-position": {"method.place_attention.shared_position": False},
    "no-relative-length": {"method.place_attention.relative_length": False},
    "constant-num": {"method.encoder": "constant", "method.rec_weight": 0},
    "one-pass": {"method.projection": False},
}
NO_CHAIN_HEAD = {"method.place_attention.chain_heads": 0, "method.place_attention.below": 5}
RANDOM = {"data.nupa.hard_share": 0, **NO_CHAIN_HEAD}
SEEDS = [42, 1, 2]
#: The runs that set a budget, by name: the recipe, the seeds, the steps, the overrides, and the runs to compare.
BASES = {
    "quick": ("nupa-quick", SEEDS, 2500, {}, RIVALS | {"no-chain-head": NO_CHAIN_HEAD}),
    "best": ("nupa-best", SEEDS[:1], 20_000, {}, RIVALS),
    "random-quick": ("nupa-quick", SEEDS, 2500, RANDOM, ABLATION),
}
#: By name: the base, the seeds and the overrides.
RUNS = {
    f"{base}-{name}".rstrip("-"): (base, seeds[:1] if name else seeds, {**overrides, **changes})
    for base, (_, seeds, _, overrides, others) in BASES.items()
    for name, changes in {"": {}, **others}.items()
}
#: Longer items for each task, by length: of the 14 aligned tasks, and of the others as far as NUPA's buckets go.
LONGER = {
    8: (3, 3),
    10: (3, 3),
    14: (3, 3),
    **dict.fromkeys(range(15, 20), (3, 0)),
    20: (3, 3),
    40: (5, 2),
    100: (20, 2),
}
SPANS = {"The 14, at 15-20": (15, 20), "The 14, at 40": (40, 40), "The 14, at 100": (100, 100)}
HARD_LENGTHS, CHAINS = (7, 20, 100), ("chains of 3 to 6", "chains of 10 to 15")
OFFICIAL = {"Official sample, 3-7": (3, 7), "Official sample, 8-20": (8, 20)}


def step_seconds(recipe, overrides, pools=3):
    """A step's processor time, with data and optimizer, in the fastest pool of batches: another may be compiling."""
    pool = load_recipe(recipe).data.length_pool
    short = {"training.max_steps": pools * pool + 1, "training.eval_strategy": "no", "training.save_strategy": "no"}
    short["eval"] = {"per_length": 1, "periodic_items": 1, "longer_lengths": []}
    times = []
    hook = register_optimizer_step_post_hook(lambda *_: times.append(process_time()))
    with hook, tempfile.TemporaryDirectory() as folder:
        numvalue.train(recipe, out=folder, overrides={**overrides, **short})
    calls = len(times) // short["training.max_steps"]  # a step that calls its parent class's runs the hook twice
    return min(end - start for start, end in pairwise(times[:: calls * pool])) / pool


def equal_time_steps(name, out):
    base, path = RUNS[name][0], out / "step-seconds.json"
    recipe, _, steps, *_ = BASES[base]
    if name == base:
        return steps
    stored = json.loads(path.read_text()) if path.exists() else {"seconds": {}}
    seconds = stored["seconds"]
    if name not in seconds:  # side by side with its base, whose stored time may be from a faster or slower machine
        own, of_base = (step_seconds(recipe, RUNS[each][2]) for each in (name, base))
        seconds[name] = seconds.setdefault(base, of_base) * own / of_base
        path.write_text(json.dumps({**stored, "machine": describe()}, indent=2) + "\n")
    return int(round(steps * seconds[base] / seconds[name], -2))


def hard_items(length):
    """48 of each kind, and twice as many of the `CHAINS`."""
    cases = numvalue.data.nupa.hard_cases(length=length, per_kind=96)
    return {kind: items if kind in CHAINS else items[:48] for kind, items in cases.items()}


def longer_items(length):
    aligned, others = LONGER[length]
    rest = items_at(length, "base", per_length=others) if others else []
    own = items_at(length, sorted(ALIGNED), always=ALIGNED, per_length=aligned)
    return own + [each for each in rest if each.task not in ALIGNED]


CURVES = {
    ("best", "test"): {"label": "numvalue, an hour", "color": "C0"},
    ("best", "hard"): {"label": "The same, on hard cases", "color": "C3"},
    ("quick", "test"): {"label": "numvalue, ten minutes", "color": "C0", "linestyle": "--"},
    ("quick", "hard"): {"label": "The same, on hard cases", "color": "C3", "linestyle": "--"},
    ("best-plain", "test"): {"label": "Plain tokens, an hour", "color": "C1"},
    ("best-abacus", "test"): {"label": "Abacus, an hour", "color": "C7"},
}


def cells(predictions, key="task"):
    """By that key and by length, the right answers and the items."""
    groups = pd.DataFrame(predictions).groupby([key, "length"], sort=False)["exact_match"]
    found = {}
    for (task, length), rights in groups:
        found.setdefault(task, {})[int(length)] = [int(rights.sum()), len(rights)]
    return found


def measure(recipe, overrides, folder, official):
    if not (folder / report.RESULTS_FILE).exists():
        spared = {"eval.longer_lengths": [], "training.eval_strategy": "no"}
        numvalue.train(recipe, out=folder, overrides={**overrides, **spared}, resume=folder.exists())
    model, tokenizer = numvalue.load(folder, attn_implementation="eager")
    trained = list(map(json.loads, (folder / report.PREDICTIONS_FILE).read_text(encoding="utf-8").splitlines()))
    longer = score_longer(model, tokenizer, {length: longer_items(length) for length in LONGER}, 128)
    hard = score_hard(model, tokenizer, {length: hard_items(length) for length in HARD_LENGTHS}, 128)
    (folder / "missed.json").write_text(json.dumps([each for each in hard["predictions"] if not each["exact_match"]]))
    assert not longer["left_out"] and not hard["left_out"]
    sample = numvalue.evaluate(model, tokenizer, official, tasks="base", min_length=3, max_length=20, batch_size=128)
    last = logged(folder)[-1]
    return {
        "recipe": recipe,
        "overrides": overrides,
        "steps": last["step"],
        "parameters": model.num_parameters(),
        "test": cells(trained + longer["predictions"]),
        "hard": cells(hard["predictions"], "kind"),
        "official": cells(sample["predictions"]),
    }


def frame_of(results, key):
    rows = [
        (name, seed, task, int(length), *counts)
        for (name, seed), result in results.items()
        for task, lengths in result.get(key, {}).items()
        for length, counts in lengths.items()
    ]
    return pd.DataFrame(rows, columns=["name", "seed", "task", "length", "right", "items"])


def exact_match(frame, *keys):
    sums = frame.groupby(list(keys), sort=False)[["right", "items"]].sum()
    return sums["right"] / sums["items"]


def spread(by_seed):
    """By name, from a figure for each name and seed."""
    seeds = by_seed.groupby("name", sort=False)
    return seeds.apply(lambda each: f"{each.mean():.3f}" + f" ± {each.std():.3f}" * (len(each) > 1))


def over_seeds(frame, low, high):
    return spread(exact_match(frame[frame["length"].between(low, high)], "name", "seed"))


def at_worst(hard, kind, longest):
    own = hard[(hard["task"] == kind) & (hard["length"] <= longest)]
    return spread(exact_match(own, "name", "seed", "length").groupby(["name", "seed"], sort=False).min())


def markdown(frame, corner):
    return markdown_table([corner, *frame.columns], frame.astype(str).itertuples())


def write_page(results, out):
    test, official, hard = (frame_of(results, key) for key in ("test", "official", "hard"))
    aligned = test[test["task"].isin(ALIGNED)]
    summary = {
        "Seeds": test.groupby("name", sort=False)["seed"].nunique(),
        "Steps": {name: result["steps"] for (name, _), result in results.items()},
        "41 tasks, 1-7": over_seeds(test, 1, 7),
        **{title: over_seeds(aligned, *span) for title, span in SPANS.items()},
        **{f"Hard cases, at {length}": over_seeds(hard, length, length) for length in HARD_LENGTHS},
        **{f"{kind.capitalize()}, worst up to {n}": at_worst(hard, kind, n) for kind in CHAINS for n in (20, 100)},
        **{title: over_seeds(official, *span) for title, span in OFFICIAL.items()},
    }
    parts = [
        "# Trained on lengths up to 7",
        "Exact match by greedy generation, as the mean and standard deviation over seeds. "
        "`benchmarks/lengths.py` has each run's settings, and wrote this page.",
        markdown(pd.DataFrame(summary).reindex(test["name"].unique()).fillna(""), "Run"),
        "![The 14 aligned tasks by length](by-length.png)",
    ]
    for name, own in hard.groupby("name", sort=False):
        grid = exact_match(own, "task", "length").unstack().reindex(KINDS).rename(columns=str)
        parts += [f"## {name}, on hard cases", markdown(grid.map("{:.2f}".format, "ignore").fillna(""), "Kind")]
    test["bucket"] = list(map(report.bucket, test["task"], test["length"]))
    for name, own in test.dropna().groupby("name", sort=False):
        grid = exact_match(own, "task", "bucket").unstack(sort=False)[list(report.BUCKET_NAMES)]
        grid.loc["mean over tasks"] = grid.mean()
        parts += [
            f"## {name}, by NUPA's buckets",
            markdown(grid.rename(report.task_label).map("{:.2f}".format), "Task"),
        ]
    (out / "lengths.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    with drawing(out / "by-length.png") as axes:
        shown = {"test": aligned[~aligned["length"].between(15, 19)], "hard": hard}
        for (name, key), style in CURVES.items():
            if len(own := shown[key][shown[key]["name"] == name]):
                axes.plot(exact_match(own, "length").sort_index(), marker="o", markersize=4, **style)
        axes.axvspan(1, 7, color="gray", alpha=0.15, label="trained lengths")
        length_axis(axes, shown["test"]["length"])
        axes.set(ylim=RANGE, xlabel="Digits of the operands", ylabel="Exact match on 14 tasks, such as sums")
        axes.figure.legend(loc="outside right upper", frameon=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("official", type=Path, help="a file from NUPA's own generator")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(RUNS)}; or one seed, as in quick-seed1")
    parser.add_argument("--runs", type=Path, default=Path("runs/lengths"))
    parser.add_argument("--out", type=Path, default=Path("results/lengths"))
    options = parser.parse_args()
    if unknown := {name.partition("-seed")[0] for name in options.names} - RUNS.keys():
        parser.error(f"there is no run {', '.join(unknown)}")
    tune_process()
    options.out.mkdir(parents=True, exist_ok=True)
    paths = {(name, seed): options.out / f"{name}-seed{seed}.json" for name in RUNS for seed in RUNS[name][1]}
    for (name, seed), path in paths.items():
        if {name, path.stem} & set(options.names) and not path.exists():
            base, _, overrides = RUNS[name]
            changes = {**overrides, "training.max_steps": equal_time_steps(name, options.out), "training.seed": seed}
            result = measure(BASES[base][0], changes, options.runs / path.stem, options.official)
            path.write_text(json.dumps(result, separators=",:") + "\n")
    if results := {key: json.loads(path.read_text()) for key, path in paths.items() if path.exists()}:
        write_page(results, options.out)


if __name__ == "__main__":
    main()
