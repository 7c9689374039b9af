"""Training on raw text. Each part writes its file in results/text, and passes over what that file has.

python benchmarks/raw_text.py gsm8k FOLDER   # distilgpt2 on the solutions in FOLDER's train.jsonl and test.jsonl
python benchmarks/raw_text.py corpus         # the time to the first step, and the memory, by the size of a corpus
"""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numvalue
from numvalue.cli.tuning import tune_process
from numvalue.data.corpus import Corpus, pools
from numvalue.eval.text import score_text
from numvalue.inference.documents import pack, tokenized
from numvalue.training.logs import Reporter

RESULTS = Path("results/text")
BACKBONE, BLOCK, SECONDS, SEEDS = "distilbert/distilgpt2", 256, 360, (1, 2, 3)
METHODS = {
    "plain": {"name": "plain"},
    "paper": {"encoder": "gru"},
    "constant": {"encoder": "constant", "projection": False},
}


def stored(name: str) -> dict:
    return json.loads(path.read_text()) if (path := RESULTS / f"{name}.json").exists() else {}


def save(name: str, content: dict) -> None:
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def timed_run(recipe: dict) -> tuple[list[float], dict | None]:
    """The core seconds of each step but the first, and the results."""
    ends: list[float] = []
    with (
        patch.object(Reporter, "on_step_end", lambda *_, **__: ends.append(time.process_time())),
        TemporaryDirectory() as out,
    ):
        results = numvalue.train(recipe, out=out).results
    return [after - before for before, after in pairwise(ends)], results


def gsm8k(folder: Path) -> None:
    """A trial of 12 steps tells how many steps of each method take SECONDS. No setting is tuned for any."""

    def recipe(method: str, steps: int, seed: int) -> dict:
        training = {"max_steps": steps, "seed": seed, "per_device_train_batch_size": 2, "learning_rate": 2e-4}
        training |= {"warmup_steps": 0.1, "save_strategy": "no", "eval_strategy": "no"}
        data = {"file": folder / "train.jsonl", "text_column": "answer", "block_size": BLOCK}
        test = {"file": folder / "test.jsonl"} if seed else {"holdout": 0}
        return {
            "backbone": {"name": BACKBONE},
            "method": METHODS[method],
            "data": data,
            "training": training,
            "eval": test,
        }

    found = stored("gsm8k")
    for method in METHODS:
        if method not in found:
            found[method] = {"steps": round(SECONDS / fmean(timed_run(recipe(method, 12, 0))[0][1:]))}
    if "untrained" not in found:
        test = [each.text for each in Corpus(folder / "test.jsonl", "answer").passages()]
        found["untrained"] = score_text(*numvalue.load(BACKBONE), [test], window=BLOCK, batch_size=8, progress=True)
    for seed in SEEDS:
        for method in METHODS:
            if f"seed {seed}" not in found[method]:
                seconds, results = timed_run(recipe(method, found[method]["steps"], seed))
                found[method][f"seed {seed}"] = {"core_seconds": round(sum(seconds)), **results}
                save("gsm8k", found)


def corpus() -> None:
    """Made-up lines, as one .txt file and as rows. The command runs until it has logged its first step, and 20 more."""
    rng, found = Random(0), {}
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(5000)]

    def line() -> str:
        return " ".join(
            f"{rng.uniform(0, 9999):,.1f}" if rng.random() < 0.1 else rng.choice(words)
            for _ in range(rng.randint(20, 300))
        )

    lines = [line() for _ in range(20_000)]
    for suffix in ("txt", "jsonl"):
        for megabytes in (10, 1000):
            with TemporaryDirectory() as folder:
                path = Path(folder, f"corpus.{suffix}")
                with path.open("w") as file:
                    for number in range(megabytes * 10**6 // round(fmean(map(len, lines)))):
                        text = f"{number} {lines[number % len(lines)]}"
                        file.write((text if suffix == "txt" else json.dumps({"text": text})) + "\n")
                found[f"{suffix}, {megabytes} MB"] = {**start(path), "bytes": path.stat().st_size}
                if megabytes == 10:
                    found[f"{suffix}, {megabytes} MB"] |= waste(path)
            print(found, flush=True)
    save("corpus", found)


def start(path: Path) -> dict:
    training = {"max_steps": 20, "logging_steps": 1, "per_device_train_batch_size": 1, "eval_strategy": "no"}
    command = [sys.executable, "-m", "numvalue", "train", "nupa-study", "--out", str(path.with_name("run"))]
    command += ["--set", f"data.file={path}", "--set", f"training={json.dumps(training)}"]
    began, process = time.perf_counter(), subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    times = [time.perf_counter() - began for line in process.stderr if line.startswith("step")]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run on {path.name} failed.")
    return {"seconds_to_first_step": round(times[0], 1), "peak_megabytes": usage.ru_maxrss // 1024}


def waste(path: Path) -> dict:
    """The share of the places in blocks of 1,024 tokens that predict nothing: padding, start tokens and repeats."""
    tokenizer, blocks, began = numvalue.attach(BACKBONE)[1], [], time.process_time()
    for pool in pools(Corpus(path).passages(), 1 << 20):
        blocks += pack(tokenized([each.text for each in pool], tokenizer), 1024)
    predicted = sum(len(row.completion) for block in blocks for row in block)
    rate = round(predicted / (time.process_time() - began))
    return {"waste": round(1 - predicted / len(blocks) / 1024, 4), "tokens_per_core_second": rate}


if __name__ == "__main__":
    tune_process()
    match sys.argv[1:]:
        case ["gsm8k", folder]:
            gsm8k(Path(folder))
        case ["corpus"]:
            corpus()
        case _:
            sys.exit(__doc__)
