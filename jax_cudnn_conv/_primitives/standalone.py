"""Steps with no convolution, and sums of their values over positions: what a norm is made of.

Each primitive takes x, x widened, and the steps' operands. Values are computed from x, and tangents
from the widened one alone. So x is what the backward pass keeps, and the gradients that several of
them give x are added before they are rounded.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from .._lowering import gpu_passes, lax_steps
from .._model.dtypes import sum_dtype
from .._model.steps import SLOPE, TOTAL, Extent, Step, Steps, operand_names
from . import batching, common
from .pushforward import push_forward

Named = Mapping[str, Array]

_SQUARE = (Step("square"),)


def through_steps(steps: Steps, x: Array, wide: Array, operands: Named, dtype: jnp.dtype) -> Array:
    inputs = (operands[name] for name in operand_names(steps))
    return common.checkable(steps_p.bind(x, wide, *inputs, steps=steps, dtype=dtype))[0]


def total(steps: Steps, x: Array, wide: Array, operands: Named, extent: Extent) -> Array:
    """The sum of the steps' output, with the extent that all their operands have."""
    inputs = (operands[name] for name in operand_names(steps))
    results = totals_p.bind(x, wide, *inputs, steps=steps, wanted=(TOTAL,), extent=extent)
    return common.checkable(results)[0]


def moments(x: Array, wide: Array, extent: Extent) -> tuple[Array, Array]:
    """The sums of x and of x * x, from one pass."""
    results = totals_p.bind(x, wide, steps=_SQUARE, wanted=(SLOPE, TOTAL), extent=extent)
    slope, squares = common.checkable(results)
    return slope / 2, squares


def moments_tangents(x: Array, dot: Array, extent: Extent) -> list[Array]:
    """From the tangent of the widened x."""
    summed = range(1 if extent == "channel" else 2, x.ndim - 1)
    squares = push_forward(_SQUARE, x, None, {"saved": x}, {"z": dot}, dot.dtype)
    return [dot.sum(summed), squares.sum(summed)]


def _named(steps: Steps, x: Array, operands: Sequence[Array]) -> dict[str, Array]:
    return {"saved": x, **dict(zip(operand_names(steps), operands))}


def _dots(steps: Steps, tangents: Sequence[Any]) -> dict[str, Array]:
    named = zip(("z", *operand_names(steps)), tangents[1:])
    return {name: dot for name, dot in named if not common.is_zero(dot)}


def _from_wide(function: common.Function) -> common.Function:
    return lambda _, wide, *operands, **params: function(wide, wide, *operands, **params)


def _steps_in_lax(
    x: Array, wide: Array, *operands: Array, steps: Steps, dtype: jnp.dtype, **_: Any
) -> list[Array]:
    given = lax_steps.operands_in(steps, _named(steps, x, operands))
    return [lax_steps.values(steps, x, given)[-1].astype(dtype)]


def _run_totals(
    form: Callable[..., Named],
    x: Array,
    wide: Array,
    *operands: Array,
    steps: Steps,
    wanted: tuple[str, ...],
    extent: Extent,
) -> list[Array]:
    found = form(steps, wanted, extent, _named(steps, x, operands))
    return [found[name] for name in wanted]


def _totals_on_gpu(*operands: Array, devices: int, **params: Any) -> list[Array]:
    if operands[0].size == 0:
        return _totals_in_lax(*operands, **params)
    return _run_totals(partial(gpu_passes.totals, devices=devices), *operands, **params)


_totals_in_lax = partial(_run_totals, lax_steps.totals)

# XLA's loops run near the copy rate, and join the steps to a pad, a pool or a residual beside them.
steps_p = common.new_primitive("steps", on_gpu=_steps_in_lax, elsewhere=_steps_in_lax)
totals_p = common.new_primitive("totals", on_gpu=_totals_on_gpu, elsewhere=_totals_in_lax)


@steps_p.def_abstract_eval
def _steps_types(x: ShapedArray, *_: Any, steps: Steps, dtype: jnp.dtype) -> Any:
    return [common.shaped(x, x.shape, dtype)]


@totals_p.def_abstract_eval
def _totals_types(x: ShapedArray, *_: Any, wanted: Sequence[str], extent: Extent, **__: Any) -> Any:
    shape = Step("add", extent=extent).operand_shape(x.shape)
    return [common.shaped(x, shape, sum_dtype(x.dtype))] * len(wanted)


def _steps_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, steps: Steps, dtype: jnp.dtype
) -> Any:
    x, _, *operands = primals
    (y,) = steps_p.bind(*primals, steps=steps, dtype=dtype)
    if not (dots := _dots(steps, tangents)):
        return [y], [ad.Zero(jax.typeof(y).to_tangent_aval())]
    return [y], [push_forward(steps, x, y, _named(steps, x, operands), dots, dtype)]


def _totals_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, wanted: tuple[str, ...], **params: Any
) -> Any:
    """The total's gradients by its operands come out of the same pass as the total itself."""
    (x, _, *operands), steps = primals, params["steps"]
    dots = _dots(steps, tangents)
    moving = [name for name in dots if name != "z" and TOTAL in wanted]
    names = tuple(dict.fromkeys([*wanted, *moving]))
    found = dict(zip(names, totals_p.bind(*primals, wanted=names, **params)))

    def tangent_of(name: str) -> Any:
        summed = range(found[name].ndim - 1, x.ndim - 1)
        if name == SLOPE and steps == _SQUARE and dots:
            return 2 * dots["z"].sum(summed)  # Every norm has this, and it is quicker to trace.
        if name != TOTAL:
            in_lax = _from_wide(_totals_in_lax)
            return common.jvp_through(in_lax, primals, tangents, wanted=(name,), **params)[1][0]
        result = found[TOTAL]
        terms = [found[operand] * dots[operand] for operand in moving]
        if "z" in dots:
            named = _named(steps, x, operands)
            each = push_forward(steps, x, None, named, {"z": dots["z"]}, result.dtype)
            terms.append(each.sum(summed))
        return sum(terms[1:], terms[0]) if terms else ad.Zero(jax.typeof(result).to_tangent_aval())

    return [found[name] for name in wanted], list(map(tangent_of, wanted))


def _transpose(
    function: common.Function, cotangents: Sequence[Any], *operands: Any, **params: Any
) -> list[Any]:
    """For a function that is linear, as a centred and scaled value is."""
    without_x = (None, *operands[1:])
    return common.transpose_through(_from_wide(function), cotangents, without_x, **params)


def _drop_unused_totals(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    wanted = tuple(name for name, use in zip(eqn.params["wanted"], used) if use)
    outvars = [var for var, use in zip(eqn.outvars, used) if use]
    return eqn.replace(outvars=outvars, params=eqn.params | {"wanted": wanted})


common.define_derivatives(steps_p, _steps_jvp, partial(_transpose, _steps_in_lax))
common.define_derivatives(totals_p, _totals_jvp, partial(_transpose, _totals_in_lax))
common.define_batching(steps_p, partial(batching.as_copies, steps_p))
common.define_batching(totals_p, partial(batching.as_copies, totals_p))
common.define_pruning(totals_p, _drop_unused_totals)
