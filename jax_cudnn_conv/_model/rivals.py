"""The layers for which lax has engines at least as fast as any that the tuner would try.

It leaves out FFT and Winograd engines, since they lose accuracy and spread a NaN.
"""

import jax.numpy as jnp

from .geometry import Geometry

# Without tensor cores, fewer take about as long as a launch, and ours cost the host less.
_MIN_PRODUCTS = {"float32": 2**24, "float64": 2**19}
_MIN_TRANSFORMED_WIDTH = 16
# For an FFT to beat TF32: the window, the products of each output, and all of them.
_MIN_TRANSFORMED_TAPS = 49
_MIN_TRANSFORMED_DEPTH = 3000
_MIN_TRANSFORMED_PRODUCTS = 2**30


def why_lax_wins(g: Geometry, dtype: jnp.dtype, tensor_cores: bool) -> str | None:
    if dtype.name not in _MIN_PRODUCTS or g.taps == 1:
        return None
    products = g.size("y") * g.taps * g.group_channels
    width = min(g.group_channels, g.group_features)
    unstrided = all(axis.stride == 1 for axis in g.axes)
    if tensor_cores:
        long = g.taps >= _MIN_TRANSFORMED_TAPS and g.taps * width >= _MIN_TRANSFORMED_DEPTH
        plain = unstrided and g.rank < 3 and all(axis.dilation == 1 for axis in g.axes)
        if long and plain and width >= _MIN_TRANSFORMED_WIDTH:
            large = products >= _MIN_TRANSFORMED_PRODUCTS
            return "lax's FFT is faster for a large float32 window" if large else None
    elif products >= _MIN_PRODUCTS[dtype.name]:
        if dtype == jnp.float64 and g.copies == 1 and (unstrided or g.depthwise):
            return "lax runs the same float64 engines, with fewer copies"
        if unstrided and width >= _MIN_TRANSFORMED_WIDTH:
            return "without tensor cores, lax's Winograd and FFT algorithms are faster"
    return None
