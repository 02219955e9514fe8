"""Takes what comes before a convolution: a zero pad, an activation, and the weights' cast."""

from jax.extend.core import JaxprEqn

from . import views
from .activations import activation_before
from .dataflow import REACH, Dataflow
from .equations import RETYPINGS, has_static_shape, is_view, shape_of
from .layer import Layer
from .sources import Source, is_narrowing


def take_float32_weights(flow: Dataflow, layer: Layer) -> None:
    atom, between = layer.rhs, list[JaxprEqn]()
    while len(between) < REACH and (eqn := flow.free_maker(atom)):
        if is_narrowing(eqn):
            layer.rhs, layer.rhs_views = eqn.invars[0], between[::-1]
            return
        if not (is_view(eqn) or eqn.primitive.name in ("rev", *RETYPINGS)):
            return
        between.append(eqn)
        atom = eqn.invars[0]


def take_pad(flow: Dataflow, layer: Layer) -> None:
    padded, positions = _before_views(flow, layer)
    eqn = _own_maker(flow, layer, padded)
    if not eqn or eqn.primitive.name != "pad" or flow.constant(eqn.invars[1]) != 0:
        return
    unpadded = eqn.invars[0]
    if not has_static_shape(unpadded) or 0 in shape_of(unpadded):
        return
    spatial = layer.params["dimension_numbers"].lhs_spec[2:]
    padding = dict(zip(spatial, layer.params["padding"]))
    view, shape = list(padded.view), list(layer.lhs_shape)
    for i, (low, high, interior) in enumerate(eqn.params["padding_config"]):
        if not (low or high or interior):
            continue
        axis = next((a for a in spatial if view[i] == (views.Part(a, 1, shape[a]),)), None)
        if axis is None or interior or min(low, high) < 0:
            return
        if layer.params["lhs_dilation"][spatial.index(axis)] > 1:
            return
        padding[axis] = (padding[axis][0] + int(low), padding[axis][1] + int(high))
        shape[axis] = shape_of(unpadded)[i]
        view[i] = views.whole(tuple(shape))[axis]
    layer.params["padding"] = tuple(padding.values())
    layer.lhs, layer.lhs_shape = Source(unpadded, tuple(view)), tuple(shape)
    layer.positions += [*positions, flow.maker[padded.atom]]


def take_input_activation(flow: Dataflow, layer: Layer) -> None:
    """Only if its input is written out anyway. Otherwise XLA fuses it with what makes that."""
    activated, positions = _before_views(flow, layer)
    found = _own_maker(flow, layer, activated) and activation_before(flow, activated.atom)
    if found and flow.is_in_memory(found.input, found.positions):
        layer.lhs, layer.before = activated._replace(atom=found.input), [found.step]
        layer.positions += [*positions, *found.positions]


def _own_maker(flow: Dataflow, layer: Layer, source: Source) -> JaxprEqn | None:
    """The equation that makes it, if nothing but the way to the convolution's data reads it."""
    eqn = flow.free_maker(source.atom)
    return (
        eqn
        if eqn and len(flow.readers[source.atom]) == 1 and source.atom is not layer.rhs
        else None
    )


def _before_views(flow: Dataflow, layer: Layer) -> tuple[Source, list[int]]:
    source, positions = layer.lhs, list[int]()
    while (eqn := _own_maker(flow, layer, source)) and is_view(eqn):
        if not (earlier := source.before(eqn, layer.lhs_shape)):
            break
        positions.append(flow.maker[source.atom])
        source = earlier
    return source, positions
