"""Mistakes raise at trace time, naming the argument and the value given."""

import re

import jax
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

X, W, BIAS, DY = (np.ones(s, "f4") for s in ((2, 8, 8, 4), (3, 3, 4, 6), (6,), (2, 8, 8, 6)))

MISTAKES = [
    ({"x": [1.0]}, TypeError, "x must be an array, got list"),
    ({"x": X > 0}, TypeError, "x must hold numbers, got dtype bool"),
    ({"x": X[0, 0]}, ValueError, "1 to 3 spatial axes and a channel axis, got shape (8, 4)"),
    ({"w": W[0]}, ValueError, "w must have 4 axes"),
    ({"w": W[:, :, :3]}, ValueError, "got shape (3, 3, 3, 6)"),
    ({"w": W[:0]}, ValueError, "w must have a window of 1 or more"),
    ({"bias": BIAS[None]}, ValueError, "bias must have shape (6,), one for each output channel"),
    ({"bias": 0.5}, TypeError, "bias must be an array, got float"),
    ({"activation": "selu"}, ValueError, "), a function or None, got 'selu'"),
    ({"activation": 3}, TypeError, "activation must be a name, a function or None, or a pair"),
    ({"activation": ("relu", 0.1)}, ValueError, "activation='relu' takes no parameter"),
    ({"activation": ("leaky_relu", BIAS)}, TypeError, "negative_slope must be a static number"),
    ({"activation": "snake"}, ValueError, "needs its parameter: pass ('snake', alpha)"),
    (
        {"activation": ("snake", BIAS[:5])},
        ValueError,
        "activation's parameter must have shape (6,)",
    ),
    ({"input_activation": "selu"}, ValueError, "input_activation must be one of"),
    ({"input_activation": ("snake", BIAS)}, ValueError, "parameter must have shape (4,)"),
    ({"bias": np.ones((3, 6))}, ValueError, "or (2, 6), one for each sample too, got (3, 6)"),
    ({"scale": DY}, ValueError, "scale must have shape (6,)"),
    ({"scale": 2.0}, TypeError, "scale must be an array, got float"),
    ({"residual": X}, ValueError, "result's shape (2, 8, 8, 6), got (2, 8, 8, 4)"),
    ({"residual": DY[:1]}, ValueError, "residual must have the result's shape"),
    ({"residual_after_activation": "yes"}, TypeError, "must be True or False, got 'yes'"),
    ({"dtype": "int8"}, TypeError, "dtype must be a floating-point dtype"),
    ({"dtype": "bfloat16", "x": X * 1j}, TypeError, "would drop the imaginary part"),
    ({"preferred_element_type": "wide"}, TypeError, "must be a floating-point dtype"),
    ({"preferred_element_type": "float16"}, TypeError, "no narrower than the data's float32"),
    ({"strides": 0}, ValueError, "strides must be 1 or more on every axis, got 0"),
    ({"strides": (1, 1, 1)}, ValueError, "strides must be an int or 2"),
    ({"strides": 1.5}, TypeError, "strides must be a static int"),
    ({"strides": True}, TypeError, "strides must be a static int"),
    ({"strides": 2**31}, ValueError, "must be below 2^31"),
    ({"dilation": (1, -1)}, ValueError, "dilation must be 1 or more on every axis, got (1, -1)"),
    ({"padding": "FULL"}, ValueError, "(low, high) per spatial axis, got 'FULL'"),
    ({"padding": "CAUSAL"}, ValueError, "CAUSAL'"),
    ({"padding": [(1, 1)]}, ValueError, "got [(1, 1)] for 2 spatial axes"),
    ({"padding": [(1, 1, 1), 0]}, ValueError, "padding must be"),
    ({"padding": None}, TypeError, "padding must be"),
    ({"padding": 0.5}, TypeError, "padding must be"),
    ({"groups": 3}, ValueError, "groups must divide the 4 channels of x"),
    ({"groups": 0}, ValueError, "groups must be 1 or more, got 0"),
    ({"groups": "2"}, TypeError, "groups must be a static int, got '2'"),
    ({"dimension_numbers": "NHWC"}, ValueError, "dimension_numbers must be like"),
    ({"dimension_numbers": ("NHWC", "HWIO", "NHHC")}, ValueError, "dimension_numbers must be like"),
    (
        {"dimension_numbers": lax.ConvDimensionNumbers(*[(0, 1, 2, 2)] * 3)},
        ValueError,
        "must name each of 4 axes once",
    ),
    ({"precision": "best"}, ValueError, "or a pair of these, got 'best'"),
    ({"implementation": "cuda"}, ValueError, "(None, 'cudnn', 'xla'), got 'cuda'"),
    ({"out_sharding": "x"}, TypeError, "out_sharding must be a NamedSharding"),
    ({"x": X * 1j, "implementation": "cudnn"}, ValueError, "cuDNN does not take complex64"),
]


@pytest.mark.parametrize("function", [jcc.conv, jcc.conv_transpose])
@pytest.mark.parametrize(("change", "kind", "message"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_bad_argument(function, change, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        jax.eval_shape(lambda: function(**({"x": X, "w": W, "bias": BIAS} | change)))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda: jcc.conv_dgrad(DY[:, 1:], W, X.shape),
            ValueError,
            "(2, 8, 8, 6), got (2, 7, 8, 6)",
        ),
        (lambda: jcc.conv_dgrad(DY, W, X), TypeError, "x_shape must be a sequence of static ints"),
        (lambda: jcc.conv_wgrad(X, DY, (3, 3, -4, 6)), ValueError, "w_shape must have no negative"),
        (lambda: jcc.conv_wgrad(X, DY, (3, 3, 2, 6)), ValueError, "w_shape must have 4 input"),
        (lambda: jcc.bias_grad(DY, feature_axis=4), ValueError, "axis of dy (2, 8, 8, 6), got 4"),
        (lambda: jcc.bias_grad(DY, feature_axis=None), TypeError, "feature_axis must be"),
        (lambda: jcc.conv_transpose(X, W, transpose_kernel=1), TypeError, "transpose_kernel must"),
        (lambda: jax.jit(lambda s: jcc.conv(X, W, strides=s))(2), TypeError, "static int"),
        (lambda: jcc.conv(X, W, out_sharding=jax.P("x")), ValueError, "a mesh with Explicit axes"),
    ],
)
def test_bad_call(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"autotune": "no"}, TypeError, "autotune must be True or False, got 'no'"),
        ({"workspace_limit": -1}, ValueError, "workspace_limit must be 0 or more bytes, got -1"),
        ({"workspace_limit": 1e6}, TypeError, "workspace_limit must be an int"),
        ({"engines": "direct"}, TypeError, "engines must be a dict"),
        ({"engines": {"forward": "direct"}}, ValueError, "got 'forward'"),
        ({"engines": {"fprop": 3}}, TypeError, "engines['fprop'] must be a name"),
    ],
)
def test_bad_option(settings, kind, message):
    with pytest.raises(kind, match=re.escape(message)), jcc.options(**settings):
        pass


def test_symbolic_shapes_are_refused_by_name():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 4"), "float32")
    with pytest.raises(ValueError, match="shape polymorphism is not supported"):
        jax.export.export(jax.jit(jcc.conv))(x, W)
