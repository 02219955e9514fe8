"""The public convolutions."""

from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._model.geometry import Geometry, Shape
from . import arguments as check
from .arguments import DimensionNumbers, IntOrInts
from .block import run_block
from .padding import Padding, PaddingMode, transposed_axes
from .shapes import checked_groups, forward_geometry, layouts_of
from .sharding import OutSharding
from .statistics import mean_and_variance
from .step_arguments import ActivationLike, GateLike
from .upsampling import upsampled_shape


def conv(
    x: ArrayLike | tuple[ArrayLike, ...],
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: ActivationLike = None,
    scale: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    residual_after_activation: bool = False,
    input_scale: ArrayLike | None = None,
    input_shift: ArrayLike | None = None,
    input_activation: ActivationLike = None,
    upsample: IntOrInts = 1,
    depth_to_space: IntOrInts = 1,
    gate: GateLike = None,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    padding_mode: PaddingMode = "zeros",
    dilation: IntOrInts = 1,
    groups: int = 1,
    dimension_numbers: DimensionNumbers = None,
    dtype: DTypeLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> Array:
    """`activation(scale * conv(input_activation(x), w) + bias + residual)`, fused.

    Inputs promote as in `jax.numpy`. Sums and all that follows them are computed in at least
    float32.

    Args:
        x: `(N, *spatial, C)`, with 1 to 3 spatial axes, or a tuple of such arrays whose channels
            are to be concatenated.
        w: `(*window, C // groups, K)`.
        bias: `(K,)`, `(N, K)` for each sample, or None.
        activation: None, a name such as "relu", the matching `jax.nn` function, or a pair such as
            `("leaky_relu", 0.2)` or `("snake", alpha)`. Any other function is applied unfused.
        scale: `(K,)`, `(N, K)` or None.
        residual: shaped as the result, or None.
        residual_after_activation: add the residual last, rather than before the activation.
        input_scale: `(C,)`, `(N, C)` or None. It multiplies x first of all.
        input_shift: as `input_scale`, and added after it.
        input_activation: as `activation`, but of x. It comes before the padding.
        upsample: repeat each pixel of x this often before it is padded; an int, or one per spatial
            axis. The large x is made only with strides, dilation, or a reflection of that many
            positions or more.
        depth_to_space: make each pixel of the result a block of this size; an int, or one per
            spatial axis. The K features are read as `(*block, channels)`. It comes after the
            activation, and a residual has the large shape.
        gate: an activation, or None, for each half of the result's channels. Last of all, the
            halves go through those and are multiplied: `(None, "sigmoid")` is a GLU.
        strides: an int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID", "CAUSAL" (1D), an int, or an int or `(low, high)`
            per spatial axis. It may be uneven or negative.
        padding_mode: what fills the padding: "zeros", "reflect", "circular", "edge" or "symmetric",
            or one of these per spatial axis.
        dilation: of the window; an int, or one per spatial axis.
        groups: splits the channels into this many separate convolutions.
        dimension_numbers: another layout, in any form that lax takes.
        dtype: round x and w to this dtype, and give the result in it. Float32 weights and biases of
            a 16-bit convolution get their gradients in float32.
        preferred_element_type: the result's dtype, such as float32 for 16-bit x and w, or
            int32 for 8-bit integers.
        precision: as in lax: float32 may use TF32 unless it is "highest".
        out_sharding: the result's sharding on an Explicit mesh. By default it follows x's batch
            and spatial axes.
        implementation: None for the fastest of cuDNN and this package's kernels on an NVIDIA GPU
            and lax elsewhere, "cudnn" for cuDNN or an error, "xla" for lax.

    Returns:
        `(N, *output_spatial, K)`, with fewer channels after `depth_to_space` or `gate`.
    """
    w = check.array("w", w)
    x, parts = _joined(x, w, dimension_numbers)
    specs = check.dimension_numbers(dimension_numbers, "x", x.shape, "w", w.shape)
    layouts = layouts_of(specs)
    repeats = check.per_axis("upsample", upsample, x.ndim - 2)
    large = upsampled_shape(x.shape, layouts[0], repeats)
    g = forward_geometry(
        layouts, "x", large, "w", w.shape, strides, padding, padding_mode, dilation, groups
    )
    blocks = check.per_axis("depth_to_space", depth_to_space, x.ndim - 2)
    if g.features % prod(blocks):
        raise ValueError(
            f"depth_to_space={blocks} needs a multiple of {prod(blocks)} features, "
            f"but w has {g.features}"
        )
    return run_block(
        "fprop",
        g,
        layouts,
        x,
        w,
        bias=bias,
        activation=activation,
        scale=scale,
        residual=residual,
        residual_after_activation=residual_after_activation,
        input_scale=input_scale,
        input_shift=input_shift,
        input_activation=input_activation,
        dtype=dtype,
        preferred_element_type=preferred_element_type,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
        repeats=repeats if max(repeats, default=1) > 1 else (),
        parts=parts,
        blocks=blocks if prod(blocks) > 1 else (),
        gate=gate,
    )


def conv_moments(
    x: ArrayLike | tuple[ArrayLike, ...],
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    per_sample: bool = False,
    **keywords: Any,
) -> tuple[Array, Array, Array]:
    """`conv(x, w, bias, **keywords)`, with the mean and variance that a norm of it needs.

    Give the norm's scale and shift to the next convolution, as `input_scale` and `input_shift`.

    Args:
        per_sample: take them over each sample's positions, rather than the whole batch's.

    Returns:
        The result y, and its mean and variance: `(K,)`, or `(N, K)` if `per_sample`. They are
        float32 for 16-bit y, and the variance is the mean of `(y - mean) ** 2`.
    """
    check.flag("per_sample", per_sample)
    y = conv(x, w, bias, **keywords)
    if not jnp.issubdtype(y.dtype, jnp.floating):
        raise TypeError(f"conv_moments needs a real floating-point result, got {y.dtype.name}")
    given = keywords.get("dimension_numbers")
    layout = layouts_of(check.dimension_numbers(given, "y", y.shape, "w", jnp.shape(w)))[2]
    implementation = check.implementation(keywords.get("implementation"))
    return y, *mean_and_variance(y, layout, per_sample, implementation)


def conv_bias_sigmoid(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike,
    *,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    dilation: IntOrInts = 1,
    groups: int = 1,
    dimension_numbers: DimensionNumbers = None,
    precision: lax.PrecisionLike = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> Array:
    """`conv(x, w, bias, activation="sigmoid", ...)`. Small outputs keep their relative accuracy."""
    return conv(
        x,
        w,
        bias,
        activation="sigmoid",
        strides=strides,
        padding=padding,
        dilation=dilation,
        groups=groups,
        dimension_numbers=dimension_numbers,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
    )


def conv_transpose(
    x: ArrayLike | tuple[ArrayLike, ...],
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: ActivationLike = None,
    scale: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    residual_after_activation: bool = False,
    input_scale: ArrayLike | None = None,
    input_shift: ArrayLike | None = None,
    input_activation: ActivationLike = None,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    dilation: IntOrInts = 1,
    groups: int = 1,
    dimension_numbers: DimensionNumbers = None,
    dtype: DTypeLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
    transpose_kernel: bool = False,
    use_consistent_padding: bool = False,
) -> Array:
    """`activation(lax.conv_transpose(x, w, ...) + bias)`, run as a dgrad with no inserted zeros.

    The arguments are those of `conv`, without `upsample`, `depth_to_space`, `gate` and
    `padding_mode`, except:

    Args:
        w: `(*window, C // groups, K)`, or `(*window, K // groups, C)` with `transpose_kernel`.
        padding: "SAME", "VALID" or explicit amounts, as in `lax.conv_transpose`.
        transpose_kernel: take w as the weights of the convolution that this is the gradient of.
        use_consistent_padding: take explicit amounts as that convolution's padding, rather than as
            padding of the dilated input.
    """
    w = check.array("w", w)
    x, parts = _joined(x, w, dimension_numbers)
    check.flag("transpose_kernel", transpose_kernel)
    check.flag("use_consistent_padding", use_consistent_padding)
    specs = check.dimension_numbers(dimension_numbers, "x", x.shape, "w", w.shape)
    layouts = layouts_of(specs, reversed_direction=not transpose_kernel)
    batch, *sizes, inputs = layouts[0].sizes(x.shape)
    *window, narrow, wide = layouts[1].sizes(w.shape)
    groups = checked_groups(groups, "x", inputs, "w", w.shape, window, wide)
    if (wide if transpose_kernel else narrow * groups) != inputs:
        expected = "(*window, K // groups, C)" if transpose_kernel else "(*window, C // groups, K)"
        raise ValueError(
            f"w must be {expected} with x's C = {inputs} and groups = {groups}, got shape {w.shape}"
        )
    axes = transposed_axes(
        tuple(sizes),
        tuple(window),
        check.per_axis("strides", strides, len(sizes)),
        check.per_axis("dilation", dilation, len(sizes)),
        padding,
        use_consistent_padding,
    )
    g = Geometry(batch, narrow * groups if transpose_kernel else wide, inputs, axes, groups)
    return run_block(
        "dgrad",
        g,
        layouts,
        x,
        w,
        bias=bias,
        activation=activation,
        scale=scale,
        residual=residual,
        residual_after_activation=residual_after_activation,
        input_scale=input_scale,
        input_shift=input_shift,
        input_activation=input_activation,
        dtype=dtype,
        preferred_element_type=preferred_element_type,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
        parts=parts,
    )


def _joined(x: Any, w: Array, dimension_numbers: DimensionNumbers) -> tuple[Array, Shape]:
    """With the channels of its parts, if it has any."""
    if not isinstance(x, tuple):
        return check.array("x", x), ()
    if not x:
        raise ValueError("x is an empty tuple, but needs at least one array")
    parts = [check.array(f"x[{i}]", part) for i, part in enumerate(x)]
    axis = check.dimension_numbers(dimension_numbers, "x[0]", parts[0].shape, "w", w.shape)[0][1]
    shapes = [part.shape for part in parts]
    if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the arrays of x may differ only in their channels, got shapes {shapes}")
    return jnp.concatenate(parts, axis), tuple(shape[axis] for shape in shapes)
