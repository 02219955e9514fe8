"""The layers for which lax has engines at least as fast as any that the tuner would try.

It leaves out FFT and Winograd engines, since they lose accuracy and spread a NaN.
"""

import jax.numpy as jnp

from .geometry import Geometry

# Without tensor cores, fewer take about as long as a launch, and ours cost the host less.
_MIN_PRODUCTS = {"float32": 2**24, "float64": 2**19}
_MIN_TRANSFORMED_WIDTH = 16
# They beat TF32 from these taps and channels, in a 2D layer with no groups and this many products.
_TRANSFORMS_BEAT_TF32 = ((64, 32), (25, 256))
_MIN_TF32_PRODUCTS = 2**30


def why_lax_wins(g: Geometry, dtype: jnp.dtype, tensor_cores: bool) -> str | None:
    if dtype.name not in _MIN_PRODUCTS:
        return None
    products = g.size("y") * g.taps * g.group_channels
    width = min(g.group_channels, g.group_features)
    unstrided = all(axis.stride == 1 for axis in g.axes)
    if tensor_cores:
        plain = unstrided and g.rank == 2 and all(axis.dilation == 1 for axis in g.axes)
        large = any(g.taps >= taps and width >= least for taps, least in _TRANSFORMS_BEAT_TF32)
        if plain and large and g.groups == g.copies == 1 and products >= _MIN_TF32_PRODUCTS:
            return "lax's Winograd and FFT algorithms are faster for this float32 window"
    elif products >= _MIN_PRODUCTS[dtype.name]:
        if g.is_product:
            return "without tensor cores, a 1x1 layer is faster as a matrix product"
        if dtype == jnp.float64 and g.copies == 1 and (unstrided or g.depthwise):
            return "lax runs the same float64 engines, with fewer copies"
        if unstrided and g.taps > 1 and width >= _MIN_TRANSFORMED_WIDTH:
            return "without tensor cores, lax's Winograd and FFT algorithms are faster"
    return None
