"""Compares drawn programs with and without accelerate, on the default device.

python -m tests.programs --first 0 --count 5000 --jobs 16
"""

import argparse
import os
import sys

from ..fuzz import failures
from .comparing import failure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1, help="processes, which share the GPU")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    failed, seeds = 0, range(args.first, args.first + args.count)
    for done, report in enumerate(failures(seeds, args.jobs, failure), 1):
        if report:
            failed += 1
            # The report of a crash names the other fuzzer's command.
            print(report.replace("tests.fuzz", __package__), flush=True)
        if done % 100 == 0 or done == args.count:
            print(f"{done - failed} passed, {failed} failed", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
