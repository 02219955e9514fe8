"""Takes a gate after a layer: the product of two halves of its channels, or of two layers."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from .._model.dtypes import GPU_DTYPES, sum_dtype
from .._model.geometry import Shape
from .._model.kinds import ACTIVATIONS
from .._model.steps import Step, Steps
from . import views
from .activations import activation_after
from .dataflow import Dataflow
from .epilogue import is_small, views_after
from .equations import Changes, defer, dtype_of, is_on_explicit_mesh, shape_of, var_like
from .layer import FoundStep, Layer
from .notes import in_name_of
from .sources import Source, source_of


class _Factor(NamedTuple):
    steps: Steps
    positions: Sequence[int]
    product: int  # The position of the multiplication.


def take_gate(flow: Dataflow, layer: Layer) -> None:
    """After the epilogue."""
    if not (_may_gate(flow, layer) and layer.only_adds and layer.final_view):
        return
    *_, (value, view, positions) = views_after(flow, layer)
    features = _features(layer)
    channels = views.whole(layer.shape)[features]
    if not (channels and channels in view and layer.shape[features] % 2 == 0):
        return
    axis = view.index(channels)
    factors = [_factor(flow, half) for half in _halves(flow, value, axis)]
    if not (factors and (first := factors[0]) and (second := factors[1])):
        return
    if first.product != second.product or not (first.steps or second.steps):
        return
    (product,) = flow.eqns[first.product].outvars
    half = views.whole(_resized(layer.shape, features, layer.shape[features] // 2))[features]
    layer.result, layer.result_view = product, (*view[:axis], half, *view[axis + 1 :])
    layer.gate, layer.views = (first.steps, second.steps), []
    layer.positions += [*positions, *flow.readers[value], *first.positions, *second.positions]
    layer.positions.append(first.product)


def join_gated_pairs(flow: Dataflow, layers: list[Layer]) -> Changes:
    """Two layers of one input, whose activations are multiplied, become one with a gate. The
    changes join their weights and biases."""
    waiting: dict[int, tuple[Layer, _Factor]] = {}
    changes: Changes = {}
    for layer in list(layers):
        flow.anchor = layer.anchor
        if not (factor := _as_factor(flow, layer)):
            continue
        first, own = waiting.setdefault(factor.product, (layer, factor))
        if first is layer or not (
            flow.is_like_anchor(first.anchor) and _are_twins(flow, first, layer)
        ):
            continue
        changes[factor.product] = [_join(flow, first, layer, factor.product)]
        first.gate, (first.result,) = (own.steps, factor.steps), flow.eqns[factor.product].outvars
        first.positions += [*layer.positions, *own.positions, *factor.positions, factor.product]
        flow.claimed.update(first.positions)
        flow.add_reader(factor.product, first.inputs)
        layers[:] = [other for other in layers if other is not layer]
    return changes


def _may_gate(flow: Dataflow, layer: Layer) -> bool:
    return (
        layer.dtype.name in GPU_DTYPES
        and dtype_of(layer.result) == layer.dtype
        and layer.params["feature_group_count"] == layer.params["batch_group_count"] == 1
        and not (layer.shuffle or layer.gate or flow.is_tangent(layer.result))
        and not is_on_explicit_mesh(flow.eqns[layer.anchor], [*layer.inputs, layer.result])
    )


def _features(layer: Layer) -> int:
    return layer.params["dimension_numbers"].out_spec[1]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _halves(flow: Dataflow, value: Var, axis: int) -> Sequence[Var]:
    """Both or none, if nothing else reads the value."""
    readers, shape = flow.readers[value], shape_of(value)
    if len(readers) > 2 or not all(map(flow.is_free, readers)):
        return ()
    eqns, half = [flow.eqns[position] for position in readers], shape[axis] // 2
    names = [eqn.primitive.name for eqn in eqns]
    if names == ["slice"] * 2:
        eqns.sort(key=lambda eqn: eqn.params["start_indices"][axis])
        starts = [eqn.params["start_indices"][axis] for eqn in eqns]
        if starts != [0, half] or any(max(eqn.params["strides"] or (1,)) > 1 for eqn in eqns):
            return ()
    elif names != ["split"]:
        return ()
    parts = [part for eqn in eqns for part in eqn.outvars]
    return parts if list(map(shape_of, parts)) == [_resized(shape, axis, half)] * 2 else ()


def _factor(flow: Dataflow, value: Var) -> _Factor | None:
    """If only a product reads the value, or its activation."""
    found = activation_after(flow, value, None, ())
    if found is None:
        return _multiplied(flow, value, (), ())
    if found.step.operand is not None or dtype_of(found.result) != dtype_of(value):
        return None
    return _multiplied(flow, found.result, (Step(*found.step[:2]),), found.positions)


def _multiplied(flow: Dataflow, value: Var, steps: Steps, taken: Sequence[int]) -> _Factor | None:
    position = flow.only_reader(value)
    if position is None or (eqn := flow.eqns[position]).primitive.name != "mul":
        return None
    alike = all(atom.aval == value.aval for atom in (*eqn.invars, *eqn.outvars))
    return _Factor(steps, taken, position) if alike and not flow.is_tangent(*eqn.outvars) else None


def _adds(layer: Layer) -> Sequence[FoundStep]:
    return [step for step in layer.after if step.kind == "add"]


def _as_factor(flow: Dataflow, layer: Layer) -> _Factor | None:
    """Without an activation the product may be linear in that layer, and so be transposed."""
    adds = _adds(layer)
    if not (_may_gate(flow, layer) and all(is_small(layer, step.operand) for step in adds)):
        return None
    if layer.only_adds:
        factor = _factor(flow, layer.result)
        return factor if factor and factor.steps else None
    *before, last = layer.after
    if not (len(before) == len(adds) and last.kind in ACTIVATIONS and last.operand is None):
        return None
    return _multiplied(flow, layer.result, (Step(*last[:2]),), ())


def _are_twins(flow: Dataflow, first: Layer, second: Layer) -> bool:
    def form(layer: Layer) -> Any:
        of_input = layer.lhs_shape, layer.upsampling, layer.parts, list(layer.before)
        return *of_input, layer.params, layer.dtype, layer.shape, layer.final_view

    same_window = len({(shape_of(one.weights), dtype_of(one.rhs)) for one in (first, second)}) == 1
    one, other = (source_of(flow, layer.lhs, layer.lhs_shape) for layer in (first, second))
    same = one.is_same(other) and form(first) == form(second)
    return same and same_window and first.final_view is not None


def _join(flow: Dataflow, first: Layer, second: Layer, position: int) -> JaxprEqn:
    """Makes the first layer twice as wide, and gives the equation for its new operands."""
    features, spec = _features(first), first.params["dimension_numbers"]
    twins, adds = [copy(first), second], [*_adds(first), *_adds(second)]
    sources = [step.operand for step in adds if isinstance(step.operand, Source)]
    width = first.shape[features]
    half = _resized((1,) * len(first.shape), features, width)
    if any(views.covered(source.view, spec.out_spec[0]) > 1 for source in sources):
        half = _resized(half, spec.out_spec[0], first.shape[spec.out_spec[0]])
    of_weights = shape_of(first.weights) + (1,) * (len(half) - len(shape_of(first.weights)))
    weights = var_like(
        first.rhs, _resized(of_weights, spec.rhs_spec[0], 2 * width), dtype_of(first.rhs)
    )
    bias = var_like(first.rhs, _resized(half, features, 2 * width), sum_dtype(first.dtype))

    inputs = [atom for twin in twins for atom in twin.inputs]
    run = in_name_of(partial(_joined, twins, half), flow, first, weights)
    flow.add_reader(position, inputs)
    first.result_view, first.views = first.final_view, []
    first.shape, first.rhs, first.rhs_views = (
        _resized(first.shape, features, 2 * width),
        weights,
        (),
    )
    rounded = all(source.rounded or dtype_of(source.atom) == first.dtype for source in sources)
    rounded &= max(len(_adds(twin)) for twin in twins) == 1
    operand = Source(bias, views.whole(shape_of(bias)), rounded)
    first.after = [FoundStep("add", operand=operand)] * bool(adds)
    return defer(flow.eqns[position], run, invars=inputs, outvars=[weights, bias])


def _joined(twins: Sequence[Layer], half: Shape, *inputs: Array) -> list[Array]:
    weights, biases, count = [], [], len(twins[0].inputs)
    for twin, own in zip(twins, (inputs[:count], inputs[count:])):
        _, w, _, after = twin.arguments(*own)
        zeros = jnp.zeros(half, sum_dtype(twin.dtype))
        weights.append(w)
        biases.append(sum((step.operand for step in after if step.operand is not None), zeros))
    spec = twins[0].params["dimension_numbers"]
    return [jnp.concatenate(weights, spec.rhs_spec[0]), jnp.concatenate(biases, spec.out_spec[1])]
