"""Times each network from tracing to the end of its first step, with empty caches and with ours."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

import jax
import jax.numpy as jnp

from . import networks
from .first_calls import ROLES, Seconds, first_calls
from .models.step import argument_types, jitted_step
from .worker import WorkerError


def _step(network: str, tiny: bool, contender: str) -> tuple[Any, Any]:
    workload = networks.build(network, tiny)
    types = argument_types(workload)
    zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, types))()
    return jitted_step(workload, contender == "ours"), zeros


def line(network: str, times: Mapping[str, Seconds]) -> str:
    def cell(role: str) -> str:
        stages = " + ".join(f"{seconds:5.1f}" for seconds in times[role])
        return f"{stages} = {sum(times[role]) / sum(times['lax']):4.2f}x"

    return " | ".join([f"{network:12}", *map(cell, ROLES)])


def main(arguments: Sequence[str] | None = None) -> int:
    usable = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser("python -m benchmarks.first_steps", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=list(networks.YARDSTICK), metavar="NAME")
    add("--cores", type=int, default=len(usable), help="for each network (default: all)")
    add("--jobs", type=int, default=1, help="networks at once, on other cores and the same GPU")
    add("--tiny", action="store_true", help="sizes for a CPU")
    args = parser.parse_args(arguments)
    if unknown := set(args.names) - set(networks.NETWORKS):
        parser.error(f"{sorted(unknown)} must be among {list(networks.NETWORKS)}")
    if min(args.cores, args.jobs) < 1 or args.cores * args.jobs > len(usable):
        parser.error(f"--cores times --jobs must be from 1 to {len(usable)}, the cores at hand")

    free: SimpleQueue[list[int]] = SimpleQueue()
    for job in range(args.jobs):
        free.put(usable[job * args.cores : (job + 1) * args.cores])

    def measure(network: str) -> bool:
        cores = free.get()
        try:
            print(line(network, first_calls(partial(_step, network, args.tiny), cores)), flush=True)
        except WorkerError as error:
            print(f"{network} failed in {error}"[:200], flush=True)
            return False
        finally:
            free.put(cores)
        return True

    print(f"cores: {args.cores}; seconds to lower + compile + run, and their sum over lax's")
    print(f"{'':12} | {'empty caches':29} | {'second process':29} | lax", flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all([*pool.map(measure, args.names)]) else 1


if __name__ == "__main__":
    sys.exit(main())
