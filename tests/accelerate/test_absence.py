"""The warning for a function that holds no convolution. Any other would fail a test here."""

from functools import partial

import jax
import pytest

import jax_cudnn_conv as jcc

from .test_accelerate import BIAS, W, X, conv
from .test_rules import fixed_point


def test_it_is_given_once_and_points_at_the_function():
    def error(x, power):
        return jax.nn.softplus(x) ** power

    with pytest.warns(UserWarning, match="no convolution in .*error") as caught:
        for power in (1, 2):
            jax.eval_shape(jcc.accelerate(partial(error, power=power)), X)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, error.__code__.co_firstlineno)]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jcc.conv(x, W, activation="relu"),
        lambda x: jcc.accelerate(conv)(x, W),
        lambda x: jax.lax.map(jax.checkpoint(lambda x: conv(x, W)), x[None]),
        lambda x: fixed_point(x, W, BIAS),
    ],
    ids=["ours", "accelerated", "nested", "custom_root"],
)
def test_any_convolution_counts(fn, recwarn):
    jax.eval_shape(jcc.accelerate(fn), X)
    assert not recwarn.list
