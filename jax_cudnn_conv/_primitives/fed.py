"""A layer that is also told how its input is made: by a scale, a shift and an activation.

Where the call can apply those as it loads, nothing reads the input, and XLA never writes it. Under
any transformation it is the plain layer, since a weight gradient needs that input anyway.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from .._lowering import gpu_extras, gpu_path
from .._lowering.fusing import normalises_on_load
from .._lowering.lax_steps import operands_in
from .._lowering.rewrites import REWRITES
from .._lowering.slicing import slice_up
from .._model.problem import Problem
from .._model.steps import Extent, Step, Steps
from . import common
from .convolution import input_names
from .layer import layer
from .moments import convolve_with_moments
from .parts import Named


class Recipe(NamedTuple):
    source: Array  # Shaped and typed as the input.
    scale: Array  # (copies, batch, channels), in float32.
    shift: Array


_RECIPE = len(Recipe._fields)  # The last inputs, which only repeat what the first one says.
# A call has room to write its input out. From this size, two halves of the batch share that room.
_HALVED_BYTES = 2**28


def fed_layer(
    problem: Problem, moments: Extent | None, inputs: Named, recipe: Recipe, activation: Steps
) -> list[Array]:
    """The result, and its `moments` if it has any."""
    given = (inputs[name] for name in input_names(problem))
    results = fed_p.bind(*given, *recipe, problem=problem, moments=moments, activation=activation)
    return common.checkable(results)


def _plain(*inputs: Array, problem: Problem, moments: Extent | None, **_: Any) -> list[Array]:
    named = dict(zip(input_names(problem), inputs))
    return convolve_with_moments(problem, named, moments) if moments else [layer(problem, named)]


def _on_gpu(
    *inputs: Array, problem: Problem, moments: Extent | None, activation: Steps, devices: int
) -> list[Array]:
    as_stated = normalises_on_load(problem) and not any(rewrite(problem) for rewrite in REWRITES)
    named, recipe = dict(zip(input_names(problem), inputs)), Recipe(*inputs[-_RECIPE:])
    affine = (Step(kind, extent="sample", dtype=recipe.scale.dtype) for kind in ("scale", "add"))
    fed = problem.but(prologue=(*affine, *activation))
    halves = 2 if recipe.source.nbytes >= devices * _HALVED_BYTES else 1
    if not (slicing := as_stated and slice_up(fed, devices * halves)):
        return _plain(*inputs, problem=problem, moments=moments)
    operands = [*operands_in(problem.epilogue, named), recipe.scale, recipe.shift]
    w = named["w"].astype(problem.dtype)
    if moments:
        return gpu_extras.call_with_moments(slicing, recipe.source, w, operands, moments)
    return gpu_path.call(slicing, recipe.source, w, operands)


fed_p = common.new_primitive("fed", on_gpu=_on_gpu, elsewhere=_plain)


@fed_p.def_abstract_eval
def _types(*inputs: Any, problem: Problem, moments: Extent | None, **_: Any) -> Any:
    shape = problem.result_shape
    types = [(shape, problem.result_dtype)]
    if moments:
        types += [(Step("add", extent=moments).operand_shape(shape), inputs[-1].dtype)] * 2
    return [common.shaped(inputs[0], *one) for one in types]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return common.jvp_through(_plain, primals[:-_RECIPE], tangents[:-_RECIPE], **params)


def _transpose(cotangents: Sequence[Any], *inputs: Any, **params: Any) -> list[Any]:
    found = common.transpose_through(_plain, cotangents, inputs[:-_RECIPE], **params)
    return [*found, *[None] * _RECIPE]


def _batch(size: int, inputs: Sequence[Array], axes: common.Axes, **params: Any) -> list[Array]:
    return jax.vmap(partial(_plain, **params), tuple(axes))(*inputs)


common.define_derivatives(fed_p, _jvp, _transpose)
common.define_batching(fed_p, _batch)
