"""`score` on eight prompts of unequal length, against eight that all have the greatest, with 50,000 logits."""

from functools import partial

from timing import least_seconds, peak_bytes, prepare, row, table
from workloads import SMALL, fresh_llama

import numvalue

LONGEST = 1000
SPREADS = {"125 to 1,000 tokens": 125, "993 to 1,000 tokens": 1}


def main():
    prepare()
    model, tokenizer = fresh_llama("gru", {**SMALL, "vocab_size": 50_000, "max_position_embeddings": 2048})

    def job(step):
        prompts = ["~" * (LONGEST - step * at - 2) + " 7" for at in range(8)]
        return partial(numvalue.score, model, tokenizer, prompts, [" 19.5 or 20"] * 8)

    jobs = {"equal": job(0), **{name: job(step) for name, step in SPREADS.items()}}
    seconds, peaks = least_seconds(jobs, 3), {name: peak_bytes(each, model) for name, each in jobs.items()}
    table("Prompts", "Time", "Peak memory")
    for name in SPREADS:
        row(name, seconds[name] / seconds["equal"], peaks[name] / peaks["equal"])


if __name__ == "__main__":
    main()
