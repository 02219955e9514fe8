"""The public gradients of a convolution, each on its own."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._model.dtypes import sum_dtype
from .._model.geometry import Geometry
from .._model.options import current_options
from .._model.problem import Op, Problem, unsupported
from .._model.steps import Derivative, Step, operand_name
from .._primitives.pullback import pull_back
from . import arguments as check
from .arguments import DimensionNumbers, IntOrInts
from .call import Layout, Layouts
from .fusion import Fusion, run_fused
from .padding import Padding, PaddingMode
from .shapes import forward_geometry, layouts_of
from .sharding import OutSharding, check_out_sharding, on_mesh


def conv_dgrad(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
    *,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    padding_mode: PaddingMode = "zeros",
    dilation: IntOrInts = 1,
    groups: int = 1,
    dimension_numbers: DimensionNumbers = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> Array:
    """The gradient of x in `conv(x, w, ...)`, given the output's gradient `dy`.

    `x_shape` and the keywords are those of the forward call.
    """
    dy, w, x_shape = check.array("dy", dy), check.array("w", w), check.shape("x_shape", x_shape)
    specs = check.dimension_numbers(dimension_numbers, "x_shape", x_shape, "w", w.shape)
    x_layout, w_layout, y_layout = layouts = layouts_of(specs)
    g = forward_geometry(
        layouts, "x_shape", x_shape, "w", w.shape, strides, padding, padding_mode, dilation, groups
    )
    _check_dy(dy, g, y_layout)
    layouts = (y_layout, w_layout, x_layout)
    return _run(
        "dgrad", g, layouts, dy, w, precision, preferred_element_type, out_sharding, implementation
    )


def conv_wgrad(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    padding_mode: PaddingMode = "zeros",
    dilation: IntOrInts = 1,
    groups: int = 1,
    dimension_numbers: DimensionNumbers = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> Array:
    """The gradient of w in `conv(x, w, ...)`, given the output's gradient `dy`.

    `w_shape` and the keywords are those of the forward call.
    """
    x, dy, w_shape = check.array("x", x), check.array("dy", dy), check.shape("w_shape", w_shape)
    specs = check.dimension_numbers(dimension_numbers, "x", x.shape, "w_shape", w_shape)
    x_layout, w_layout, y_layout = layouts = layouts_of(specs)
    g = forward_geometry(
        layouts, "x", x.shape, "w_shape", w_shape, strides, padding, padding_mode, dilation, groups
    )
    _check_dy(dy, g, y_layout)
    layouts = (x_layout, y_layout, w_layout)
    return _run(
        "wgrad", g, layouts, x, dy, precision, preferred_element_type, out_sharding, implementation
    )


def bias_grad(
    dy: ArrayLike,
    *,
    feature_axis: int = -1,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> Array:
    """The bias gradient: `dy` summed, in at least float32, over every axis but `feature_axis`."""
    dy = check.array("dy", dy)
    if not check.is_int(feature_axis):
        raise TypeError(f"feature_axis must be a static int, got {feature_axis!r}")
    if not -dy.ndim <= feature_axis < dy.ndim:
        raise ValueError(f"feature_axis must be an axis of dy {dy.shape}, got {feature_axis}")
    if check.implementation(implementation) == "cudnn" and (reason := unsupported(dy.dtype, 1)):
        raise ValueError(f'implementation="cudnn" cannot run this: {reason}. Pass None instead.')
    data = jnp.result_type(dy)
    dtype = check.result_dtype(preferred_element_type, data, data)
    return _bias_grad(dy, int(feature_axis), dtype, implementation)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _bias_grad(dy: Array, feature_axis: int, dtype: jnp.dtype, implementation: str | None) -> Array:
    def run(dy: Array) -> Array:
        stacked = jnp.atleast_2d(jnp.moveaxis(dy, feature_axis, -1))[None]
        if dtype not in (dy.dtype, sum_dtype(dy.dtype)):
            stacked = stacked.astype(jnp.promote_types(dy.dtype, dtype))
        bias = Step(
            "add",
            extent="channel",
            dtype=dy.dtype if dtype == dy.dtype else sum_dtype(stacked.dtype),
        )
        derivative = Derivative((bias,), [operand_name(0)])
        (sums,) = pull_back(
            derivative, None, {"dy": stacked}, stacked.dtype, implementation
        ).values()
        return sums[0].astype(dtype)

    return on_mesh(run, [dy], (dy.shape[feature_axis],), [None], None)


def _check_dy(dy: Array, g: Geometry, layout: Layout) -> None:
    expected = layout.shape(g.shape("y")[1:])
    if dy.shape != expected:
        raise ValueError(f"dy must have the forward output's shape {expected}, got {dy.shape}")


def _run(
    op: Op,
    geometry: Geometry,
    layouts: Layouts,
    a: Array,
    b: Array,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: OutSharding,
    implementation: str | None,
) -> Array:
    data = jnp.result_type(a, b)
    settings = check.precision(precision), check.implementation(implementation), current_options()
    fusion = Fusion(dtype=check.result_dtype(preferred_element_type, data, data))
    problem = Problem(op, geometry, data, *settings)
    return run_fused(problem, layouts, check_out_sharding(out_sharding), a, b, fusion)[0]
