"""What does `<num>` bring to a pretrained model, and what does it cost on ordinary text?

    python benchmarks/pretrained.py --gsm8k GSM8K_FOLDER --wikitext wiki.test.raw --out runs/pretrained

Plain LoRA and LoRA with `<num>` get the same rows in the same order: NUPA items, and GSM8K's training solutions.
Neither trains on WikiText. A result that is in --out is not measured again.
"""

import argparse
import json
import time
from itertools import islice
from pathlib import Path
from random import Random

from timing import row, table
from transformers import set_seed

import numvalue
from numvalue.data import nupa

NUPA_STEPS, GSM8K_STEPS, BATCH = 120, 20, 8
HELD_OUT_SOLUTIONS, WIKITEXT_BYTES, WINDOW = 60, 100_000, 512
UNTUNED = {"untuned": None, "attached": True, "attached, no gentle start": False}
MEASURES = {"NUPA exact match": ".3f", "GSM8K nats per character": ".4f", "WikiText bits per byte": ".4f"}


def solutions(path):
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [(f"Question: {record['question']}\nAnswer:", f" {record['answer']}") for record in records]


def training_rows(gsm8k, seed):
    """Batches of rows of like length, shuffled. GSM8K's come from its shorter half, which saves time."""
    rng = Random(seed)

    def size(pair):
        return len("".join(pair))

    items = [(each.prompt, each.completion) for each in islice(nupa.stream(seed=seed), NUPA_STEPS * BATCH)]
    worked = sorted(solutions(gsm8k / "train.jsonl"), key=size)
    rows = sorted(items, key=size) + sorted(rng.sample(worked[: len(worked) // 2], GSM8K_STEPS * BATCH), key=size)
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    rng.shuffle(batches)
    return [pair for batch in batches for pair in batch]


def tune(options, method, seed):
    file = options.out / f"rows-{seed}.jsonl"
    lines = (
        json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in training_rows(options.gsm8k, seed)
    )
    file.write_text("\n".join(lines), encoding="utf-8")
    recipe = {
        "backbone": {"name": options.model},
        "method": {"name": method},
        "lora": {"r": 8},
        "data": {"file": str(file)},
        "training": {
            "num_train_epochs": 1,
            "train_sampling_strategy": "sequential",
            "per_device_train_batch_size": BATCH,
            "learning_rate": 1e-3,
            "warmup_steps": 0.05,
            "seed": seed,
            "bf16": options.bf16,
        },
        "eval": {"holdout": 0},
    }
    run = numvalue.train(recipe, out=options.out / f"{method}-{seed}", resume=True)
    model, tokenizer = numvalue.load(run.folder, dtype="float32")
    return model.merge_and_unload(), tokenizer


def measure(options, model, tokenizer, *, answers):
    text = options.wikitext.read_bytes()[:WIKITEXT_BYTES].decode(errors="ignore")
    for mark in ",.-":  # or else 1 @,@ 000 would be two numbers
        text = text.replace(f" @{mark}@ ", mark)
    prompts, worked = zip(*solutions(options.gsm8k / "test.jsonl")[:HELD_OUT_SOLUTIONS], strict=True)
    figures = (
        numvalue.evaluate(model, tokenizer, nupa.generate(per_length=1), batch_size=16)["exact_match"]
        if answers
        else None,
        sum(numvalue.score(model, tokenizer, prompts, worked, batch_size=1)) / sum(map(len, worked)),
        numvalue.perplexity(model, tokenizer, text, window=WINDOW, overlap=1)["bits_per_byte"],
    )
    return dict(zip(MEASURES, figures, strict=True))


def result(options, name, seed):
    file = options.out / f"{name.replace(',', '').replace(' ', '-')}-{seed}.json"
    if not file.exists():
        set_seed(seed)
        start = time.process_time()
        if name not in UNTUNED:
            pair = tune(options, name, seed)
        elif UNTUNED[name] is None:
            pair = numvalue.load(options.model, dtype="float32")
        else:
            pair = numvalue.attach(options.model, dtype="float32", gentle_start=UNTUNED[name])
        minutes = {"Core-minutes of training": (time.process_time() - start) / 60 if name not in UNTUNED else None}
        file.write_text(json.dumps(measure(options, *pair, answers=name not in UNTUNED) | minutes), encoding="utf-8")
    return json.loads(file.read_text(encoding="utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, required=True, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--wikitext", type=Path, required=True, help="wiki.test.raw of wikitext-2-raw-v1")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--bf16", action="store_true", help="train in mixed precision; scoring stays in float32")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = {name: [result(options, name, 0)] for name in UNTUNED}
    for seed in options.seeds:
        for method in ("numvalue", "plain"):
            results.setdefault(method, []).append(result(options, method, seed))
    columns = {**MEASURES, "Core-minutes of training": ".1f"}
    table("Model", *columns)
    for name, runs in results.items():
        cells = ([format(run[key], form) for run in runs if run[key] is not None] for key, form in columns.items())
        row(name, *map(", ".join, cells))


if __name__ == "__main__":
    main()
