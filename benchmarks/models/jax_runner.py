"""Runs one JAX contender's compiled steps, a network at a time, in a worker's process."""

import time
from functools import cache
from pathlib import Path
from typing import Any

import jax

from ..networks import NETWORKS
from ..profile import launches
from . import agreement, kernels, programs
from .inputs import read_inputs
from .step import first_gradients

_program = cache(programs.load)


class _Loop:
    def __init__(self, program: programs.Program, inputs_path: Path, noise: float = 0) -> None:
        self.program = program
        arguments = read_inputs(inputs_path, program.types, noise)
        self.carry, self.batch = jax.block_until_ready(arguments)

    def step(self) -> tuple[Any, jax.Array]:
        self.carry, result = self.program.run(self.carry, self.batch)
        return self.carry, result

    def first_outcome(self) -> agreement.Outcome:
        carry, result = self.step()
        if not carry.optimizer_state:
            return {"output": agreement.sketch([result])}
        gradients = jax.device_get(jax.tree.leaves(first_gradients(carry)))
        return {"loss": [float(result)], "gradients": agreement.sketch(gradients)}


_loops: list[_Loop] = []


def preload(network: str, tiny: bool, program_path: Path) -> None:
    _program(network, tiny, program_path)


def begin(
    network: str, tiny: bool, program_path: Path, inputs_path: Path, is_reference: bool
) -> dict[str, Any]:
    """Makes the first step, in which our calls are tuned, and gets ready for `seconds`."""
    program = _program(network, tiny, program_path)
    _loops[:] = [_Loop(program, inputs_path)]
    start = time.perf_counter()
    outcome = _loops[0].first_outcome()
    found = {
        "device": jax.devices()[0].device_kind,
        "version": jax.__version__,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(program.types[0].params)),
        "temporary_bytes": program.temporary_bytes,
        "first_step_seconds": time.perf_counter() - start,
        "outcome": outcome,
    }
    if is_reference:
        shaken = _Loop(program, inputs_path, agreement.ROUNDING[NETWORKS[network]])
        found["sensitivity"] = agreement.errors(shaken.first_outcome(), outcome)
    return found


def seconds(steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        _, result = _loops[0].step()
    result.block_until_ready()
    return time.perf_counter() - start


def end() -> None:
    _loops.clear()


def profile(network: str, tiny: bool, program_path: Path, inputs_path: Path) -> dict[str, Any]:
    loop = _Loop(_program(network, tiny, program_path), inputs_path)
    jax.block_until_ready(loop.step())
    return kernels.split(launches(loop.step), loop.program.instructions)
