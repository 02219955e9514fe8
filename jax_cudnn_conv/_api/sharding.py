"""Fits a call to the mesh of its operands, so that the primitives only ever meet Auto axes."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, auto_axes, get_abstract_mesh

from .._model.geometry import Shape

OutSharding = NamedSharding | PartitionSpec | None
Spec = tuple[Any, ...]  # A PartitionSpec's entries, one for each axis.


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
    operands = [None if x is None else vary(x, varying) for x in operands]

    mesh = explicit_mesh(operands, out_sharding)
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
        spec = PartitionSpec(*following(mesh, given, shape))
    with jax.sharding.use_abstract_mesh(mesh):
        return auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(*operands)


def explicit_mesh(
    operands: Sequence[Array | None], out_sharding: OutSharding
) -> AbstractMesh | None:
    meshes = [
        get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in operands if x is not None),
    ]
    if isinstance(out_sharding, NamedSharding):
        meshes.append(out_sharding.mesh.abstract_mesh)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec_of(sharding: NamedSharding | PartitionSpec, ndim: int) -> Spec:
    given = (sharding.spec if isinstance(sharding, NamedSharding) else sharding).partitions
    return (*given, *[None] * (ndim - len(given)))


def following(mesh: Any, wanted: Iterable[Any], shape: Shape) -> Spec:
    """Leaves whole an axis that its devices do not divide, or that comes second to them."""
    spec: list[Any] = []
    used: set[Any] = set()
    for axes, size in zip(wanted, shape):
        names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
        fits = used.isdisjoint(names) and size % prod(mesh.shape[name] for name in names) == 0
        spec.append(axes if fits else None)
        used.update(names if fits else ())
    return tuple(spec)


def pin(array: Array, mesh: AbstractMesh | None, spec: Spec) -> Array:
    """Inside `on_mesh`, keeps XLA from sharding the array otherwise than its type did outside."""
    if mesh is None or mesh.auto_axes:
        return array
    return lax.with_sharding_constraint(array, PartitionSpec(*spec))


def vary(array: Array, axes: frozenset[Any]) -> Array:
    missing = axes - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array
