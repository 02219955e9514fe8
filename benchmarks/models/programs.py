"""Compiles steps into a folder, from which other processes and later runs load them."""

import hashlib
import os
import pickle
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

import jax_cudnn_conv as jcc

from .. import networks
from .contenders import CHOICES, JAX_CONTENDERS
from .kernels import Instructions, instructions_of
from .step import Carry, argument_types, jitted_step


class Program(NamedTuple):
    run: jax.stages.Compiled
    types: tuple[Carry, Any]
    instructions: Instructions
    temporary_bytes: int


def compile_step(
    network: str, tiny: bool, contender: str, folder: Path, choice: str = "tuned"
) -> tuple[Path, float | None]:
    """The program's file, and the seconds that it took to make if it was not there already."""
    start = time.perf_counter()
    workload = networks.build(network, tiny)
    with jcc.options(**CHOICES[choice]):
        lowered = jitted_step(workload, contender == "ours").lower(*argument_types(workload))
    options, device = JAX_CONTENDERS[contender], jax.devices()[0]
    key = (
        lowered.as_text(),
        options,
        os.environ.get("XLA_FLAGS"),
        jax.__version__,
        device.device_kind,
        device.client.platform_version,
    )
    path = folder / f"{network}.{contender}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    if path.exists():
        return path, None
    # Contenders have most fusions in common, and XLA need not time them again.
    (tunings := folder / "xla_autotuning").mkdir(parents=True, exist_ok=True)
    compiled = lowered.compile({**options, "xla_gpu_per_fusion_autotune_cache_dir": str(tunings)})
    contents = (
        serialize_executable.serialize(compiled)[0],
        instructions_of(compiled.as_text()),
        compiled.memory_analysis().temp_size_in_bytes,
    )
    unfinished = path.with_name(f"{path.name}.{os.getpid()}")
    unfinished.write_bytes(zlib.compress(pickle.dumps(contents)))
    unfinished.replace(path)
    return path, time.perf_counter() - start


def load(network: str, tiny: bool, path: Path) -> Program:
    serialized, instructions, temporary_bytes = pickle.loads(zlib.decompress(path.read_bytes()))
    types = argument_types(networks.build(network, tiny))
    run = serialize_executable.deserialize_and_load(
        serialized,
        in_tree=jax.tree.structure((types, {})),
        out_tree=jax.tree.structure((types[0], 0)),
        execution_devices=jax.devices()[:1],
    )
    return Program(run, types, instructions, temporary_bytes)
