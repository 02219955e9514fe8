"""Takes the steps after a convolution, as far as that saves a pass over memory.

An equation joins the layer only when nothing else reads the value that it replaces.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from .._model.dtypes import sum_dtype
from .._model.steps import MAX_STEPS, Derivative, Step, operand_name
from . import views
from .activations import activation_after
from .crops import take_crop
from .dataflow import REACH, Dataflow
from .equations import AFFINE_KINDS, CAST, dtype_of, is_placed_alike, is_view, shape_of
from .layer import FoundStep, Layer
from .sources import Source, is_widening, operand_source, source_of
from .views import View

_FLOAT32 = jnp.finfo(jnp.float32)


class _Link(NamedTuple):
    """A step, a cast, a copy or a view."""

    result: Var
    positions: Sequence[int]
    step: FoundStep | None = None
    # It reads a residual that XLA would otherwise compute on the fly.
    costs_a_write: bool = False


def take_epilogue(flow: Dataflow, layer: Layer) -> None:
    links, view = _chain(flow, layer)
    while view is not None and _take_until_crop(flow, layer, links, view):
        links, view = _chain(flow, layer)
    while links and not _is_worth_taking(flow, layer, links):
        layer.declined = links.pop().step or layer.declined
    for link in links:
        layer.result = link.result
        layer.positions += link.positions
        if is_view(eqn := flow.eqns[link.positions[-1]]):
            layer.views.append(eqn)
    layer.after = [*layer.after, *(link.step for link in links if link.step)]


def views_after(flow: Dataflow, layer: Layer) -> Iterator[tuple[Var, View, list[int]]]:
    """The layer's result, and then each view of it that nothing else branches from, with the
    positions that lead there."""
    value, view, positions = layer.result, layer.final_view, list[int]()
    while view:
        yield value, view, positions
        position = flow.only_reader(value)
        if position is None or len(positions) == REACH or not is_view(eqn := flow.eqns[position]):
            return
        value, view, positions = eqn.outvars[0], views.forward(view, eqn), [*positions, position]


def _take_until_crop(flow: Dataflow, layer: Layer, links: Sequence[_Link], view: View) -> bool:
    value = links[-1].result if links else layer.result
    steps, position = [link.step for link in links if link.step], flow.only_reader(value)
    if position is None or dtype_of(value) != dtype_of(layer.result):
        return False
    uniform = all(is_small(layer, step.operand) for step in steps)
    if not (uniform and take_crop(layer, flow.eqns[position], view)):
        return False
    layer.after = [*layer.after, *steps]
    layer.positions += [*(at for link in links for at in link.positions), position]
    return True


def _chain(flow: Dataflow, layer: Layer) -> tuple[list[_Link], View | None]:
    """With the view of its last value."""
    links: list[_Link] = []
    value = layer.result
    view: View | None = layer.result_view or views.whole(layer.shape)
    dtypes = (layer.dtype, sum_dtype(layer.dtype))
    while len(links) < REACH and dtype_of(value) in dtypes:
        position = flow.only_reader(value)
        link = _activation(flow, layer, value, view)
        if not link and position is not None:
            eqn = flow.eqns[position]
            if is_view(eqn) or eqn.primitive.name in (CAST, "copy"):
                link = _Link(eqn.outvars[0], [position])
            else:
                link = _affine(flow, layer, position, value, view)
        if not link or dtype_of(link.result) not in dtypes:
            break
        # A layer that mixes a primal's convolution with a tangent could not be transposed.
        if flow.is_tangent(link.result) != flow.is_tangent(value):
            break
        if link.step and not is_placed_alike(link.result, value):
            break
        if link.step and len(layer.after) + sum(bool(one.step) for one in links) == MAX_STEPS:
            break
        links.append(link)
        value = link.result
        if is_view(eqn := flow.eqns[link.positions[-1]]):
            view = view and views.forward(view, eqn)
    return links, view


def _activation(flow: Dataflow, layer: Layer, value: Var, view: View | None) -> _Link | None:
    found = activation_after(flow, value, view, layer.shape)
    if not found or not is_small(layer, found.step.operand):
        return None
    return _Link(found.result, found.positions, found.step)


def _affine(
    flow: Dataflow, layer: Layer, position: int, value: Var, view: View | None
) -> _Link | None:
    eqn = flow.eqns[position]
    name = eqn.primitive.name
    others = [atom for atom in eqn.invars if atom is not value]
    if name not in AFFINE_KINDS or len(others) != 1 or shape_of(eqn.outvars[0]) != shape_of(value):
        return None
    (other,), (result,) = others, eqn.outvars
    if name in ("sub", "div") and other is eqn.invars[0]:
        return None
    constant = flow.constant(other)
    if name == "div":
        if not (constant and _FLOAT32.tiny <= abs(constant) <= 1 / _FLOAT32.tiny):
            return None
        constant = 1 / constant
    operand = operand_source(flow, other, view, layer.shape) if constant is None else constant
    if operand is None:
        return None
    if is_small(layer, operand):
        return _Link(result, [position], FoundStep(AFFINE_KINDS[name], 0.0, operand, name == "sub"))
    return _residual(flow, layer, position, other, view) if name == "add" else None


def is_small(layer: Layer, operand: Source | float | None) -> bool:
    spatial = layer.params["dimension_numbers"].out_spec[2:]
    return not isinstance(operand, Source) or all(
        views.covered(operand.view, axis) == 1 for axis in spatial
    )


def _residual(
    flow: Dataflow, layer: Layer, position: int, atom: Any, view: View | None
) -> _Link | None:
    source = operand_source(flow, atom, view, layer.shape)
    if source and dtype_of(source.atom) != layer.dtype:
        # Reading the float32 original would take twice the bytes.
        source = operand_source(flow, atom, view, layer.shape, casts=False)
    if not source or prod(shape_of(source.atom)) != prod(layer.shape):
        return None
    lhs_spec, _, out_spec = layer.params["dimension_numbers"]
    order = views.stored_order(source.view, out_spec)
    data = source_of(flow, layer.lhs, layer.lhs_shape)
    if order not in (sorted(order), views.stored_order(data.view, lhs_spec)):
        return None
    written = flow.is_in_memory(atom, [position])
    step = FoundStep("add", operand=source)
    return _Link(flow.eqns[position].outvars[0], [position], step, not written)


def _is_worth_taking(flow: Dataflow, layer: Layer, links: Sequence[_Link]) -> bool:
    result = links[-1].result
    last = flow.eqns[links[-1].positions[-1]]
    if is_view(last) or is_widening(last):
        return False
    if not flow.goes_on(result):
        return True
    # XLA would run the steps inside the work that follows, so they must cost nothing here.
    wider = dtype_of(result).itemsize > dtype_of(layer.result).itemsize
    steps = [link.step for link in links if link.step]
    return not (wider or any(link.costs_a_write for link in links) or _saves_a_tensor(steps))


def _saves_a_tensor(steps: Sequence[FoundStep]) -> bool:
    """Whether the backward pass needs a value other than the result."""
    wanted = [operand_name(i) for i, step in enumerate(steps) if isinstance(step.operand, Source)]
    derivative = Derivative(tuple(Step(step.kind, step.constant) for step in steps), ["a", *wanted])
    return derivative.saved_at not in (None, len(steps))
