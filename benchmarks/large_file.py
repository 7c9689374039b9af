"""Peak memory of writing a NUPA file of the official size, and of scoring a sample of it. Needs Linux or macOS.

python benchmarks/large_file.py [--suffix .jsonl] [--sample 10]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT = 4e9


def peak_bytes(*arguments: object) -> int:
    """The greatest resident set size of one numvalue command."""
    process = subprocess.Popen([sys.executable, "-m", "numvalue", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status):
        sys.exit(f"numvalue {arguments[0]} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suffix", choices=(".json", ".jsonl"), default=".json")
    parser.add_argument("--per-length", type=int, default=1000, help="items written for each task and length")
    parser.add_argument("--sample", type=int, default=1, help="items scored for each task and length")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file, run = Path(scratch, f"nupa{options.suffix}"), Path(scratch, "run")
        # The official test.json has 688 MB, and this is a little more. The training split is the quickest to draw.
        size = ["--max-length", 66, "--per-length", options.per_length, "--split", "train"]
        writing = peak_bytes("data", "nupa", "--out", file, *size)
        peak_bytes(
            "train",
            "--out",
            run,
            "--max-steps",
            1,
            "--set",
            "eval={per_length: 1, periodic_items: 1, longer_lengths: []}",
        )
        scoring = peak_bytes("eval", run, "--data", file, "--per-length", options.sample)
        print(f"file     {file.stat().st_size / 1e6:.0f} MB")
    print(f"writing  {writing / 1e9:.2f} GB")
    print(f"scoring  {scoring / 1e9:.2f} GB, against a limit of {LIMIT / 1e9:.0f} GB")
    sys.exit(scoring > LIMIT)


if __name__ == "__main__":
    main()
