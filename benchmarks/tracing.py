"""Times the tracing and lowering of each network's step for a GPU. It takes none.

python -m benchmarks.tracing [NAME ...]
"""

import argparse
import multiprocessing
import time
from statistics import median

from . import networks
from .models.step import argument_types, jitted_step


def _seconds(name: str, accelerated: bool) -> float:
    workload = networks.build(name, False)
    types = argument_types(workload)
    start = time.thread_time()
    jitted_step(workload, accelerated).trace(*types).lower(lowering_platforms=("cuda",))
    return time.thread_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(networks.YARDSTICK), metavar="NAME")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - set(networks.NETWORKS):
        parser.error(f"{sorted(unknown)} must be among {list(networks.NETWORKS)}")
    # JAX keeps what it has traced, so each sample takes a new process.
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        for name in args.names:
            times = pool.starmap(_seconds, [(name, True), (name, False)] * args.repeats, 1)
            ours, lax = median(times[::2]), median(times[1::2])
            print(f"{name}: {ours:.2f} s, lax {lax:.2f} s, {ours / lax:.1f}x", flush=True)


if __name__ == "__main__":
    main()
