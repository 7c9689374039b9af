"""The share of a short `nupa-quick` run that is spent waiting for data.

python benchmarks/data_wait.py [--steps 160]

The run neither evaluates nor saves on the way, which would lower the share.
"""

import argparse
import sys
import tempfile
from collections import Counter
from time import perf_counter

import numvalue
from numvalue.training.trainer import RecipeTrainer

LIMIT = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=160, help="best a multiple of 8, the recipe's length_pool")
    steps = parser.parse_args().steps
    seconds = Counter()

    def time(name: str) -> None:
        method = getattr(RecipeTrainer, name)

        def timed(*args, **kwargs):
            start = perf_counter()
            result = method(*args, **kwargs)
            seconds[name] += perf_counter() - start
            return result

        setattr(RecipeTrainer, name, timed)

    time("train")
    time("get_batch_samples")  # drawing, tokenizing and padding
    overrides = {"training.max_steps": steps, "training.eval_strategy": "no", "training.save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        numvalue.train(
            "nupa-quick", out=folder, overrides={**overrides, "eval.per_length": 1, "eval.longer_lengths": []}
        )
    waiting, total = seconds["get_batch_samples"], seconds["train"]
    print(f"a step   {1000 * total / steps:.1f} ms")
    print(f"waiting  {1000 * waiting / steps:.1f} ms: {waiting / total:.1%}, against a limit of {LIMIT:.0%}")
    sys.exit(waiting / total > LIMIT)


if __name__ == "__main__":
    main()
