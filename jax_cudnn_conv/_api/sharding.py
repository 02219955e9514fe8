"""Fits a call to the mesh of its operands, so that the primitives only ever meet Auto axes."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, get_abstract_mesh

from .._model.geometry import Shape

OutSharding = NamedSharding | PartitionSpec | None


def check_out_sharding(out_sharding: Any) -> OutSharding:
    if out_sharding is not None and not isinstance(out_sharding, NamedSharding | PartitionSpec):
        raise TypeError(
            f"out_sharding must be a NamedSharding, a PartitionSpec or None, got {out_sharding!r}"
        )
    return out_sharding


def on_mesh(
    function: Callable[..., Array],
    operands: Sequence[Array | None],
    shape: Shape,
    follows: Sequence[int | None],
    out_sharding: OutSharding,
) -> Array:
    """Calls `function`. By default, axis i of its result is sharded as the first operand's axis
    `follows[i]` is."""
    types = [jax.typeof(operand) for operand in operands if operand is not None]
    # The cast's transpose is the one sum of a replicated operand's gradient over shard_map's axes.
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    operands = [None if x is None else _vary(x, varying) for x in operands]

    meshes = [get_abstract_mesh(), *(t.sharding.mesh for t in types)]
    if isinstance(out_sharding, NamedSharding):
        meshes.append(out_sharding.mesh.abstract_mesh)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    if mesh is None:
        if spec is not None and any(axes is not None for axes in spec):
            raise ValueError(
                f"out_sharding needs a mesh with Explicit axes, got {out_sharding}. "
                "On Auto axes, use jax.lax.with_sharding_constraint."
            )
        return function(*operands)
    if spec is None:
        given = [None if axis is None else types[0].sharding.spec[axis] for axis in follows]
        spec = PartitionSpec(*(_if_divides(mesh, axes, size) for axes, size in zip(given, shape)))
    with jax.sharding.use_abstract_mesh(mesh):
        return auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(*operands)


def _vary(array: Array, axes: frozenset[Any]) -> Array:
    missing = axes - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def _if_divides(mesh: Any, axes: Any, size: int) -> Any:
    names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
    return axes if size % prod(mesh.shape[name] for name in names) == 0 else None
