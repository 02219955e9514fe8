"""Takes what precedes a convolution: padding, upsampling, an activation and a concatenation."""

from math import prod

from jax import ShapeDtypeStruct
from jax.extend.core import JaxprEqn

from .._api.general import axes_as_written
from .._api.upsampling import can_fold
from .._model.geometry import ZEROS, Shape
from . import views
from .activations import activation_before
from .borders import as_copying_pad
from .dataflow import REACH, Dataflow
from .equations import dtype_of, has_static_shape, is_broadcast, is_view, shape_of
from .indexing import Pad, as_zero_pad, repeats_of
from .layer import Layer
from .sources import Source, is_narrowing

_MAX_FACTOR = 8  # The folded window grows with it, as when a vector is tiled over an image.


def take_padding(flow: Dataflow, layer: Layer) -> None:
    """Each axis may have a pad of its own, as a map of the globe has."""
    for _ in layer.lhs_shape:
        padded, positions = before_views(flow, layer)
        eqn = _own_maker(flow, layer, padded)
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


def take_upsampling(flow: Dataflow, layer: Layer) -> bool:
    """Whether the layer's equations now reach back to its input. If the large value has other
    readers, its equations stay for them."""
    params = layer.params
    if max(params["lhs_dilation"]) > 1 or params["batch_group_count"] > 1:
        return True
    axes = axes_as_written(ShapeDtypeStruct(layer.lhs_shape, layer.dtype), layer.rhs.aval, params)
    source, positions, own, alone = layer.lhs, list[int](), True, True
    large, cast = layer.lhs_shape, False
    for _ in range(REACH):
        eqn = flow.free_maker(source.atom)
        earlier = eqn and _before_repeats(flow, source, eqn)
        if eqn and not cast and is_narrowing(eqn):
            earlier, cast = source._replace(atom=eqn.invars[0]), True
        if not (eqn and earlier):
            break
        own = own and bool(_own_maker(flow, layer, source))
        positions += [flow.maker[source.atom]] * own
        grew = prod(shape_of(earlier.atom)) < prod(shape_of(source.atom))
        source = earlier
        if grew and (factors := _factors(source.view, large, params["dimension_numbers"].lhs_spec)):
            view = tuple(
                tuple(p._replace(step=p.step // factors[p.axis]) for p in ps) for ps in source.view
            )
            small = tuple(n // factor for n, factor in zip(large, factors))
            repeats = tuple(factors[a] for a in params["dimension_numbers"].lhs_spec[2:])
            if Source(source.atom, view).can_be_arranged(small) and can_fold(axes, repeats):
                layer.lhs, layer.lhs_shape, alone = Source(source.atom, view), small, own
                layer.upsampling = repeats
                layer.positions = [*{*layer.positions, *positions}]
    return alone and layer.dtype == dtype_of(layer.lhs.atom)


def _before_repeats(flow: Dataflow, source: Source, eqn: JaxprEqn) -> Source | None:
    view = None
    if is_view(eqn) or is_broadcast(eqn):
        view = views.backward(source.view, eqn)
    elif repeats := repeats_of(flow, eqn):
        view = views.before_repeats(source.view, repeats)
    return None if view is None else Source(eqn.invars[0], view)


def _factors(view: views.View, shape: Shape, spec: Shape) -> list[int] | None:
    """For each axis, if the array lacks only the least digits of the spatial ones."""
    factors = [n // views.covered(view, axis) for axis, n in enumerate(shape)]
    coarse = all(part.step % factors[part.axis] == 0 for parts in view for part in parts)
    fits = factors[spec[0]] == factors[spec[1]] == 1 and max(factors) <= _MAX_FACTOR
    return factors if coarse and fits else None


def take_input_activation(flow: Dataflow, layer: Layer) -> None:
    """Only if its input is written out anyway. Otherwise XLA fuses it with what makes that."""
    activated, positions = before_views(flow, layer)
    found = _own_maker(flow, layer, activated) and activation_before(flow, activated.atom)
    if found and flow.is_in_memory(found.input, found.positions):
        layer.lhs, layer.before = activated._replace(atom=found.input), [found.step]
        layer.positions += [*positions, *found.positions]


def take_concatenation(flow: Dataflow, layer: Layer) -> None:
    """Of the channels. Its equation stays, and XLA drops it if the layer runs on each part."""
    joined, positions = before_views(flow, layer)
    eqn = _own_maker(flow, layer, joined)
    if not eqn or eqn.primitive.name != "concatenate":
        return
    axis, channels = eqn.params["dimension"], layer.params["dimension_numbers"].lhs_spec[1]
    if joined.view[axis] == views.whole(layer.lhs_shape)[channels]:
        layer.lhs, layer.parts = joined, tuple(shape_of(part)[axis] for part in eqn.invars)
        layer.positions += positions


def _own_maker(flow: Dataflow, layer: Layer, source: Source) -> JaxprEqn | None:
    """The equation that makes it, if nothing but the way to the convolution's data reads it."""
    eqn = flow.free_maker(source.atom)
    if not eqn or source.atom is layer.rhs:
        return None
    readers = flow.readers[source.atom]
    return eqn if len(readers) == 1 or readers <= set(layer.positions) else None


def before_views(flow: Dataflow, layer: Layer) -> tuple[Source, list[int]]:
    source, positions = layer.lhs, list[int]()
    while (eqn := _own_maker(flow, layer, source)) and is_view(eqn):
        if not (earlier := source.before(eqn, layer.lhs_shape)):
            break
        positions.append(flow.maker[source.atom])
        source = earlier
    return source, positions
