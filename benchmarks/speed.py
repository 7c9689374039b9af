"""What the method costs, as a multiple of the bare backbone on the same ids.

python benchmarks/speed.py                       # a 4-layer Llama of width 256 on NUPA-like rows
python benchmarks/speed.py --gsm8k train.jsonl   # SmolLM2-135M on GSM8K rows, and the tokenizer's cost
"""

import argparse
import json
from functools import partial
from pathlib import Path

from timing import least_seconds, peak_bytes, prepare, row, table
from transformers import AutoTokenizer
from workloads import decoding_job, fresh_llama, sums, training_batch, training_job

import numvalue

ENCODERS = ("mlp", "gru")
BATCHES = {"16 of 55 + 8": [55] * 16, "64 of 55 + 8": [55] * 64, "16 of 25 to 85, + 8": range(25, 86, 4)}
COLUMNS = ("Floor", "Rerun alone", "Step", "Step, `loss_only`", "Step, two full passes", "Peak memory", "`generate()`")


def compare(name, model, tokenizer, pairs, new_tokens, rounds):
    batch, bare = training_batch(tokenizer, pairs), model.backbone

    def full():
        model.config.second_pass = "full"
        jobs["ours"]()
        model.config.second_pass = "auto"

    jobs = {"bare": training_job(bare, batch), "ours": training_job(model, batch)}
    jobs["ours"]()
    rerun = model.last_second_pass.tokens
    # The bare backbone on as many tokens as are rerun: a small call costs more than its share.
    window = batch["input_ids"][:, : rerun // len(batch["input_ids"])]
    jobs.update(loss_only=training_job(model, batch, loss_only=True), full=full)
    jobs.update(rerun=training_job(bare, {"input_ids": window, "labels": window}))
    seconds = least_seconds(jobs, rounds)
    memory = peak_bytes(jobs["ours"], model) / peak_bytes(jobs["bare"], bare)
    floors = 1 + rerun / batch["input_ids"].numel(), 1 + seconds["rerun"] / seconds["bare"]
    both = {"bare": bare, "ours": model}
    decoding = least_seconds(
        {key: decoding_job(each, tokenizer, pairs, new_tokens) for key, each in both.items()}, rounds
    )
    steps = (seconds[key] / seconds["bare"] for key in ("ours", "loss_only", "full"))
    row(name, model.config.encoder, *floors, *steps, memory, decoding["ours"] / decoding["bare"])


def tokenizing(name, pairs, rounds):
    base = AutoTokenizer.from_pretrained(name)
    ours = numvalue.attach(name)[1]
    nupa = [example.prompt + example.completion for example in numvalue.data.nupa.generate()]
    dense = " ".join(f"{index}.5 + -{7 * index}," for index in range(10**6))
    texts = {
        "NUPA rows": nupa,
        "GSM8K rows": [prompt + answer for prompt, answer in pairs],
        "1 MB of numbers": [dense[: 10**6]],
        "10 MB of numbers": [dense[: 10**7]],
    }
    table(f"Tokenizer of {name}", "Time", "Seconds", "Tokens, against plain text")
    for kind, each in texts.items():
        jobs = {key: partial(tokenizer, each, verbose=False) for key, tokenizer in (("base", base), ("ours", ours))}
        seconds = least_seconds(jobs, rounds if len(each) > 1 else 2)
        counts = {key: sum(map(len, job()["input_ids"])) for key, job in jobs.items()}
        row(kind, seconds["ours"] / seconds["base"], seconds["ours"], counts["ours"] / counts["base"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for --gsm8k")
    parser.add_argument("--rounds", type=int, help="by default 25, 10 for the large batch, and 3 with --gsm8k")
    arguments = parser.parse_args()
    prepare()
    table("Rows", "Encoder", *COLUMNS)
    if arguments.gsm8k is None:
        for name, lengths in BATCHES.items():
            for encoder in ENCODERS:
                compare(name, *fresh_llama(encoder), sums(lengths), 8, arguments.rounds or max(400 // len(lengths), 10))
        return
    records = map(json.loads, arguments.gsm8k.read_text(encoding="utf-8").splitlines()[:1000])
    pairs = [(record["question"], f"\n{record['answer']}") for record in records]
    for encoder in ENCODERS:
        model, tokenizer = numvalue.attach(arguments.model, encoder=encoder, dtype="float32")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        compare("The first 4 of GSM8K", model, tokenizer, pairs[:4], 32, arguments.rounds or 3)
    tokenizing(arguments.model, pairs, arguments.rounds or 3)


if __name__ == "__main__":
    main()
