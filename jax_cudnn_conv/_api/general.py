"""lax's general convolution, recognised as the fprop, dgrad or wgrad that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core.primitives import conv_general_dilated_p
from jax.typing import DTypeLike

from .._lowering.route import route
from .._model.dtypes import is_quantised
from .._model.geometry import ZEROS, Axis, Geometry, Shape, dilated
from .._model.options import current_options
from .._model.problem import Op, Problem, unsupported
from . import arguments as check
from .call import Layout, Layouts
from .fusion import Fusion, run_fused
from .padding import Padding, PaddingMode, forward_axes, transposed_axes
from .shapes import forward_geometry, layouts_of
from .sharding import OutSharding, check_out_sharding
from .upsampling import folded, upsampled_shape

# The parameters of lax's primitive, which are in canonical form, and perhaps two of `accelerate`'s:
# "padding_mode", and in "declined" why it is to stay in lax.
Params = Mapping[str, Any]

# A weight gradient's result is a window, and few windows are larger than this and their output too.
_LARGE_WINDOW = 49
_NOTHING = Fusion()


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: check.DimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> Array:
    """`lax.conv_general_dilated`, with the same arguments, defaults and dtype rules.

    Pass it as `conv_general_dilated=` to Flax's `nn.Conv` or `nnx.Conv`. What this package cannot
    take, such as more than 3 spatial axes, runs in lax.
    """
    in_lax = partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    # Tracing lax's own function checks the arguments as it does and puts them in one form.
    types = [jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in (lhs, rhs)]
    traced = jax.make_jaxpr(in_lax)(*types)
    (params,) = (eqn.params for eqn in traced.eqns if eqn.primitive is conv_general_dilated_p)
    if reason_for_lax(types[0], types[1], params):
        return in_lax(lhs, rhs, out_sharding=out_sharding)
    lhs, rhs = check.array("lhs", lhs), check.array("rhs", rhs)
    return run(lhs, rhs, {**params, "out_sharding": check_out_sharding(out_sharding)})[0]


def reason_for_lax(lhs: Any, rhs: Any, params: Params) -> str | None:
    if 0 in (rhs.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]):
        return "the window is empty"
    dtypes = (lhs.dtype, params["preferred_element_type"] or lhs.dtype)
    if is_quantised(*dtypes) or dtypes[0] == dtypes[1] == jnp.complex64:
        return unsupported(jnp.dtype(jnp.float32), lhs.ndim - 2)  # They may run as real ones.
    return next(filter(None, (unsupported(jnp.dtype(t), lhs.ndim - 2) for t in dtypes)), None)


def is_weight_gradient(lhs: Any, rhs: Any, params: Params) -> bool:
    """lax's weight gradient sums over the batch by naming it the feature axis of both operands."""
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    if lhs_spec[0] < lhs_spec[1] or rhs_spec[0] < rhs_spec[1]:
        return False
    if max(params["lhs_dilation"]) > 1 and max(params["rhs_dilation"]) > 1:
        return False
    window = prod(rhs.shape[axis] for axis in rhs_spec[2:])
    return prod(axis.y for axis in axes_as_written(lhs, rhs, params)) <= max(window, _LARGE_WINDOW)


def run(
    lhs: Array,
    rhs: Array,
    params: Params,
    fusion: Fusion = _NOTHING,
    implementation: str | None = None,
    repeats: Shape = (),
) -> list[Array]:
    """The results of `run_fused`. A weight gradient takes no steps.

    `rhs` may be the float32 original of 16-bit weights. With the parameter `window_reversed`, a
    transposed layer's window is still to be reversed.
    `repeats` says how often each pixel of `lhs` is repeated first, on each spatial axis.
    """
    dtype = jnp.dtype(lhs.dtype)
    fusion = fusion._replace(
        dtype=jnp.dtype(fusion.dtype or params["preferred_element_type"] or dtype)
    )
    precision = check.precision(params["precision"] or lax.Precision.DEFAULT)

    def call(op: Op, g: Geometry, layouts: Layouts, a: Array, b: Array) -> list[Array]:
        problem = Problem(op, g, dtype, precision, implementation, current_options())
        if implementation is None and "declined" in params:
            problem = problem.but(implementation="xla", declined=params["declined"])
        if b.dtype != dtype and not repeats and (g.empty or not route(problem.making("w")).ours):
            # The program rounds dw to 16 bits, and so do cuDNN's fast engines.
            b = b.astype(dtype)
        return run_fused(problem, layouts, params["out_sharding"], a, b, fusion)

    if repeats:
        layouts = layouts_of(params["dimension_numbers"])
        large = upsampled_shape(lhs.shape, layouts[0], repeats)
        settings = *_padding(params), 1, params["feature_group_count"]
        g = forward_geometry(layouts, "lhs", large, "rhs", rhs.shape, 1, *settings)
        g, layouts, lhs, rhs = folded(g, layouts, lhs, rhs, repeats)
        return call("dgrad", g, layouts, lhs, rhs)
    if is_weight_gradient(lhs, rhs, params):
        if params["feature_group_count"] > 1:
            return [_per_example(lhs, rhs, params, implementation)]
        return call(*_as_wgrad(lhs, rhs, params))
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    groups = params["feature_group_count"]
    if params["batch_group_count"] > 1:
        groups = params["batch_group_count"]
        lhs = _merge(_split(lhs, lhs_spec[0], groups), lhs_spec[1])
    data, out = Layout.of_data(lhs_spec), Layout.of_data(out_spec)
    batch, *sizes, channels = data.sizes(lhs.shape)
    *window, _, features = Layout.of_weights(rhs_spec).sizes(rhs.shape)
    upsampling = params["lhs_dilation"]
    if max(upsampling) > 1 and max(params["window_strides"]) == 1:
        axes = transposed_axes(
            tuple(sizes),
            tuple(window),
            upsampling,
            params["rhs_dilation"],
            params["padding"],
            False,
        )
        weights = Layout.of_weights(rhs_spec, reversed_direction=True)
        weights = replace(weights, flipped=not params.get("window_reversed"))
        g = Geometry(batch, features, channels, axes, groups)
        return call("dgrad", g, (data, weights, out), lhs, rhs)
    axes = axes_as_written(lhs, rhs, params)
    if max(upsampling) > 1:
        # Both upsampled and strided: no layer or gradient of cuDNN's has this form.
        for step in fusion.before:
            lhs = step(lhs)
        fusion = fusion._replace(before=())
        interior = dict(zip(lhs_spec[2:], upsampling))
        config = [(0, 0, interior.get(axis, 1) - 1) for axis in range(lhs.ndim)]
        lhs = lax.pad(lhs, jnp.zeros((), lhs.dtype), config)
    g = Geometry(batch, channels, features, axes, groups)
    return call("fprop", g, (data, Layout.of_weights(rhs_spec), out), lhs, rhs)


def axes_as_written(lhs: Any, rhs: Any, params: Params) -> tuple[Axis, ...]:
    """The axes of a forward convolution over the upsampled input."""
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    return forward_axes(
        tuple(dilated(lhs.shape[axis], n) for axis, n in zip(lhs_spec[2:], params["lhs_dilation"])),
        tuple(rhs.shape[axis] for axis in rhs_spec[2:]),
        params["window_strides"],
        params["rhs_dilation"],
        *_padding(params),
    )


def _padding(params: Params) -> tuple[Padding, PaddingMode]:
    return params["padding"], params.get("padding_mode", ZEROS)


def _as_wgrad(lhs: Array, rhs: Array, params: Params) -> tuple[Op, Geometry, Layouts, Array, Array]:
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    x, dy = (Layout((spec[1], *spec[2:], spec[0])) for spec in (lhs_spec, rhs_spec))
    batch, *sizes, channels = x.sizes(lhs.shape)
    features, groups = rhs.shape[rhs_spec[0]], params["batch_group_count"]
    dw = Layout((*out_spec[2:], *out_spec[:2]))
    # The window and the output change places, and so do the stride and the dilation.
    axes = [
        Axis(a.x, a.window, a.y, a.dilation, a.stride, a.pad_low)
        for a in axes_as_written(lhs, rhs, params)
    ]
    if max(params["lhs_dilation"]) == 1:
        return (
            "wgrad",
            Geometry(batch, channels, features, tuple(axes), groups),
            (x, dy, dw),
            lhs,
            rhs,
        )
    # A transposed convolution's: x and dy change places too, which reverses the window.
    axes = [
        Axis(a.y, size, a.window, stride, a.dilation, a.reach - 1 - a.pad_low)
        for a, size, stride in zip(axes, sizes, params["lhs_dilation"])
    ]
    layouts = (dy, x, replace(dw, flipped=True, regrouped=True))
    return "wgrad", Geometry(batch, features, channels, tuple(axes), groups), layouts, rhs, lhs


def _per_example(lhs: Array, rhs: Array, params: Params, implementation: str | None) -> Array:
    """Under `vmap`, lax makes the examples of a weight gradient its feature groups."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    count = params["feature_group_count"]
    single = {**params, "feature_group_count": 1, "out_sharding": None}
    (stacked,) = jax.vmap(partial(run, params=single, implementation=implementation))(
        _split(lhs, lhs_spec[1], count), _split(rhs, rhs_spec[0], count)
    )
    result = _merge(stacked, out_spec[1])
    if params["out_sharding"] is None or not jax.typeof(result).sharding.mesh.explicit_axes:
        return result
    return jax.sharding.reshard(result, params["out_sharding"])


def _split(array: Array, axis: int, count: int) -> Array:
    """Brings the major part of `axis` to the front."""
    shape = (*array.shape[:axis], count, array.shape[axis] // count, *array.shape[axis + 1 :])
    return jnp.moveaxis(array.reshape(shape), axis, 0)


def _merge(array: Array, axis: int) -> Array:
    """Makes the front axis the major part of what is then `axis`."""
    return lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)
