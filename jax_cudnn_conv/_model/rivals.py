"""The layers for which lax has engines at least as fast as any that the tuner would try.

It leaves out FFT and Winograd engines, since they lose accuracy and spread a NaN.
"""

import jax.numpy as jnp

from .geometry import Geometry

# Without tensor cores, a layer below both takes about as long as a launch, and ours cost the host
# less. cuDNN may sum each element of dw over all the positions in one thread.
_FEW_PRODUCTS = {"float32": 2**24, "float64": 2**19}
_FEW_POSITIONS = 2**13
# They beat TF32 from these taps and channels, in a 2D layer with no groups and this many products.
_TRANSFORMS_BEAT_TF32 = ((64, 32), (25, 256))
_MIN_TF32_PRODUCTS = 2**30
_MAX_LOOP_PRODUCTS = 2**23


def fits_in_a_loop(g: Geometry) -> bool:
    """Whether it is a small product on one position, as in a gate. A call would need more kernels
    for its padding, casts and sums than for that product."""
    pooled = g.is_product and all(axis.x == 1 for axis in g.axes)
    return pooled and 0 < g.size("y") * g.channels <= _MAX_LOOP_PRODUCTS


def why_lax_wins(g: Geometry, dtype: jnp.dtype, tensor_cores: bool) -> str | None:
    if fits_in_a_loop(g):
        return "a small layer on one position is faster inside XLA's loops"
    if dtype.name not in _FEW_PRODUCTS or g.empty:
        return None
    products = g.size("y") * g.taps * g.group_channels
    if tensor_cores:
        width = min(g.group_channels, g.group_features)
        plain = g.rank == 2 and all(axis.stride == axis.dilation == 1 for axis in g.axes)
        large = any(g.taps >= taps and width >= least for taps, least in _TRANSFORMS_BEAT_TF32)
        if plain and large and g.groups == g.copies == 1 and products >= _MIN_TF32_PRODUCTS:
            return "lax's Winograd and FFT algorithms are faster for this float32 window"
        return None
    few = products < _FEW_PRODUCTS[dtype.name]
    if few and g.size("y") // (g.copies * g.features) < _FEW_POSITIONS:
        return None
    if dtype == jnp.float32 and g.is_product and not few:
        return "without tensor cores, a 1x1 layer is faster as a matrix product"
    if dtype == jnp.float32 and (g.depthwise or g.thin):
        return None  # stencil.cu takes these.
    return "without tensor cores, lax has more of cuDNN's algorithms to choose from"
