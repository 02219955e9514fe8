"""Takes what precedes a convolution: padding, an activation and a concatenation."""

from jax.extend.core import JaxprEqn

from .._model.geometry import ZEROS
from . import views
from .activations import activation_before
from .borders import as_copying_pad
from .dataflow import Dataflow
from .equations import has_static_shape, is_view, shape_of
from .indexing import Pad, as_zero_pad
from .layer import Layer
from .sources import Source


def take_padding(flow: Dataflow, layer: Layer) -> None:
    """Each axis may have a pad of its own, as a map of the globe has."""
    for _ in layer.lhs_shape:
        padded, positions = before_views(flow, layer)
        eqn = own_maker(flow, layer, padded)
        pad = eqn and (as_zero_pad(flow, eqn) or as_copying_pad(flow, eqn))
        if not (pad and _take_pad(layer, padded.view, pad)):
            return
        layer.positions += [*positions, *pad.positions]


def _take_pad(layer: Layer, padded: views.View, pad: Pad) -> bool:
    if not has_static_shape(pad.source) or 0 in shape_of(pad.source):
        return False
    spatial = layer.params["dimension_numbers"].lhs_spec[2:]
    padding, spacing, modes = (
        dict(zip(spatial, layer.params.get(name, [ZEROS] * len(spatial))))
        for name in ("padding", "lhs_dilation", "padding_mode")
    )
    view, shape = list(padded), list(layer.lhs_shape)
    for i, (low, high, interior, mode) in enumerate(pad.axes):
        if not (low or high or interior):
            continue
        axis = next((a for a in spatial if view[i] == (views.Part(a, 1, shape[a]),)), None)
        if axis is None or min(low, high) < 0 or spacing[axis] > 1 or modes[axis] != ZEROS:
            return False
        if mode != ZEROS and any(padding[axis]):
            return False
        spacing[axis], modes[axis] = int(interior) + 1, mode
        padding[axis] = (padding[axis][0] + int(low), padding[axis][1] + int(high))
        shape[axis] = shape_of(pad.source)[i]
        view[i] = views.whole(tuple(shape))[axis]
    if max(spacing.values()) > 1 and set(modes.values()) != {ZEROS}:
        return False  # A transposed convolution pads with zeros alone.
    layer.params |= {"padding": tuple(padding.values()), "lhs_dilation": tuple(spacing.values())}
    layer.params |= {"padding_mode": tuple(modes.values())}
    layer.lhs, layer.lhs_shape = Source(pad.source, tuple(view)), tuple(shape)
    return True


def take_input_activation(flow: Dataflow, layer: Layer) -> None:
    """Only if its input is written out anyway. Otherwise XLA fuses it with what makes that."""
    activated, positions = before_views(flow, layer)
    found = own_maker(flow, layer, activated) and activation_before(flow, activated.atom)
    if found and flow.is_in_memory(found.input, found.positions):
        layer.lhs, layer.before = activated._replace(atom=found.input), [found.step]
        layer.positions += [*positions, *found.positions]


def take_concatenation(flow: Dataflow, layer: Layer) -> None:
    """Of the channels. Its equation stays, and XLA drops it if the layer runs on each part."""
    joined, positions = before_views(flow, layer)
    eqn = own_maker(flow, layer, joined)
    if not eqn or eqn.primitive.name != "concatenate":
        return
    axis, channels = eqn.params["dimension"], layer.params["dimension_numbers"].lhs_spec[1]
    if joined.view[axis] == views.whole(layer.lhs_shape)[channels]:
        layer.lhs, layer.parts = joined, tuple(shape_of(part)[axis] for part in eqn.invars)
        layer.positions += positions


def own_maker(flow: Dataflow, layer: Layer, source: Source) -> JaxprEqn | None:
    """The equation that makes it, if nothing but the way to the convolution's data reads it."""
    eqn = flow.free_maker(source.atom)
    if not eqn or source.atom is layer.rhs:
        return None
    readers = flow.readers[source.atom]
    return eqn if len(readers) == 1 or readers <= set(layer.positions) else None


def before_views(flow: Dataflow, layer: Layer) -> tuple[Source, list[int]]:
    source, positions = layer.lhs, list[int]()
    while (eqn := own_maker(flow, layer, source)) and is_view(eqn):
        if not (earlier := source.before(eqn, layer.lhs_shape)):
            break
        positions.append(flow.maker[source.atom])
        source = earlier
    return source, positions
