"""A slice of a convolution's result, as causal and transposed layers have, is less padding."""

from jax.extend.core import JaxprEqn

from . import views
from .equations import shape_of
from .layer import Layer
from .sources import Source
from .views import View


def take_crop(layer: Layer, eqn: JaxprEqn, view: View) -> bool:
    """`view` is that of the value that `eqn` reads. The layer then gives the result of `eqn`."""
    if eqn.primitive.name != "slice" or max(eqn.params["strides"] or (1,)) > 1 or layer.upsampling:
        return False
    spatial = layer.params["dimension_numbers"].out_spec[2:]
    padding, shape, cropped = list(layer.params["padding"]), list(layer.shape), list(view)
    bounds = zip(eqn.params["start_indices"], eqn.params["limit_indices"], shape_of(eqn.invars[0]))
    for i, (start, stop, size) in enumerate(bounds):
        if stop - start == size:
            continue
        axis = next((a for a in spatial if view[i] == views.whole(layer.shape)[a]), None)
        if axis is None or stop == start:
            return False
        number = spatial.index(axis)
        (low, high), stride = padding[number], layer.params["window_strides"][number]
        padding[number] = (low - start * stride, high - (size - stop) * stride)
        if min(padding[number]) < 0:
            return False  # The input would be copied instead.
        shape[axis] = stop - start
        cropped[i] = views.whole(tuple(shape))[axis]
    if not Source(eqn.outvars[0], tuple(cropped)).can_be_arranged(tuple(shape)):
        return False
    layer.params["padding"], layer.shape = tuple(padding), tuple(shape)
    layer.result, layer.result_view = eqn.outvars[0], tuple(cropped)
    return True
