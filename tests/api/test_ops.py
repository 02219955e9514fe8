"""The public operations against the float64 reference and against lax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..support import reference_steps
from ..support.cases import DTYPES, Case, assert_close, normal

NHWC = ("NHWC", "HWIO", "NHWC")
DENSE = Case((3, 10, 9, 16), (3, 3), 24)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", reference_steps.ACTIVATIONS)
def test_each_activation_and_dtype(backend, activation, dtype):
    DENSE.but(activation=activation, dtype=dtype).check()


def test_conv_bias_sigmoid_and_its_gradient(backend):
    x, w, bias, dy = DENSE.inputs()

    def loss(x, w, bias):
        return jcc.conv_bias_sigmoid(x, w, bias, precision="highest").sum()

    _, *expected = DENSE.expected(x, w, bias, np.ones_like(dy))
    for found, want in zip(jax.jit(jax.grad(loss, (0, 1, 2)))(x, w, bias), expected):
        assert_close(found, want)


@pytest.mark.parametrize("layout", [None, ("NCHW", "OIHW", "NCHW"), ("HCNW", "IHWO", "WNHC")])
def test_the_three_gradients_are_lax_s_vjp(backend, layout):
    specs = layout or NHWC
    sizes = {"N": 2, "C": 6, "H": 9, "W": 8}, {"I": 3, "O": 10, "H": 3, "W": 2}
    x, w = (normal(i, *(sizes[i][axis] for axis in specs[i])) for i in range(2))
    shared = {"padding": ((1, 2), (0, 1)), "precision": "highest"}
    forward = partial(
        lax.conv_general_dilated,
        window_strides=(2, 1),
        rhs_dilation=(1, 2),
        dimension_numbers=specs,
        feature_group_count=2,
        **shared,
    )
    y, pullback = jax.vjp(forward, x, w)
    dy = normal(2, *y.shape)
    dx, dw = pullback(dy)
    ours = {
        "strides": (2, 1),
        "dilation": (1, 2),
        "groups": 2,
        "dimension_numbers": layout,
    } | shared
    assert_close(jcc.conv(x, w, **ours), y)
    assert_close(jcc.conv_dgrad(dy, w, x.shape, **ours), dx)
    assert_close(jcc.conv_wgrad(x, dy, w.shape, **ours), dw)
    axis = specs[2].index("C")
    assert_close(jcc.bias_grad(dy, feature_axis=axis), np.moveaxis(dy, axis, -1).sum((0, 1, 2)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7,), (5, 1), (1001, 3), (3, 77, 5, 36), (9, 4100), (70000, 8)])
def test_bias_grad(backend, shape, dtype):
    dy = normal(0, *shape, dtype=dtype)
    rows = np.asarray(dy, np.float64).reshape(-1, shape[-1])
    with jax.enable_x64(dtype == "float64"):
        assert_close(jcc.bias_grad(dy), rows.sum(0), dtype, scale=len(rows) ** 0.5)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (2, ((2, 2), (2, 2))),
        ((1, 0), ((1, 1), (0, 0))),
        ([[1, 2], 0], ((1, 2), (0, 0))),
        (np.array([[0, 1], [2, 1]]), ((0, 1), (2, 1))),
        ("valid", ((0, 0), (0, 0))),
    ],
)
def test_forms_of_padding(given, meant):
    x, w, bias, dy = DENSE.but(padding=meant).inputs()
    found = DENSE.but(padding=given).layer(x, w, bias)
    assert_close(found, DENSE.but(padding=meant).expected(x, w, bias, dy)[0])


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize(
    ("window", "strides", "dilation", "padding", "consistent"),
    [
        ((3, 4), (2, 2), (1, 1), "SAME", False),
        ((2, 1), (3, 2), (1, 1), "SAME", False),
        ((2, 3), (3, 2), (1, 2), "VALID", False),
        ((3, 3), (2, 1), (2, 1), ((1, 5), (0, 2)), False),
        ((3, 3), (2, 3), (1, 1), ((1, 0), (2, 1)), True),
    ],
)
def test_conv_transpose_is_lax_s(
    backend, window, strides, dilation, padding, consistent, transpose_kernel
):
    x, bias = normal(0, 2, 5, 4, 8), normal(1, 6)
    w = normal(2, *window, *((6, 8) if transpose_kernel else (8, 6)))
    shared = {
        "strides": strides,
        "padding": padding,
        "transpose_kernel": transpose_kernel,
        "use_consistent_padding": consistent,
        "precision": "highest",
    }
    expected = jnp.tanh(lax.conv_transpose(x, w, rhs_dilation=dilation, **shared) + bias)
    found = jcc.conv_transpose(x, w, bias, activation="tanh", dilation=dilation, **shared)
    assert_close(found, expected)


def test_grouped_conv_transpose_is_one_for_each_group(backend):
    x, w = normal(0, 2, 7, 6), normal(1, 3, 2, 12)
    parts = [
        lax.conv_transpose(xs, ws, (2,), "SAME", precision="highest")
        for xs, ws in zip(np.split(x, 3, -1), np.split(w, 3, -1))
    ]
    found = jcc.conv_transpose(x, w, strides=2, groups=3, precision="highest")
    assert_close(found, np.concatenate(parts, -1))


def test_mixed_dtypes_promote_and_gradients_keep_theirs(backend):
    x, w, bias, dy = DENSE.inputs()
    x, w = x.astype(jnp.bfloat16), w.astype(jnp.float16)
    found = DENSE.step(x, w, bias, dy)
    assert [value.dtype.name for value in found] == ["float32", "bfloat16", "float16", "float32"]
    for value, want in zip(found, DENSE.expected(x, w, bias, dy)):
        assert_close(value, want, value.dtype.name)


@pytest.mark.parametrize(
    "name", [name for name in (*reference_steps.ACTIVATIONS, "swish") if hasattr(jax.nn, name)]
)
def test_jax_functions_are_fused_like_their_names(name):
    x, w, bias, _ = DENSE.inputs()
    rows = jcc.explain(partial(jcc.conv, activation=getattr(jax.nn, name)), x, w, bias)
    expected = {"identity": (), "swish": ("silu",)}.get(name, (name,))
    assert rows[0].fused == ("bias", *expected)


def test_any_other_function_is_applied_afterwards(backend):
    x, w, bias, _ = DENSE.inputs()
    found = DENSE.but(activation=lambda z: jnp.logaddexp(z, 0)).layer(x, w, bias)
    assert_close(found, np.logaddexp(DENSE.preactivation(x, w, bias), 0))


def test_complex_data_with_real_weights(backend):
    x, w, bias, _ = DENSE.inputs()
    found = jcc.conv(x * 1j, w, bias, precision="highest")
    assert_close(found.imag, DENSE.preactivation(x, w, None))
    assert_close(found.real, np.broadcast_to(bias, found.shape))


def test_integers_run_in_lax():
    with jax.default_device(jax.devices("cpu")[0]):
        x, w = np.arange(5, dtype=np.int32).reshape(1, 5, 1), np.array([[[1]], [[-2]]], np.int32)
        found = jcc.conv(x, w, np.array([4], np.int32), activation="relu", padding="VALID")
    assert found.dtype == jnp.int32
    assert found.ravel().tolist() == [2, 1, 0, 0]


@pytest.mark.ampere
@pytest.mark.parametrize(
    "case", [DENSE, Case((2, 9, 8, 8), (3, 3), 8, groups=8), Case((2, 30, 3), (5,), 16, 2)]
)
@pytest.mark.parametrize("implementation", ["xla", "cudnn"])
def test_each_implementation(backend, case, implementation):
    case = case.but(implementation=implementation, dtype="bfloat16")
    if (backend, implementation) == ("lax", "cudnn"):
        with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
            case.check()
    else:
        case.check()
