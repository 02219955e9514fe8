"""Judges from a program's annotations whether its convolutions are sharded by batch alone.

Only XLA's partitioner knows for certain, and a program that asks it is never found in JAX's
persistent cache. So a wrong "no" costs the cache, and a wrong "yes" costs traffic.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from ..._model.geometry import Shape


class Annotated(NamedTuple):
    shape: Shape
    parts: Shape  # Into how many each axis is cut.
    in_signature: bool


def shards_only_the_batch(ctx: mlir.LoweringRuleContext, devices: int) -> bool:
    """The first operand is (copies, batch, ...), and is to be spread over `devices`."""
    data: Shape = ctx.avals_in[0].shape  # type: ignore[attr-defined]
    context: Any = ctx.module_context.axis_context
    total = context.mesh.size if isinstance(context, mlir.SPMDAxisContext) else devices
    samples = prod(data[:2]) * total // devices

    def holds_samples(array: Annotated) -> bool:
        # Axes before the batch are those of vmap and scan, or the primitives' own copies.
        leading = max(len(array.shape) - len(data) + 2, 1)
        cuts = list(zip(array.shape, array.parts))[:leading]
        whole = prod(parts for _, parts in cuts) == total
        return whole and samples % prod(size for size, parts in cuts if parts > 1) == 0

    arrays = [*_signature(ctx.module_context), *_constrained(ctx.module_context)]
    batches = [array for array in arrays if len(array.shape) > 1 and holds_samples(array)]
    if not batches:
        return False
    # Weights stored features first can pass for a batch, but then a larger one lies unsharded.
    largest = max(prod(array.shape) for array in batches)
    return not any(
        prod(array.parts) > 1 or (array.in_signature and prod(array.shape) > largest)
        for array in arrays
        if len(array.shape) > 2 and array.shape[0] == samples and not holds_samples(array)
    )


def _signature(context: mlir.ModuleContext) -> Iterator[Annotated]:
    """The program's arguments and results."""
    main: Any = context.symbol_table["main"]
    for key, types in (("arg_attrs", main.type.inputs), ("res_attrs", main.type.results)):
        for attributes, of_array in zip(main.attributes.get(key, ()), types):
            if "sdy.sharding" in attributes and isinstance(of_array, ir.RankedTensorType):
                yield Annotated(tuple(of_array.shape), _parts(attributes["sdy.sharding"]), True)


def _parts(attribute: ir.Attribute) -> Shape:
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)
    sizes = {axis.name: axis.size for axis in mesh}
    return tuple(
        prod(sizes[sdy.AxisRefAttr(axis).name] for axis in sdy.DimensionShardingAttr(one).axes)
        for one in sharding.dimension_shardings
    )


def _constrained(context: mlir.ModuleContext) -> Iterator[Annotated]:
    """What has been lowered so far. The module itself does not yet hold the enclosing loops."""
    for key in context.lowering_cache:
        if key.primitive.name in ("sharding_constraint", "reshard"):
            aval: Any = key.avals_in[0]
            # An operand on an Explicit mesh is resharded to Auto axes, and its type tells.
            sharding = dict(key.params).get("sharding", aval.sharding)
            if isinstance(sharding, NamedSharding):
                names = [n if isinstance(n, tuple) else (n,) for n in sharding.spec.partitions]
                parts = [prod(sharding.mesh.shape.get(n, 1) for n in own) for own in names]
                yield Annotated(aval.shape, (*parts, *[1] * (aval.ndim - len(parts))), False)
