"""A convolution that also sums its result and the squares of that, for a norm that follows.

The sums are values alone. `known_moments` gives them the derivatives that a pass over the result
would have had, so nothing after it can tell the difference.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from .._lowering import gpu_extras
from .._lowering.lax_steps import operands_in
from .._model.dtypes import sum_dtype, widen
from .._model.problem import Problem
from .._model.steps import Extent, Step
from . import batching, common, standalone
from .convolution import convolve, input_names
from .derivatives import saveable, tangents_of


def convolve_with_moments(
    problem: Problem, named: Mapping[str, Array], extent: Extent
) -> list[Array]:
    """The result and its two sums. The problem's steps only add."""
    inputs = (named[name] for name in input_names(problem))
    return common.checkable(summed_p.bind(*inputs, problem=problem, extent=extent))


def known_moments(x: Array, wide: Array, sums: Sequence[Array], extent: Extent) -> list[Array]:
    """As `standalone.moments`, from the sums that x's convolution gave."""
    return known_p.bind(x, wide, *sums, extent=extent)


def _in_parts(*inputs: Array, problem: Problem, extent: Extent) -> list[Array]:
    (y,) = convolve(problem, dict(zip(input_names(problem), inputs)))
    return [y, *standalone.moments(y, widen(y), extent)]


def _on_gpu(*inputs: Array, problem: Problem, extent: Extent, devices: int) -> list[Array]:
    named = dict(zip(input_names(problem), inputs))
    a, w = (named[name].astype(problem.dtype) for name in ("a", "w"))
    operands = operands_in(problem.epilogue, named)
    found = gpu_extras.with_moments(problem, a, w, operands, extent, devices=devices)
    return found or _in_parts(*inputs, problem=problem, extent=extent)


def _given(x: Array, wide: Array, *sums: Array, **_: Any) -> Sequence[Array]:
    return sums


summed_p = common.new_primitive("summed", on_gpu=_on_gpu, elsewhere=_in_parts)
known_p = common.new_primitive("known_moments", on_gpu=_given, elsewhere=_given)


@summed_p.def_abstract_eval
def _summed_types(a: ShapedArray, *_: Any, problem: Problem, extent: Extent) -> list[ShapedArray]:
    shape, dtype = problem.result_shape, problem.result_dtype
    sums = common.shaped(a, Step("add", extent=extent).operand_shape(shape), sum_dtype(dtype))
    return [common.shaped(a, shape, dtype), sums, sums]


def _summed_jvp(
    primals: Sequence[Array], given: Sequence[Any], *, problem: Problem, extent: Extent
) -> Any:
    named = dict(zip(input_names(problem), primals))
    dots = {name: dot for name, dot in zip(named, given) if not common.is_zero(dot)}
    y, *sums = saveable(convolve_with_moments(problem, named, extent))
    zeros = [ad.Zero(jax.typeof(one).to_tangent_aval()) for one in sums]
    return [y, *sums], [*tangents_of(problem, dots, named), *zeros]


def _known_jvp(primals: Sequence[Array], given: Sequence[Any], *, extent: Extent) -> Any:
    x, wide, *sums = primals
    results = known_moments(x, wide, sums, extent)
    if common.is_zero(given[1]):
        return results, [ad.Zero(jax.typeof(one).to_tangent_aval()) for one in results]
    return results, standalone.moments_tangents(x, given[1], extent)


def _batch_summed(
    size: int, inputs: Sequence[Array], axes: common.Axes, **params: Any
) -> list[Array]:
    return jax.vmap(partial(_in_parts, **params), tuple(axes))(*inputs)


known_p.def_abstract_eval(lambda x, wide, *sums, extent: list(sums))
ad.primitive_jvps[summed_p] = common.keeping_64_bits(_summed_jvp)
ad.primitive_jvps[known_p] = common.keeping_64_bits(_known_jvp)
common.define_batching(summed_p, _batch_summed)
common.define_batching(known_p, partial(batching.as_copies, known_p))
