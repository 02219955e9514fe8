"""Takes what comes before a convolution: zeros, upsampling, an activation and the weights' cast."""

from math import prod

from jax.extend.core import JaxprEqn

from .._api.upsampling import can_fold
from .._model.geometry import Shape
from . import views
from .activations import activation_before
from .dataflow import REACH, Dataflow
from .equations import RETYPINGS, dtype_of, has_static_shape, is_broadcast, is_view, shape_of
from .indexing import as_zero_pad, repeats_of
from .layer import Layer
from .sources import Source, is_narrowing

_MAX_FACTOR = 8  # The folded window grows with it, as when a vector is tiled over an image.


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
    if not (found := eqn and as_zero_pad(flow, eqn)):
        return
    unpadded, config = found
    if not has_static_shape(unpadded) or 0 in shape_of(unpadded):
        return
    spatial = layer.params["dimension_numbers"].lhs_spec[2:]
    padding = dict(zip(spatial, layer.params["padding"]))
    spacing = dict(zip(spatial, layer.params["lhs_dilation"]))
    view, shape = list(padded.view), list(layer.lhs_shape)
    for i, (low, high, interior) in enumerate(config):
        if not (low or high or interior):
            continue
        axis = next((a for a in spatial if view[i] == (views.Part(a, 1, shape[a]),)), None)
        if axis is None or min(low, high) < 0 or spacing[axis] > 1:
            return
        spacing[axis] = int(interior) + 1
        padding[axis] = (padding[axis][0] + int(low), padding[axis][1] + int(high))
        shape[axis] = shape_of(unpadded)[i]
        view[i] = views.whole(tuple(shape))[axis]
    layer.params |= {"padding": tuple(padding.values()), "lhs_dilation": tuple(spacing.values())}
    layer.lhs, layer.lhs_shape = Source(unpadded, tuple(view)), tuple(shape)
    layer.positions += [*positions, flow.maker[padded.atom]]


def take_upsampling(flow: Dataflow, layer: Layer) -> bool:
    """Whether the layer's equations now reach back to its input. If the large value has other
    readers, its equations stay for them."""
    params = layer.params
    plain = max(params["lhs_dilation"]) == params["batch_group_count"] == 1
    if not (plain and can_fold(params["window_strides"], params["rhs_dilation"])):
        return True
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
            if Source(source.atom, view).can_be_arranged(small):
                layer.lhs, layer.lhs_shape, alone = Source(source.atom, view), small, own
                layer.upsampling = tuple(
                    factors[a] for a in params["dimension_numbers"].lhs_spec[2:]
                )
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
