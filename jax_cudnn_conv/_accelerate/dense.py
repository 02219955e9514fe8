"""Takes a dense layer among the convolutions as a 1x1 convolution, if an activation joins it.

XLA writes the activation's input, output and derivative apart from the product. Without an
activation there is nothing to gain.
"""

from jax import ShapeDtypeStruct, lax
from jax.extend.core import Var

from .._api.general import is_weight_gradient, reason_for_lax
from .._model.kinds import ACTIVATIONS
from . import views
from .dataflow import Dataflow
from .epilogue import take_epilogue
from .equations import Dense, dtype_of, shape_of
from .frames import Frames
from .gates import take_gate
from .layer import Layer
from .sources import Source
from .weights import take_weights

# With more, the products take so long that cuBLAS's lead could outweigh the passes that are saved.
_MAX_CHANNELS = 1024


def match_dense(flow: Dataflow, frames: Frames, position: int) -> Layer | None:
    eqn = flow.eqns[position]
    dense = Dense.of(eqn) if frames else None
    if not dense or eqn.outvars[0] not in frames or not isinstance(dense.data, Var):
        return None
    data, weights, (result,) = dense.data, dense.weights, eqn.outvars
    frame, shape, precision = frames.get(data), shape_of(data), eqn.params["precision"]
    if not frame or dtype_of(data) != dtype_of(weights) or not isinstance(precision, tuple | None):
        return None
    channels = views.whole(frame.shape)[-1]
    if frame.view[dense.channel_axis] != channels or frame.shape[-1] > _MAX_CHANNELS:
        return None
    free = (axis for axis in range(len(shape)) if axis != dense.channel_axis)
    batch, *spatial = sorted(free, key=lambda i: [(p.axis, -p.step) for p in frame.view[i]])
    spec, ones = (batch, dense.channel_axis, *spatial), (1,) * len(spatial)
    of_weights = (1 - dense.weights_axis, dense.weights_axis, *range(2, len(shape)))
    numbers = lax.ConvDimensionNumbers(spec, of_weights, tuple(map(dense.order.index, spec)))
    params = {name: eqn.params[name] for name in ("preferred_element_type", "out_sharding")}
    params |= {"dimension_numbers": numbers, "precision": precision}
    params |= dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), ones)
    params |= {"padding": ((0, 0),) * len(ones), "feature_group_count": 1, "batch_group_count": 1}
    window = ShapeDtypeStruct((*shape_of(weights), *ones), dtype_of(weights))
    if reason_for_lax(data.aval, window, params) or is_weight_gradient(data.aval, window, params):
        return None
    source, flow.anchor = Source(data, views.whole(shape)), position
    layer = Layer(
        params, source, shape, weights, shape_of(result), result, [position], dtype_of(data)
    )
    take_weights(flow, layer)
    take_epilogue(flow, layer)
    take_gate(flow, layer)
    return layer if layer.gate or any(step.kind in ACTIVATIONS for step in layer.after) else None
