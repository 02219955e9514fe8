"""Finds the int8 convolutions that XLA can give to cuDNN's integer engines."""

import jax.numpy as jnp

from .dataflow import REACH, Dataflow
from .equations import CAST, dtype_of, is_view
from .layer import Layer

IN_LAX = "int8 that is cast to float32, or clipped to int8, has integer engines in lax"
_INT8_BOUNDS = {-128, 127}


def has_integer_engines(flow: Dataflow, layer: Layer) -> bool:
    """They have no int32 result, so it must go no further than such a cast."""
    value, bounds = layer.result, set[float | None]()
    for _ in range(REACH if layer.dtype == jnp.int8 else 0):
        if (position := flow.only_reader(value)) is None:
            break
        eqn = flow.eqns[position]
        if eqn.primitive.name == CAST:
            wanted = jnp.int8 if bounds == _INT8_BOUNDS else jnp.float32
            return dtype_of(eqn.outvars[0]) == wanted and bounds in (set(), _INT8_BOUNDS)
        if eqn.primitive.name in ("clamp", "max", "min"):
            bounds.update(flow.constant(atom) for atom in eqn.invars if atom is not value)
        elif not is_view(eqn):
            break
        value = eqn.outvars[0]
    return False
