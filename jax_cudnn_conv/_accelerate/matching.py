"""Finds the pad before a convolution and the bias and activation after it.

An equation joins the layer only when nothing else reads the value that it replaces.
"""

from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from .._api.general import is_weight_gradient
from .._model.geometry import Shape
from .._model.kinds import ACTIVATIONS
from .dataflow import INPUT, Dataflow, Formula, formula_of, formula_of_jaxpr

# More than the longest activation has, written out.
_MAX_EQUATIONS = 16


@dataclass
class Layer:
    lhs: Any
    rhs: Any
    params: dict[str, Any]
    result: Var
    positions: list[int]  # Of the equations that the layer replaces.
    lhs_shape: Shape  # `lhs` may differ from it by axes of size 1.
    bias: Any = None
    activation: str = "identity"
    views: list[JaxprEqn] = field(default_factory=list)  # To apply to the fused result.


def match_layer(flow: Dataflow, position: int) -> Layer:
    eqn = flow.eqns[position]
    lhs, rhs = eqn.invars
    layer = Layer(lhs, rhs, dict(eqn.params), eqn.outvars[0], [position], _shape(lhs))
    if not is_weight_gradient(lhs.aval, rhs.aval, eqn.params):
        _take_pad(flow, layer)
        _take_epilogue(flow, layer)
    return layer


def _shape(atom: Any) -> Shape:
    return atom.aval.shape


def _is_reshape(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "broadcast_in_dim":
        return prod(_shape(eqn.invars[0])) == prod(_shape(eqn.outvars[0]))
    return eqn.primitive.name in ("reshape", "squeeze") and not (
        eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    )


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _take_pad(flow: Dataflow, layer: Layer) -> None:
    atom, positions = layer.lhs, []
    while (eqn := flow.made_by(atom)) and flow.only_reader(atom) is not None:
        positions.append(flow.maker[atom])
        if not _is_reshape(eqn):
            break
        atom = eqn.invars[0]
    else:
        return
    if not eqn.invars or layer.lhs is layer.rhs or flow.claimed & set(positions):
        return
    formula: Any = formula_of(eqn, [INPUT, *(flow.formula(other, {}) for other in eqn.invars[1:])])
    match formula:
        case ("pad", (("padding_config", config),), operand, 0) if operand == INPUT:
            pass
        case _:
            return
    padded, shape = _shape(atom), layer.lhs_shape
    if [padded[i] for i in _long_axes(padded)] != [shape[i] for i in _long_axes(shape)]:
        return
    place = dict(zip(_long_axes(padded), _long_axes(shape)))
    amounts = {place.get(axis): amount for axis, amount in enumerate(config) if any(amount)}
    spatial = layer.params["dimension_numbers"].lhs_spec[2:]
    plain = all(min(amount) >= 0 and amount[2] == 0 for amount in amounts.values())
    if not (plain and set(amounts) <= set(spatial)) or max(layer.params["lhs_dilation"]) > 1:
        return
    layer.params["padding"] = tuple(
        (low + int(amounts.get(axis, (0, 0))[0]), high + int(amounts.get(axis, (0, 0))[1]))
        for axis, (low, high) in zip(spatial, layer.params["padding"])
    )
    layer.lhs_shape = tuple(size - int(sum(amounts.get(i, ()))) for i, size in enumerate(shape))
    layer.lhs = eqn.invars[0]
    layer.positions += positions


def _take_epilogue(flow: Dataflow, layer: Layer) -> None:
    axis = layer.params["dimension_numbers"].out_spec[1]
    shape = _shape(layer.result)
    # Reshapes keep the features this far apart in the flattened array.
    features, spacing = shape[axis], prod(shape[axis + 1 :])
    while not _take_activation(flow, layer):
        position = flow.only_reader(layer.result)
        if position is None:
            return
        eqn = flow.eqns[position]
        if _is_reshape(eqn):
            layer.views.append(eqn)
        elif layer.bias is None and (bias := _bias_in(flow, eqn, layer.result, features, spacing)):
            layer.bias = bias
        else:
            return
        layer.result = eqn.outvars[0]
        layer.positions.append(position)


def _bias_in(flow: Dataflow, eqn: JaxprEqn, value: Var, features: int, spacing: int) -> Var | None:
    others = [atom for atom in eqn.invars if atom is not value]
    if eqn.primitive.name != "add" or len(others) != 1 or eqn.outvars[0].aval != value.aval:
        return None
    (bias,) = others
    whole, shape = _shape(value), _shape(bias)
    maker = flow.made_by(bias)
    if shape and maker and maker.primitive.name == "broadcast_in_dim":
        bias = maker.invars[0]
        sizes = dict(zip(maker.params["broadcast_dimensions"], _shape(bias)))
        shape = tuple(sizes.get(axis, 1) for axis in range(len(whole)))
    if not isinstance(bias, Var) or prod(shape) != features:
        return None
    if axes := _long_axes(shape):
        first, end = axes[0], axes[-1] + 1
        if shape[first:end] != whole[first:end] or prod(whole[end:]) != spacing:
            return None
    return bias


@cache
def _activation_names(dtype: Any) -> dict[Formula, str]:
    operand = jax.ShapeDtypeStruct((2,), dtype)
    return {
        formula_of_jaxpr(jax.make_jaxpr(activation.function)(operand).jaxpr, [INPUT]): name
        for name, activation in ACTIVATIONS.items()
        if not (activation.constant or activation.operand_gradient)
    }


def _take_activation(flow: Dataflow, layer: Layer) -> bool:
    """Follows all of the result's readers until one value is left, a known activation of it."""
    names = _activation_names(layer.result.aval.dtype)  # type: ignore[attr-defined]
    known: dict[Var, Formula] = {layer.result: INPUT}
    waiting = set(flow.readers[layer.result])
    taken: list[int] = []
    while waiting and len(taken) < _MAX_EQUATIONS and not waiting & flow.claimed:
        position = min(waiting)
        eqn = flow.eqns[position]
        formula = formula_of(eqn, [flow.formula(atom, known) for atom in eqn.invars])
        if formula is None:
            break
        waiting.remove(position)
        taken.append(position)
        name = next((name for other, name in names.items() if other == formula), None)
        if name and not waiting:
            layer.activation, layer.result = name, eqn.outvars[0]
            layer.positions += taken
            return True
        known[eqn.outvars[0]] = formula
        waiting |= flow.readers[eqn.outvars[0]]
    return False
