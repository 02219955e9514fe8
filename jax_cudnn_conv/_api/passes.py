"""Steps and sums over channel-last data with no convolution, as the primitives take them."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._model.dtypes import sum_dtype
from .._model.kinds import AFFINE
from .._model.steps import Extent, Step, Steps, operand_name
from .._primitives import standalone
from .._primitives.moments import known_moments
from .applied import Applied


class Data(NamedTuple):
    """Passes that share `wide` have their gradients added before they are rounded."""

    x: Array  # (batch, *spatial, channels)
    wide: Array  # x in the dtype of its sums.


def shortened_kinds(kinds: Sequence[str]) -> list[str]:
    """Any run of adds and scales is (x + c) * a + b. A mean is subtracted before it is scaled,
    since it may be far larger than what is left."""
    short: list[str] = []
    for affine, group in groupby(kinds, AFFINE.__contains__):
        run = list(group)
        if affine and "scale" in run:
            first = run.index("scale")
            short += ["add"] * (first > 0) + ["scale"] + ["add"] * ("add" in run[first:])
        else:
            short += ["add"] if affine else run
    return short


def _shortened(steps: Sequence[Applied]) -> list[Applied]:
    """As `shortened_kinds`."""
    short: list[Applied] = []

    def combine(index: int, step: Applied) -> None:
        operand = step(jnp.asarray(short[index].operand))
        short[index] = Applied(short[index].kind, operand=operand)

    for step in steps:
        last = [earlier.kind for earlier in short[-2:]]
        if step.kind in AFFINE and last[-1:] == [step.kind]:
            combine(-1, step)
        elif step.kind == "scale" and last == ["scale", "add"]:
            combine(-2, step)
            combine(-1, step)
        else:
            short.append(step)
    return short


def _stated(
    x: Array, applied: Sequence[Applied], by_sample: bool
) -> tuple[Steps, dict[str, Array], Extent]:
    """The operands have the axes of x, and are 1 long on the spatial ones."""
    dtype = sum_dtype(x.dtype)
    widened = [
        one if one.operand is None else Applied(one.kind, operand=one.operand.astype(dtype))
        for one in applied
    ]
    short = _shortened(widened)
    given = {i: one.operand for i, one in enumerate(short) if one.operand is not None}
    by_sample = by_sample or any(len(operand) > 1 for operand in given.values())
    extent: Extent = "sample" if by_sample else "channel"
    steps = tuple(
        Step(one.kind, extent=extent, dtype=dtype) if i in given else Step(one.kind, one.constant)
        for i, one in enumerate(short)
    )
    rows = (len(x) if by_sample else 1, x.shape[-1])
    operands = {
        operand_name(i): jnp.broadcast_to(operand.reshape(len(operand), -1), rows).reshape(
            steps[i].operand_shape((1, *x.shape))
        )
        for i, operand in given.items()
    }
    return steps, operands, extent


def through_steps(data: Data, applied: Sequence[Applied], dtype: jnp.dtype) -> Array:
    steps, operands, _ = _stated(data.x, applied, False)
    return standalone.through_steps(steps, data.x[None], data.wide[None], operands, dtype)[0]


def total(data: Data, applied: Sequence[Applied], by_sample: bool) -> Array:
    """(batch, channels), or (1, channels) if neither it nor an operand is `by_sample`."""
    steps, operands, extent = _stated(data.x, applied, by_sample)
    found = standalone.total(steps, data.x[None], data.wide[None], operands, extent)
    return found.reshape(-1, data.x.shape[-1])


def moments(data: Data, by_sample: bool, known: Sequence[Array] = ()) -> list[Array]:
    """The totals of x and of x * x, which are `known` if x's convolution has summed them."""
    x, wide = data.x[None], data.wide[None]
    extent: Extent = "sample" if by_sample else "channel"
    found = known_moments(x, wide, known, extent) if known else standalone.moments(x, wide, extent)
    return [one.reshape(-1, data.x.shape[-1]) for one in found]
