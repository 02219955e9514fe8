"""`conv_general_dilated` against lax's."""

import inspect
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..support.cases import assert_close, assert_trees_close, normal
from ..support.platforms import cuda_calls

NHWC = ("NHWC", "HWIO", "NHWC")
SWAPPED = ("CHWN", "IHWO", "HWNC")
PADS = ((1, 2), (2, 0))

# lhs, rhs, the keywords, and the call that it should become.
FORMS = {
    "defaults": ((2, 4, 7, 6), (5, 4, 3, 2), {"padding": "SAME_LOWER"}, "fprop"),
    "grouped": (
        (2, 4, 7, 6),
        (6, 2, 3, 2),
        {"feature_group_count": 2, "rhs_dilation": (2, 1)},
        "fprop",
    ),
    "batch_groups": ((6, 4, 7, 6), (9, 4, 3, 2), {"batch_group_count": 3}, "fprop"),
    "upsampled": ((2, 4, 5, 6), (5, 4, 3, 2), {"lhs_dilation": (2, 3)}, "dgrad"),
    "upsampled_groups": (
        (2, 5, 6, 6),
        (3, 2, 2, 12),
        {"lhs_dilation": (2, 1), "feature_group_count": 3, "dimension_numbers": NHWC},
        "dgrad",
    ),
    "upsampled_batch_groups": (
        (4, 3, 5, 6),
        (6, 3, 3, 2),
        {"lhs_dilation": (2, 2), "batch_group_count": 2},
        "dgrad",
    ),
    "upsampled_and_strided": (
        (2, 4, 5, 6),
        (5, 4, 3, 2),
        {"lhs_dilation": (2, 3), "window_strides": (3, 2)},
        "fprop",
    ),
    "swapped": (
        (3, 7, 8, 4),
        (3, 4, 4, 5),
        {"dimension_numbers": SWAPPED, "rhs_dilation": (2, 2)},
        "wgrad",
    ),
    "swapped_groups": (
        (3, 7, 8, 4),
        (3, 8, 8, 6),
        {"dimension_numbers": SWAPPED, "batch_group_count": 2},
        "wgrad",
    ),
    "swapped_upsampled": (
        (3, 4, 5, 4),
        (3, 8, 8, 6),
        {
            "dimension_numbers": SWAPPED,
            "lhs_dilation": (2, 2),
            "batch_group_count": 2,
            "window_strides": (1, 2),
        },
        "wgrad",
    ),
    "swapped_examples": (
        (6, 7, 8, 4),
        (2, 8, 8, 15),
        {"dimension_numbers": SWAPPED, "feature_group_count": 3},
        "wgrad",
    ),
}


def both(**keywords):
    keywords = {"window_strides": (1, 1), "padding": PADS, "precision": "highest"} | keywords
    return [partial(f, **keywords) for f in (jcc.conv_general_dilated, lax.conv_general_dilated)]


def test_the_signature_is_lax_s():
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(jcc.conv_general_dilated) == described(lax.conv_general_dilated)


@pytest.mark.parametrize(("lhs", "rhs", "keywords", "op"), FORMS.values(), ids=FORMS)
def test_form(backend, lhs, rhs, keywords, op):
    ours, theirs = both(**keywords)
    lhs, rhs = normal(0, *lhs), normal(1, *rhs)
    assert cuda_calls(ours, lhs, rhs) == {op: 1}

    def step(function):
        y, pullback = jax.vjp(function, lhs, rhs)
        return y, pullback(normal(2, *y.shape))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = step(theirs)
    assert_trees_close(step(ours), expected)


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("bfloat16", None), ("bfloat16", "float32"), ("float16", "bfloat16")]
)
def test_preferred_element_type(backend, dtype, preferred):
    lhs, rhs = normal(0, 2, 8, 7, 6, dtype=dtype), normal(1, 8, 8, 3, 2, dtype=dtype)
    found = both(preferred_element_type=preferred)[0](lhs, rhs)
    assert found.dtype == (preferred or dtype)
    assert_close(found, both()[1](np.float32(lhs), np.float32(rhs)), found.dtype.name)


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((1, 2, 4, 4), "int8", "cuDNN does not take int8"),
        ((1, 2, 4, 4), "int16", "cuDNN does not take int16"),
        ((1, 2, 3, 3, 3, 3), "float32", "1 to 3 spatial axes, not 4"),
        ((1, 2), "float32", "1 to 3 spatial axes, not 0"),
    ],
)
def test_what_cudnn_cannot_take_runs_in_lax_and_explain_says_so(shape, dtype, reason):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    ours, theirs = both(window_strides=(1,) * (len(shape) - 2), padding="VALID")
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(ours(x, x), theirs(x, x), strict=True)
        (row,) = jcc.explain(ours, x, x)
    assert reason in row.reason


def test_mixed_dtypes_are_refused_as_in_lax():
    with pytest.raises(TypeError, match="same dtypes"):
        both()[0](jnp.ones((1, 2, 4, 4), "float16"), jnp.ones((1, 2, 2, 2)))


FLAX_SETTINGS = [
    {"kernel_size": (3, 3), "precision": "highest"} | settings
    for settings in (
        {"strides": 2},
        {"feature_group_count": 4},
        {"input_dilation": 2, "padding": 1},
    )
]


@pytest.mark.parametrize("settings", FLAX_SETTINGS)
def test_flax_linen_takes_it(backend, settings):
    x, results = normal(0, 2, 9, 9, 8), []
    for function in (jcc.conv_general_dilated, lax.conv_general_dilated):
        linen = nn.Conv(12, conv_general_dilated=function, **settings)
        variables = linen.init(jax.random.key(0), x)
        results.append(
            jax.value_and_grad(lambda v, m=linen: jnp.sum(m.apply(v, x) ** 2))(variables)
        )
    assert_trees_close(*results)
