"""Replaces layer and RMS norms over the channels, with their scale, shift and activation."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from .._model.dtypes import widen
from .._model.norm import Norm, kernel_takes
from .._model.steps import Step
from .._primitives.norm import normalise
from . import views
from .activations import activation_after
from .dataflow import Dataflow
from .equations import (
    Changes,
    defer,
    dtype_of,
    has_static_shape,
    is_placed_alike,
    is_view,
    shape_of,
)
from .frames import Frame, Frames
from .norm_algebra import Algebra, Value
from .placement import run_as_typed
from .polynomials import ONE, Monomial
from .sources import is_widening
from .views import View

Terms = tuple[tuple[Monomial, float], ...]


def replace_channel_norms(flow: Dataflow, frames: Frames) -> Changes:
    changes: Changes = {}
    for x, frame in _candidates(flow, frames):
        flow.anchor = min(flow.readers[x] - flow.claimed)
        algebra = Algebra(flow, x, frame)
        ends = (_replace(algebra, x, *end) for end in reversed(algebra.values.items()))
        changes |= next(filter(None, ends), {})
    return changes


def _candidates(flow: Dataflow, frames: Frames) -> Iterator[tuple[Var, Frame]]:
    """Some equation sums as many elements as they have channels."""
    summed = {
        prod(shape_of(eqn.invars[0])[axis] for axis in eqn.params["axes"])
        for eqn in flow.eqns
        if eqn.primitive.name == "reduce_sum" and has_static_shape(eqn.invars[0])
    }
    for x, frame in frames.items():
        if frame.shape[-1] not in summed or not kernel_takes(frame.shape[-1], dtype_of(x)):
            continue
        maker = flow.free_maker(x)
        widened = maker and is_widening(maker)  # XLA would write the wider copy just for our pass.
        if flow.readers[x] - flow.claimed and not (widened or flow.is_tangent(x)):
            yield x, frame


def _ends_alone(flow: Dataflow, result: Var, value: Value) -> bool:
    """Whether nothing else reads what leads to it, and it is in its narrowest form."""
    last = flow.made_by(result)
    if not last or is_view(last) or is_widening(last) or flow.is_tangent(result):
        return False
    made = (var for at in value.positions for var in flow.eqns[at].outvars)
    return all(flow.readers[var] <= value.positions for var in made if var is not result)


def _replace(algebra: Algebra, x: Var, result: Var, value: Value) -> Changes:
    flow, frame, found = algebra.flow, algebra.frame, algebra.as_norm(value.formula)
    if not (found and _ends_alone(flow, result, value)):
        return {}
    (spread, a, b), positions = found, set(value.positions)
    affine = {"scale": a} if not a.is_close(ONE) else {}
    affine |= {"add": b} if b.terms else {}
    steps = [Step(kind, extent="channel", dtype=algebra.dtypes[1]) for kind in affine]
    after = activation_after(flow, result, value.view, frame.shape)
    if (
        after
        and after.step.operand is None
        and is_placed_alike(after.result, result)
        and dtype_of(after.result) in algebra.dtypes
    ):
        positions.update(after.positions)
        steps.append(Step(after.step.kind, after.step.constant))
        result = after.result
    used = {i: one for i, one in enumerate(algebra.operands) if i in a.symbols | b.symbols}
    function = partial(
        _normalised,
        Norm(spread, tuple(steps), dtype_of(result)),
        frame,
        value.view,
        tuple(tuple(formula.terms.items()) for formula in affine.values()),
        tuple((i, source.view) for i, source in used.items()),
    )
    inputs, end = [x, *(source.atom for source in used.values())], max(positions)
    flow.claimed.update(positions)
    flow.add_reader(end, inputs)
    run = partial(_run, function, result.aval)
    new = defer(flow.eqns[end], run, invars=inputs, outvars=[result])
    return {position: [] for position in positions} | {end: [new]}


def _run(function: Any, aval: Any, *inputs: Array) -> list[Array]:
    return run_as_typed(function, inputs, [aval])


@partial(jax.jit, static_argnums=range(5))
def _normalised(
    norm: Norm,
    frame: Frame,
    view: View,
    formulas: Sequence[Terms],
    layouts: Sequence[tuple[int, View]],
    x: Array,
    *given: Array,
) -> list[Array]:
    """`formulas` make the steps' operands from those that are `given`."""
    known: dict[Hashable, Array] = {
        i: views.arrange(widen(array), own, frame.shape).ravel()
        for (i, own), array in zip(layouts, given)
    }
    zeros = jnp.zeros_like(x, jnp.float32, (1, frame.shape[-1]))
    operands = [
        zeros + sum(factor * prod(known[i] ** n for i, n in key) for key, factor in terms)
        for terms in formulas
    ]
    return [views.restore(normalise(norm, frame.arrange(x)[None], operands)[0], view)]
