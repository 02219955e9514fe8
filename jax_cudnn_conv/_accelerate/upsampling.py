"""Takes the nearest upsampling before a convolution, in each of its spellings."""

from math import prod

from jax import ShapeDtypeStruct
from jax.extend.core import JaxprEqn

from .._api.general import axes_as_written
from .._api.upsampling import can_fold
from .._model.geometry import Shape
from . import views
from .dataflow import REACH, Dataflow
from .equations import dtype_of, is_broadcast, is_view, shape_of
from .indexing import repeats_of
from .layer import Layer
from .prologue import own_maker
from .sources import Source, is_narrowing

_MAX_FACTOR = 8  # The folded window grows with it, as when a vector is tiled over an image.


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
        own = own and bool(own_maker(flow, layer, source))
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
    name, atom, view = eqn.primitive.name, None, None
    if is_view(eqn) or is_broadcast(eqn):
        atom, view = eqn.invars[0], views.backward(source.view, eqn)
    elif repeats := repeats_of(flow, eqn):
        atom, view = eqn.invars[0], views.before_repeats(source.view, repeats)
    elif name in ("concatenate", "stack") and len(set(map(id, eqn.invars))) == 1:
        axis = eqn.params["axis" if name == "stack" else "dimension"]
        atom, view = eqn.invars[0], views.before_tiling(source.view, {axis: len(eqn.invars)})
        if view and name == "stack":
            view = view[:axis] + view[axis + 1 :]
    elif name == "mul" and 1 in (constants := list(map(flow.constant, eqn.invars))):
        atom = eqn.invars[1 - constants.index(1)]  # As in `jnp.kron` with ones.
        alike = shape_of(atom) and dtype_of(atom) == dtype_of(source.atom)
        view = views.of_operand(source.view, shape_of(atom)) if alike else None
    return None if view is None else Source(atom, view)


def _factors(view: views.View, shape: Shape, spec: Shape) -> list[int] | None:
    """For each axis, if the array lacks only the least digits of the spatial ones."""
    factors = [n // views.covered(view, axis) for axis, n in enumerate(shape)]
    coarse = all(part.step % factors[part.axis] == 0 for parts in view for part in parts)
    fits = factors[spec[0]] == factors[spec[1]] == 1 and max(factors) <= _MAX_FACTOR
    return factors if coarse and fits else None
