"""What stopped each layer's fusion. `plan` gives the rows of `explain` without compiling."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.nn import relu

import jax_cudnn_conv as jcc

from ..accelerate.test_accelerate import BIAS, W, X, conv


@jax.custom_jvp
def spike(x):
    return jnp.sign(x)


spike.defjvps(lambda dot, *_: dot)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, dy: (jnp.clip(dy, -1, 1),))

# What follows the convolution, given its result and its input. Then words of the cause and advice.
STOPS = {
    "nothing": (lambda y, x: relu(y), None, None),
    "skip": (lambda y, x: conv(z := relu(y), W) * 2 + jnp.sin(z), None, None),
    "unknown": (lambda y, x: jnp.sin(y), "sin at test_stops.py:", None),
    "expression": (lambda y, x: y * jnp.cos(y), "begins with cos at", None),
    "subtracted": (lambda y, x: BIAS - y, "sub at", "addition"),
    "gate": (lambda y, x: y * x, "no bias, scale or residual", None),
    "by_position": (lambda y, x: y + x[:1], "(1, 7, 6, 8)", None),
    "other_dtype": (lambda y, x: y.astype("float16") * 3, "is in float16", "in float32"),
    "mask": (lambda y, x: jnp.where(x > 0, y, 0), "A where", None),
    "jvp_rule": (lambda y, x: spike(y), "spike at", "jax.nn"),
    "vjp_rule": (lambda y, x: relu(clipped(y)), "rule of its own", "jax.nn"),
    "name": (lambda y, x: relu(checkpoint_name(y, "y")), "checkpoint_name", "Move it"),
    "barrier": (lambda y, x: relu(lax.optimization_barrier(y)), "optimization_barrier", "Move it"),
    "returned": (lambda y, x: (relu(y), y), "also is returned", "only the value after"),
    "read_twice": (lambda y, x: (relu(y), y[0]), "also goes to slice", "only the value after"),
    "full": (lambda y, x: relu(((y * 2 + 1) * 3 + 1) * 4 + 1), "the 6 steps", "Combine"),
    "free_in_xla": (lambda y, x: jax.nn.silu(y).sum(), "silu after it is left to XLA", None),
    "statistics": (lambda y, x: y - y.mean((1, 2), keepdims=True), "statistics", None),
}


@pytest.mark.parametrize(("after", "cause", "advice"), STOPS.values(), ids=STOPS)
def test_the_cause_and_the_advice(after, cause, advice):
    row = jcc.plan("H100", jcc.accelerate(lambda x, w: after(conv(x, w), x)), X, W)[0]
    for found, expected in ((row.stopped, cause), (row.advice, advice)):
        assert found is None if expected is None else expected in found


def test_grad_inside_is_named_and_following_the_advice_fuses_more():
    def loss(w):
        return conv(relu(conv(X, w) + BIAS), w).sum()

    inside = jcc.plan("H100", jcc.accelerate(jax.value_and_grad(loss)), W)
    outside = jcc.plan("H100", jax.value_and_grad(jcc.accelerate(loss)), W)
    assert (inside[0].fused, outside[0].fused) == (("bias",), ("bias", "relu"))
    assert "Put grad outside" in inside[0].advice
    assert not any(row.stopped for row in outside)


def test_it_is_said_once_for_both_passes():
    step = jax.grad(jcc.accelerate(lambda w: jnp.sin(conv(X, w)).sum()))
    forward, backward = jcc.plan("H100", step, W)
    assert forward.stopped and not backward.stopped


def test_a_step_that_the_lowering_leaves_to_xla():
    (row,) = jcc.plan("H100", jcc.conv, X, W, BIAS, input_activation="silu")
    assert (row.fused, row.engine) == (("bias",), "cudnn")
    assert "XLA runs input_silu" in row.stopped
