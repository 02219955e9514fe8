"""The public convolutions."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._model.geometry import Geometry
from .._model.kinds import AFFINE
from .._model.options import current_options
from .._model.problem import Op, Problem
from . import arguments as check
from . import step_arguments
from .arguments import DimensionNumbers, IntOrInts
from .call import Layout
from .fusion import Applied, Fusion, run_fused
from .padding import Padding, transposed_axes
from .shapes import checked_groups, forward_geometry, layouts_of
from .sharding import OutSharding, check_out_sharding
from .step_arguments import ActivationLike, Function


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: ActivationLike = None,
    scale: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    residual_after_activation: bool = False,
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
) -> Array:
    """`activation(scale * conv(input_activation(x), w) + bias + residual)`, fused.

    Inputs promote as in `jax.numpy`. Sums and all that follows them are computed in at least
    float32.

    Args:
        x: `(N, *spatial, C)`, with 1 to 3 spatial axes.
        w: `(*window, C // groups, K)`.
        bias: `(K,)`, `(N, K)` for each sample, or None.
        activation: None, a name such as "relu", the matching `jax.nn` function, or a pair such as
            `("leaky_relu", 0.2)` or `("snake", alpha)`. Any other function is applied unfused.
        scale: `(K,)`, `(N, K)` or None.
        residual: shaped as the result, or None.
        residual_after_activation: add the residual last, rather than before the activation.
        input_activation: as `activation`, but of x. The padding is zero after it.
        strides: an int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID", "CAUSAL" (1D), an int, or an int or `(low, high)`
            per spatial axis. It may be uneven or negative.
        dilation: of the window; an int, or one per spatial axis.
        groups: splits the channels into this many separate convolutions.
        dimension_numbers: another layout, in any form that lax takes.
        dtype: round x and w to this dtype, and give the result in it. Float32 weights and biases of
            a 16-bit convolution get their gradients in float32.
        preferred_element_type: the result's dtype, such as float32 for 16-bit x and w.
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
    layouts = layouts_of(specs)
    g = forward_geometry(layouts, "x", x.shape, "w", w.shape, strides, padding, dilation, groups)
    return _run(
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
        input_activation=input_activation,
        dtype=dtype,
        preferred_element_type=preferred_element_type,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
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
    scale: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    residual_after_activation: bool = False,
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

    The arguments are those of `conv`, except:

    Args:
        w: `(*window, C // groups, K)`, or `(*window, K // groups, C)` with `transpose_kernel`.
        padding: "SAME", "VALID" or explicit amounts, as in `lax.conv_transpose`.
        transpose_kernel: take w as the weights of the convolution that this is the gradient of.
        use_consistent_padding: take explicit amounts as that convolution's padding, rather than as
            padding of the dilated input.
    """
    x, w = check.array("x", x), check.array("w", w)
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
    return _run(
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
        input_activation=input_activation,
        dtype=dtype,
        preferred_element_type=preferred_element_type,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
    )


def _run(
    op: Op,
    geometry: Geometry,
    layouts: tuple[Layout, Layout, Layout],
    x: Array,
    w: Array,
    *,
    bias: ArrayLike | None,
    activation: ActivationLike,
    scale: ArrayLike | None,
    residual: ArrayLike | None,
    residual_after_activation: bool,
    input_activation: ActivationLike,
    dtype: DTypeLike | None,
    preferred_element_type: DTypeLike | None,
    precision: lax.PrecisionLike,
    out_sharding: OutSharding,
    implementation: str | None,
) -> Array:
    data = jnp.result_type(x, w) if dtype is None else check.floating_dtype("dtype", dtype)
    settings = check.precision(precision), check.implementation(implementation), current_options()
    problem = Problem(op, geometry, data, *settings)
    layout, shape = layouts[2], layouts[2].shape(problem.result_shape[1:])

    before = step_arguments.activation("input_activation", input_activation, layouts[0], x.shape)
    after: list[Function] = [
        Applied(kind, operand=step_arguments.by_channel(name, value, layout, shape))
        for kind, name, value in (("scale", "scale", scale), ("add", "bias", bias))
        if value is not None
    ]
    nonlinear = step_arguments.activation("activation", activation, layout, shape)
    skip: list[Function] = []
    if residual is not None:
        skip.append(Applied("add", operand=step_arguments.residual(residual, shape)))
    late = check.flag("residual_after_activation", residual_after_activation)
    after += nonlinear + skip if late else skip + nonlinear

    operands = [s.operand for s in after if isinstance(s, Applied) and s.operand is not None]
    promoted = jnp.result_type(data, *operands) if dtype is None else data
    result_dtype = check.result_dtype(preferred_element_type, data, promoted)
    if dtype is not None and any(map(jnp.iscomplexobj, (x, w, *operands))):
        raise TypeError(f"dtype={data.name} would drop the imaginary part of a complex argument")

    prologue = [step for step in _fusable(before, data) if step.operand is None]
    for function in before[len(prologue) :]:
        x = function(x)
    fused = _fusable(after, result_dtype)
    fusion = Fusion(prologue, fused, result_dtype)
    y = run_fused(problem, layouts, check_out_sharding(out_sharding), x, w, fusion)
    for function in after[len(fused) :]:
        y = function(y)
    return y


def _fusable(functions: Sequence[Function], dtype: jnp.dtype) -> list[Applied]:
    """As many of the first as a kernel can take."""
    real, steps = jnp.issubdtype(dtype, jnp.floating), []
    for function in functions:
        if not (isinstance(function, Applied) and (real or function.kind in AFFINE)):
            break
        steps.append(function)
    return steps
