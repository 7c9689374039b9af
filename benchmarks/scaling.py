"""A training step's time and memory against the bare backbone's, for a job and for ten times that job.

    python benchmarks/scaling.py

The backbone is narrow, so that our own part stands out from its noise.
"""

import argparse

from speed import ENCODERS
from timing import least_seconds, peak_bytes, prepare, row, table
from workloads import SMALL, fresh_llama, sums, training_batch, training_job

SIZES = {**SMALL, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
# Rows, tokens in a prompt, and numbers in a prompt. To hold ten times the numbers, both rows are long.
JOBS = {
    "Rows": ((16, 55, 2), (160, 55, 2)),
    "Length": ((16, 55, 2), (16, 622, 2)),
    "Numbers in a row": ((16, 200, 2), (16, 200, 20)),
}


def measure(model, tokenizer, rows, length, numbers, rounds):
    """Time and memory, as multiples of the bare backbone's."""
    batch = training_batch(tokenizer, sums([length] * rows, numbers))
    models = {"bare": model.backbone, "ours": model}
    jobs = {name: training_job(each, batch) for name, each in models.items()}
    seconds, memory = least_seconds(jobs, rounds), {name: peak_bytes(jobs[name], models[name]) for name in jobs}
    return [each["ours"] / each["bare"] for each in (seconds, memory)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    prepare()
    table("Ten times the", "Encoder", "Time", "Peak memory")
    for name, sizes in JOBS.items():
        for encoder in ENCODERS:
            small, large = (measure(*fresh_llama(encoder, SIZES), *size, rounds) for size in sizes)
            row(name, encoder, *(f"{before:.2f} to {after:.2f}" for before, after in zip(small, large, strict=True)))


if __name__ == "__main__":
    main()
