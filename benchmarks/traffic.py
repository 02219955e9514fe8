"""Counts the bytes that a network's step moves, by compiling it for an H100. It takes no GPU.

    JAX_PLATFORMS=cpu python -m benchmarks.traffic resnet --list 100

JAX's CUDA plugin must be installed. Bytes are given as time at the copy rate. That is a floor for a
kernel that reads all of its operands, and says nothing of arithmetic or of launches.
"""

import argparse
import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from . import networks
from .models.step import argument_types, jitted_step

_BYTES_PER_MICROSECOND = 2.95e6
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""
_INSTRUCTION = r"(?m)^ +(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)"


class Kernel(NamedTuple):
    name: str
    multiplies: bool  # It is a convolution or a matrix product.
    microseconds: float
    results: str


def _bytes(types: str) -> int:
    """Workspaces, which are u8, do not count."""
    return sum(
        prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for kind, bits, sizes in re.findall(r"([a-z]+)(\d*)\[([\d,]*)\]", types)
        if kind + bits != "u8"
    )


def kernels_in(hlo: str) -> Iterator[Kernel]:
    sizes = {}
    for name, types, opcode, operands, rest in re.findall(_INSTRUCTION, hlo.split("\nENTRY")[1]):
        sizes[name] = _bytes(types)
        if opcode in ("fusion", "custom-call", "copy"):
            moved = sum(sizes[one] for one in {name, *re.findall(r"%[\w.-]+", operands)})
            (label,) = re.findall(r'custom_call_target="(.*?)"', rest) or [name]
            multiplies = bool(
                re.search("fprop|dgrad|wgrad|backward|cudnn.conv[FB]|gemm|blas", label)
            )
            results = re.sub(r"\{.*?\}", "", types)
            yield Kernel(label, multiplies, moved / _BYTES_PER_MICROSECOND, results)


def _compiled(name: str, accelerated: bool) -> Any:
    (device,) = topologies.get_topology_desc(
        "", "cuda", target_config=_H100, topology="1x1x1"
    ).devices
    sharding, workload = jax.sharding.SingleDeviceSharding(device), networks.build(name, False)
    types = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), argument_types(workload))
    # The kernels' machine code is not needed, and takes the longest.
    quickly = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
    return jitted_step(workload, accelerated).lower(*types).compile(quickly)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=networks.NETWORKS)
    parser.add_argument("--lax", action="store_true", help="without accelerate")
    parser.add_argument("--list", type=float, metavar="US", help="list the kernels above this time")
    args = parser.parse_args()
    for name in args.names:
        program = _compiled(name, not args.lax)
        kernels = list(kernels_in(program.as_text()))
        rest, products = (sum(k.microseconds for k in kernels if k.multiplies == m) for m in (0, 1))
        for kernel in kernels:
            if args.list is not None and kernel.microseconds > args.list:
                print(f"{kernel.microseconds:6.0f} us  {kernel.name}  {kernel.results}")
        print(
            f"{name}: {len(kernels)} kernels move {products:.0f} us in products and {rest:.0f} us "
            f"in the rest, with {program.memory_analysis().temp_size_in_bytes >> 20} MiB temporary",
            flush=True,
        )


if __name__ == "__main__":
    main()
