"""What decoding and long rows cost with and without place attention, against the bare backbone on the same ids.

python benchmarks/long_rows.py [--rounds 15] [--out figures.json]
"""

import argparse
import json
import logging
from pathlib import Path

import torch
from timing import describe, least_seconds, peak_bytes, prepare, row, table
from workloads import SMALL, decoding_job, fresh_llama, sums, training_batch, training_job

import numvalue
from numvalue.modeling.workarounds import CACHE

LONG = {**SMALL, "max_position_embeddings": 4096}
METHODS = {
    "The paper's method": {},
    "With place attention": {"place_attention": True},
    "With place attention, `projection=False`": {"place_attention": True, "projection": False},
}
COLUMNS = (
    "`generate()`, 16 rows",
    "`generate()`, 64 rows",
    "Added to a cached step at 200 tokens, ms",
    "The same at 2,000",
    "Training's memory at 4,000 tokens",
    "MB of `complete` at 400 tokens",
    "At 4,000",
)


def generating(model, tokenizer, rows, rounds):
    pairs = sums([55] * rows)
    jobs = {key: decoding_job(each, tokenizer, pairs, 16) for key, each in (("ours", model), ("bare", model.backbone))}
    seconds = least_seconds(jobs, rounds)
    return seconds["ours"] / seconds["bare"]


@torch.no_grad()
def added_to_a_step(model, tokenizer, length, rounds):
    ids = torch.tensor([tokenizer.encode(sums([length], terms=length // 20)[0][0])] * 2)

    def stepping(each, **inputs):
        cache = each.eval()(ids, use_cache=True, **inputs)[CACHE]
        return lambda: each(ids[:, -3:-2], **{CACHE: cache})

    jobs = {"ours": stepping(model, given_mask=torch.ones_like(ids)), "bare": stepping(model.backbone)}
    seconds = least_seconds(jobs, 3 * rounds)
    return 1000 * (seconds["ours"] - seconds["bare"])


def memory(model, tokenizer):
    batch = training_batch(tokenizer, sums([3992], terms=200))
    ours, bare = (peak_bytes(training_job(each, batch), each) for each in (model, model.backbone))
    return ours / bare


def completing(method, length):
    """Beside the weights, on a backbone so narrow that the bias stands out."""
    model, tokenizer = fresh_llama("mlp", {**LONG, "hidden_size": 32, "intermediate_size": 64}, **method)
    prompt = sums([length], terms=length // 20)[0][0]
    peak = peak_bytes(lambda: numvalue.complete(model, tokenizer, [prompt], max_new_tokens=2), model)
    return (peak - sum(weight.nbytes for weight in model.parameters())) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    prepare()
    logging.getLogger("numvalue").setLevel(logging.ERROR)  # each completion is cut short on purpose
    table("Method", *COLUMNS)
    figures = {}
    for name, method in METHODS.items():
        pair = fresh_llama("mlp", LONG, **method)
        cells = [generating(*pair, rows, options.rounds) for rows in (16, 64)]
        cells += [added_to_a_step(*pair, length, options.rounds) for length in (200, 2000)]
        figures[name] = dict(
            zip(COLUMNS, [*cells, memory(*pair), *(completing(method, length) for length in (400, 4000))], strict=True)
        )
        row(name, *figures[name].values())
    if options.out:
        content = {"machine": describe(), "rounds": options.rounds, "methods": figures}
        options.out.write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
