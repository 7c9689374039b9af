"""What each method costs in a run of `nupa-quick`, against plain tokens, and what a second core brings.

python benchmarks/whole_run.py [--steps 48] [--rounds 2] [--out figures.json]

The runs take turns, in a process set up as the `numvalue` command's is, and each one's least time counts. The ratios
cover all steps with their data, optimizer and logs. They leave out building the model, saving and scoring, which
would swamp a run this short: `call_seconds` in the JSON file has those too.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stderr
from pathlib import Path
from time import perf_counter

import torch
from timing import describe, row, table

import numvalue
from numvalue.cli.tuning import tune_process
from numvalue.training.logs import logged

PLAIN, SAME_ROWS = "Plain tokens", "Plain backbone, with the `<num>` tokens"
PAPER = {"encoder": "mlp", "overflow": "fallback"}
METHODS = {
    "The paper's method": PAPER,
    "`projection: false`": {**PAPER, "projection": False},
    "`projection: false`, place attention": {**PAPER, "projection": False, "place_attention": True},
    "The paper's method, place attention": {**PAPER, "place_attention": True},
}
ON_ONE_CORE_TOO = (PLAIN, "`projection: false`, place attention")
SHORT = {
    "data.length_pool": 16,  # a larger pool would draw rows that a short run never reads
    "training.eval_strategy": "no",
    "training.save_strategy": "no",
    "training.logging_steps": 50,
    "eval.per_length": 1,
    "eval.periodic_items": 1,
    "eval.longer_lengths": [],
}


def train(overrides, steps, threads):
    """The run's tokenizer, and the seconds of its steps and of the whole call."""
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        start = perf_counter()
        run = numvalue.train("nupa-quick", out=folder, overrides={**SHORT, **overrides, "training.max_steps": steps})
        return run.tokenizer, logged(run.folder)[-1]["train_runtime"], perf_counter() - start


def in_two_processes(method, steps):
    """The seconds of the same steps, with half of each batch in each process."""
    settings = {**SHORT, "method": method, "training.max_steps": steps, "training.per_device_train_batch_size": 32}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--out={folder}", *(f"--set={key}={json.dumps(value)}" for key, value in settings.items())]
        subprocess.run([*launcher, "-m", "numvalue", "train", *options], check=True, capture_output=True)
        return logged(Path(folder))[-1]["train_runtime"]


def measure(steps, rounds):
    """By run and number of threads, the least seconds of the steps and of the whole call."""
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as with_num:
        train({"method": PAPER}, 1, 2)[0].save_pretrained(with_num)  # this also warms up
        runs = {
            PLAIN: {"method": {"name": "plain"}},
            SAME_ROWS: {"method": {"name": "plain"}, "backbone.tokenizer": with_num},
            **{name: {"method": method} for name, method in METHODS.items()},
        }
        jobs = [(name, threads) for name in runs for threads in ((1, 2) if name in ON_ONE_CORE_TOO else (2,))]
        for turn in range(rounds):
            for name, threads in jobs[:: -1 if turn % 2 else 1]:
                times[name, threads].append(train(runs[name], steps, threads)[1:])
    return {job: tuple(map(min, zip(*each, strict=True))) for job, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=48, help="best a multiple of 16, the batches drawn at a time")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    tune_process()
    print(machine := describe())
    times, figures = measure(options.steps, options.rounds), {}

    table("Run", "ms a step", "To the same rows, with `<num>`", "To plain tokens", "Steps on two cores, to one")
    for name in (PLAIN, SAME_ROWS, *METHODS):
        seconds, call = times[name, 2]
        shown = {
            "step_ms": round(1000 * seconds / options.steps),
            "to_same_rows": seconds / times[SAME_ROWS, 2][0],
            "to_plain": seconds / times[PLAIN, 2][0],
            "two_cores_to_one": times[name, 1][0] / seconds if name in ON_ONE_CORE_TOO else None,
        }
        row(name, *(figure or "" for figure in shown.values()))
        figures[name] = {**shown, "call_seconds": call}
    name = ON_ONE_CORE_TOO[1]
    figures[name]["two_processes_to_one"] = gain = times[name, 1][0] / in_two_processes(METHODS[name], options.steps)
    print(f"\nTwo processes of one thread take {gain:.2f} times the steps of one, with {name}.")
    if options.out:
        content = {"machine": machine, "steps": options.steps, "rounds": options.rounds, "runs": figures}
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
