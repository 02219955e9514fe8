"""Runs what replaces some equations, so that its results have the types that theirs had."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import auto_axes

from .._api.sharding import vary
from .equations import allowing


def run_as_typed(
    function: Callable[..., list[Array]], inputs: Sequence[Array], avals: Sequence[Any]
) -> list[Array]:
    """Inside `function`, no axis of the mesh is Explicit, and all values vary alike."""
    mesh = avals[0].sharding.mesh
    inputs = [vary(x, avals[0].manual_axis_type.varying) for x in inputs]
    with allowing(avals[0].dtype):
        if not mesh.explicit_axes:
            return function(*inputs)
        specs: Any = [aval.sharding.spec for aval in avals]
        with jax.sharding.use_abstract_mesh(mesh):
            run = auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)
            return run(*inputs)
