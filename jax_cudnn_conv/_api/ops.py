"""The public convolutions and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._model.geometry import Geometry, Shape
from .._model.options import current_options
from .._model.problem import Op, Problem, unsupported
from .._primitives import activation_backward
from . import arguments as check
from .arguments import ActivationLike, DimensionNumbers, IntOrInts
from .call import Call, Layout, convolution
from .padding import Padding, forward_axes, transposed_axes
from .sharding import OutSharding, check_out_sharding, on_mesh


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: ActivationLike = None,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    dilation: IntOrInts = 1,
    groups: int = 1,
    dimension_numbers: DimensionNumbers = None,
    precision: lax.PrecisionLike = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> Array:
    """`activation(lax.conv_general_dilated(x, w, ...) + bias)`, fused.

    Inputs promote as in `jax.numpy`. Sums, bias and activation are computed in at least float32.

    Args:
        x: `(N, *spatial, C)`, with 1 to 3 spatial axes.
        w: `(*window, C // groups, K)`.
        bias: `(K,)`, or None.
        activation: None, "identity", "sigmoid", "relu", "tanh", "silu", "gelu" (the tanh form) or
            the matching `jax.nn` function. Any other function is applied unfused.
        strides: an int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID", "CAUSAL" (1D), an int, or an int or `(low, high)`
            per spatial axis. It may be uneven or negative.
        dilation: of the window; an int, or one per spatial axis.
        groups: splits the channels into this many separate convolutions.
        dimension_numbers: another layout, in any form that lax takes.
        precision: as in lax: float32 may use TF32 unless it is "highest".
        out_sharding: the result's sharding on an Explicit mesh. By default it follows x's batch
            and spatial axes.
        implementation: None for the fastest of cuDNN and this package's kernels on an NVIDIA GPU
            and lax elsewhere, "cudnn" for cuDNN or an error, "xla" for lax.

    Returns:
        `(N, *output_spatial, K)`.
    """
    x, w = check.array("x", x), check.array("w", w)
    specs = check.dimension_numbers(dimension_numbers, "x", x.shape, "w", w.shape)
    layouts = _layouts(specs)
    g = _forward_geometry(layouts, "x", x.shape, "w", w.shape, strides, padding, dilation, groups)
    bias = check.bias(bias, g.features)
    return _run(
        "fprop", g, layouts, x, w, bias, activation, precision, out_sharding, implementation
    )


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
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: ActivationLike = None,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    dilation: IntOrInts = 1,
    groups: int = 1,
    dimension_numbers: DimensionNumbers = None,
    precision: lax.PrecisionLike = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
    transpose_kernel: bool = False,
    use_consistent_padding: bool = False,
) -> Array:
    """`activation(lax.conv_transpose(x, w, ...) + bias)`, run as a dgrad with no inserted zeros.

    The arguments are those of `conv`, except:

    Args:
        w: `(*window, C // groups, K)`, or `(*window, K // groups, C)` with `transpose_kernel`.
        padding: "SAME", "VALID" or explicit amounts, as in `lax.conv_transpose`.
        transpose_kernel: take w as the weights of the convolution that this is the gradient of.
        use_consistent_padding: take explicit amounts as that convolution's padding, rather than as
            padding of the dilated input.
    """
    x, w = check.array("x", x), check.array("w", w)
    for name, flag in (
        ("transpose_kernel", transpose_kernel),
        ("use_consistent_padding", use_consistent_padding),
    ):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    specs = check.dimension_numbers(dimension_numbers, "x", x.shape, "w", w.shape)
    layouts = _layouts(specs, reversed_direction=not transpose_kernel)
    batch, *sizes, inputs = layouts[0].sizes(x.shape)
    *window, narrow, wide = layouts[1].sizes(w.shape)
    groups = _checked_groups(groups, "x", inputs, "w", w.shape, window, wide)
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
    bias = check.bias(bias, g.channels)
    return _run(
        "dgrad", g, layouts, x, w, bias, activation, precision, out_sharding, implementation
    )


def conv_dgrad(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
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
    """The gradient of x in `conv(x, w, ...)`, given the output's gradient `dy`.

    `x_shape` and the keywords are those of the forward call.
    """
    dy, w, x_shape = check.array("dy", dy), check.array("w", w), check.shape("x_shape", x_shape)
    specs = check.dimension_numbers(dimension_numbers, "x_shape", x_shape, "w", w.shape)
    x_layout, w_layout, y_layout = layouts = _layouts(specs)
    g = _forward_geometry(
        layouts, "x_shape", x_shape, "w", w.shape, strides, padding, dilation, groups
    )
    _check_dy(dy, g, y_layout)
    layouts = (y_layout, w_layout, x_layout)
    return _run("dgrad", g, layouts, dy, w, None, None, precision, out_sharding, implementation)


def conv_wgrad(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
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
    """The gradient of w in `conv(x, w, ...)`, given the output's gradient `dy`.

    `w_shape` and the keywords are those of the forward call.
    """
    x, dy, w_shape = check.array("x", x), check.array("dy", dy), check.shape("w_shape", w_shape)
    specs = check.dimension_numbers(dimension_numbers, "x", x.shape, "w_shape", w_shape)
    x_layout, w_layout, y_layout = layouts = _layouts(specs)
    g = _forward_geometry(
        layouts, "x", x.shape, "w_shape", w_shape, strides, padding, dilation, groups
    )
    _check_dy(dy, g, y_layout)
    layouts = (x_layout, y_layout, w_layout)
    return _run("wgrad", g, layouts, x, dy, None, None, precision, out_sharding, implementation)


def bias_grad(dy: ArrayLike, *, feature_axis: int = -1, implementation: str | None = None) -> Array:
    """The bias gradient: `dy` summed, in at least float32, over every axis but `feature_axis`."""
    dy = check.array("dy", dy)
    if not check.is_int(feature_axis):
        raise TypeError(f"feature_axis must be a static int, got {feature_axis!r}")
    if not -dy.ndim <= feature_axis < dy.ndim:
        raise ValueError(f"feature_axis must be an axis of dy {dy.shape}, got {feature_axis}")
    if check.implementation(implementation) == "cudnn" and (reason := unsupported(dy.dtype, 1)):
        raise ValueError(f'implementation="cudnn" cannot run this: {reason}. Pass None instead.')
    return _bias_grad(dy, int(feature_axis), implementation)


@partial(jax.jit, static_argnums=(1, 2))
def _bias_grad(dy: Array, feature_axis: int, implementation: str | None) -> Array:
    def run(dy: Array) -> Array:
        stacked = jnp.atleast_2d(jnp.moveaxis(dy, feature_axis, -1))[None]
        _, sums = activation_backward(stacked, None, "identity", True, implementation)
        assert sums is not None
        return sums[0]

    return on_mesh(run, [dy], (dy.shape[feature_axis],), [None], None)


def _layouts(
    specs: lax.ConvDimensionNumbers, reversed_direction: bool = False
) -> tuple[Layout, Layout, Layout]:
    x, w, y = map(tuple, specs)
    weights = Layout.of_weights(w, reversed_direction=reversed_direction)
    return Layout.of_data(x), weights, Layout.of_data(y)


def _checked_groups(
    groups: Any,
    x_name: str,
    channels: int,
    w_name: str,
    w_shape: Shape,
    window: Sequence[int],
    features: int,
) -> int:
    groups = check.positive_int("groups", groups)
    if channels % groups or features % groups:
        raise ValueError(
            f"groups must divide the {channels} channels of {x_name} and the {features} features "
            f"of {w_name}, got {groups}"
        )
    if 0 in window:
        raise ValueError(f"{w_name} must have a window of 1 or more on every axis, got {w_shape}")
    return groups


def _forward_geometry(
    layouts: Sequence[Layout],
    x_name: str,
    x_shape: Shape,
    w_name: str,
    w_shape: Shape,
    strides: IntOrInts,
    padding: Padding,
    dilation: IntOrInts,
    groups: int,
) -> Geometry:
    batch, *sizes, channels = layouts[0].sizes(x_shape)
    *window, group_channels, features = layouts[1].sizes(w_shape)
    groups = _checked_groups(groups, x_name, channels, w_name, w_shape, window, features)
    if group_channels * groups != channels:
        raise ValueError(
            f"{w_name} must have {channels // groups} input channels on axis "
            f"{layouts[1].order[-2]}, since {x_name} {x_shape} has {channels} channels on axis "
            f"{layouts[0].order[-1]} and groups is {groups}; got shape {w_shape}"
        )
    axes = forward_axes(
        tuple(sizes),
        tuple(window),
        check.per_axis("strides", strides, len(sizes)),
        check.per_axis("dilation", dilation, len(sizes)),
        padding,
    )
    return Geometry(batch, channels, features, axes, groups)


def _check_dy(dy: Array, g: Geometry, layout: Layout) -> None:
    expected = layout.shape(g.shape("y")[1:])
    if dy.shape != expected:
        raise ValueError(f"dy must have the forward output's shape {expected}, got {dy.shape}")


def _run(
    op: Op,
    geometry: Geometry,
    layouts: tuple[Layout, Layout, Layout],
    a: Array,
    b: Array,
    bias: Array | None,
    activation: ActivationLike,
    precision: lax.PrecisionLike,
    out_sharding: OutSharding,
    implementation: str | None,
) -> Array:
    fused, unfused = check.activation(activation)
    dtype = jnp.result_type(*(array for array in (a, b, bias) if array is not None))
    if fused != "identity" and not jnp.issubdtype(dtype, jnp.floating):
        fused, unfused = "identity", getattr(jax.nn, fused)
    problem = Problem(
        op,
        geometry,
        dtype,
        check.precision(precision),
        check.implementation(implementation),
        current_options(),
        fused,
    )
    result = convolution(Call(problem, layouts, check_out_sharding(out_sharding)), a, b, bias)
    return result if unfused is None else unfused(result)
