"""The two halves of a norm for the public convolutions, in the caller's layout and on its mesh."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import jax.numpy as jnp
from jax import Array

from .._model.dtypes import GPU_DTYPES, widen
from . import passes
from .applied import Applied
from .call import Layout
from .sharding import on_mesh


def _in_lax(x: Array, implementation: str | None) -> bool:
    return implementation == "xla" or x.dtype.name not in GPU_DTYPES or x.size == 0


def normalised(
    x: Array, layout: Layout, steps: Sequence[Applied], implementation: str | None
) -> Array:
    """x after the steps, in its own dtype if that is floating."""
    operands = [step.operand for step in steps]
    if jnp.isrealobj(x) and any(map(jnp.iscomplexobj, operands)):
        raise TypeError(f"input_scale and input_shift must be real, since x is {x.dtype.name}")
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        raise TypeError(f"input_scale and input_shift need floating-point x, got {x.dtype.name}")
    if _in_lax(x, implementation):
        wide = widen(x)
        for step in steps:
            wide = step(wide)
        return wide.astype(x.dtype)

    def run(x: Array, *operands: Array | None) -> Array:
        x = layout.enter(x, 1)
        given = (one if one is None else layout.enter(one, 1) for one in operands)
        applied = [replace(step, operand=operand) for step, operand in zip(steps, given)]
        return layout.leave(passes.through_steps(passes.Data(x, widen(x)), applied, x.dtype), 1)

    return on_mesh(run, (x, *operands), x.shape, range(x.ndim), None)


def mean_and_variance(
    y: Array, layout: Layout, per_sample: bool, implementation: str | None
) -> tuple[Array, Array]:
    batch, *spatial, channels = layout.sizes(y.shape)
    count = prod(spatial) * (1 if per_sample else batch)
    shape = (batch, channels) if per_sample else (channels,)

    def run(y: Array) -> Array:
        y = layout.enter(y, 1)
        if _in_lax(y, implementation):
            axes = tuple(range(per_sample, y.ndim - 1))
            return jnp.stack([widen(y).mean(axes), widen(y).var(axes)])
        data = passes.Data(y, widen(y))
        mean = passes.total(data, [], per_sample) / count
        centre = Applied("add", operand=-jnp.expand_dims(mean, range(1, y.ndim - 1)))
        variance = passes.total(data, [centre, Applied("square")], per_sample) / count
        return jnp.stack([mean, variance]).reshape(2, *shape)

    follows = [None, *[layout.order[0]] * per_sample, None]
    mean, variance = on_mesh(run, (y,), (2, *shape), follows, None)
    return mean, variance
