"""Hands a convolution to XLA's partitioner, which calls back once it has sharded the operands."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..._model.problem import Problem
from ..custom_call import devices_to_share
from ..lax_steps import Operands, by_step
from .each_device import convolve_share
from .split import Factors, Spec, choose_split, factors_of, spatial_factor, summed_factors

# Takes the two operands, those of the steps that have one, and `problem=`.
Bind = Callable[..., Sequence[Array]]


def convolve_bound(
    bind: Bind, problem: Problem, a: Array, b: Array, operands: Operands
) -> list[Array]:
    return list(bind(a, b, *(x for x in operands if x is not None), problem=problem))


def can_call_back(ctx: mlir.LoweringRuleContext) -> bool:
    """Not from an export, inside a `shard_map` that leaves axes to XLA, or for absent devices."""
    context: Any = ctx.module_context
    if isinstance(context.axis_context, mlir.SPMDAxisContext):
        return False
    present = len(context.backend.devices()) if context.backend else 0
    return present >= devices_to_share(ctx) and not context.lowering_parameters.for_export


def with_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`custom_partitioning` wants devices and a mesh, which JAX gives only to a program that is
    seen to hold it. They serve to number the shards, so any devices will do."""
    context: Any = ctx.module_context
    count = devices_to_share(ctx)
    meshes = (aval.sharding.mesh for aval in ctx.avals_in)  # type: ignore[attr-defined]
    sizes = next((mesh.axis_sizes for mesh in meshes if mesh.size == count), (count,))
    # XLA may shard by a part of an axis.
    primes = tuple(prime for size in sizes for prime in _primes(size))
    axis_context = replace(
        context.axis_context,
        device_assignment=tuple(context.backend.devices()[:count]),
        abstract_mesh=AbstractMesh(primes, tuple(f"devices{i}" for i in range(len(primes)))),
    )
    return ctx.replace(module_context=context.replace(axis_context=axis_context))


def _primes(number: int) -> Iterator[int]:
    for divisor in range(2, number + 1):
        while number % divisor == 0:
            number //= divisor
            yield divisor


def convolve_partitioned(bind: Bind, *inputs: Array, problem: Problem) -> list[Array]:
    """To be lowered in a context from `with_devices`."""
    function = custom_partitioning(lambda *inputs: bind(*inputs, problem=problem))
    function.def_partition(
        partial(_partition, bind, problem), decode_shardings=False, **_sharding_rule(problem)
    )
    # Users may leave the callback's address out of the cache's key, and nothing else tells two
    # problems of the same shapes apart.
    with set_xla_metadata(jax_cudnn_conv=hashlib.sha256(repr(problem).encode()).hexdigest()):
        return function(*inputs)


def _factors(problem: Problem) -> tuple[list[Factors], list[Factors], list[Factors]]:
    """Of the two operands, of those of the steps, and of the results."""
    result: Any = factors_of(problem.geometry, problem.result)
    return (
        [factors_of(problem.geometry, role) for role in problem.operands],
        [step.operand_shape(result) for step in problem.epilogue if step.extent],  # type: ignore[misc]
        [result] * (1 + problem.keeps),
    )


def _sharding_rule(problem: Problem) -> dict[str, Any]:
    """That of XLA's own convolution, so that shardings spread through a program as with lax."""
    operands, of_steps, results = _factors(problem)

    def named(factors: Factors) -> list[str]:
        return [factor or f"whole{axis}" for axis, factor in enumerate(factors)]

    def listed(arrays: Sequence[Factors]) -> str:
        return ", ".join(" ".join(named(factors)) for factors in arrays)

    summed, spatial = summed_factors(problem), map(spatial_factor, range(problem.geometry.rank))
    of_w = named(factors_of(problem.geometry, "w"))
    return {
        "sharding_rule": f"{listed(operands + of_steps)} -> {listed(results)}",
        "reduction_factors": summed,
        "permutation_factors": tuple(factor for factor in spatial if factor not in summed),
        "need_replication_factors": tuple(name for name in of_w if name.startswith("whole")),
    }


def _partition(
    bind: Bind, problem: Problem, mesh: Mesh, inputs: Sequence[Any], outputs: Sequence[Any]
) -> Any:
    split = choose_split(problem, mesh.shape, [_spec(mesh, x) for x in (*inputs[:2], outputs[0])])

    def on_each_device(a: Array, b: Array, *of_steps: Array) -> list[Array]:
        operands = by_step(problem.epilogue, of_steps)
        # XLA calls back under whatever settings hold when it compiles, such as the user's mesh.
        x64 = jax.enable_x64(problem.dtype == np.float64)
        with x64, jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return convolve_share(partial(convolve_bound, bind), split, problem, a, b, operands)

    def sharding(spec: Spec) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*(names or None for names in spec)))

    operands, of_steps, results = _factors(problem)
    of_inputs = (*map(split.operand_spec, operands), *map(split.result_spec, of_steps))
    of_outputs = [sharding(split.result_spec(factors)) for factors in results]
    return mesh, on_each_device, of_outputs, tuple(map(sharding, of_inputs))


def _spec(mesh: Mesh, array: jax.ShapeDtypeStruct) -> Spec:
    """A sharding that no spec describes gets a near one, to which XLA then moves the array."""
    indices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    # Where the shard starts on the device that is one step from the first along each axis.
    steps = np.eye(len(mesh.axis_names), dtype=int)
    starts = {
        name: [rows.start or 0 for rows in indices[mesh.devices[tuple(step)]]]
        for name, step in zip(mesh.axis_names, steps)
    }
    return tuple(
        tuple(sorted((n for n in starts if starts[n][axis]), key=lambda n: -starts[n][axis]))
        for axis in range(array.ndim)
    )
