"""Users' derivative rules are kept, and the convolutions in them are routed."""

import json
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..support import norms
from ..support.cases import assert_trees_close, normal
from ..support.platforms import cuda_calls, cuda_text, problems_in
from .test_accelerate import BIAS, NESTED, W, X, conv, exact, layer  # noqa: F401
from .test_steps import assert_same, steps

pytestmark = pytest.mark.usefixtures("exact")


def with_straight_jvp(function):
    ruled = jax.custom_jvp(function)
    ruled.defjvp(lambda primals, tangents: (ruled(*primals), tangents[0]))
    return ruled


def with_straight_vjp(function):
    ruled = jax.custom_vjp(function)
    ruled.defvjp(lambda z: (function(z), None), lambda _, dy: (dy,))
    return ruled


@pytest.mark.parametrize("ruled", [with_straight_jvp, with_straight_vjp])
@pytest.mark.parametrize("body", [jax.nn.relu.fun, jax.nn.relu6.fun, jax.nn.relu, jax.nn.silu])
def test_a_known_activation_under_another_rule_is_not_fused(ruled, body):
    def fn(x, w):
        return ruled(body)(conv(ruled(body)(x), w))

    assert steps(fn, X, W) == ""
    assert_same(fn, X, W)


def test_a_stopped_gradient_stays_stopped():
    def fn(x, w, bias):
        z = conv(x, w) + lax.stop_gradient(bias)
        return z * lax.stop_gradient(jax.nn.sigmoid(z))

    assert steps(fn, X, W, BIAS) == "bias"
    assert_same(fn, X, W, BIAS)


LINEAR = {
    "bias": lambda x, r, b: conv(x, W) + b,
    "residual": lambda x, r, b: conv(x, W) * BIAS - b + r,
    "two": lambda x, r, b: conv(x, W) + conv(r, W) / 2 + b,
    "constant_convolution": lambda x, r, b: conv(X, W) * b + x + r,
    "in_the_weights": lambda x, r, b: conv(X, W * b) + x + r,
}


@pytest.mark.parametrize("fn", LINEAR.values(), ids=LINEAR)
def test_what_is_linear_can_be_transposed(fn):
    args = X, -X[::-1], BIAS
    found, expected = (jax.linear_transpose(f, *args)(X) for f in (jcc.accelerate(fn), fn))
    assert_trees_close(found, expected)
    ruled = jax.custom_jvp(fn)
    ruled.defjvp(lambda primals, tangents: (ruled(*primals), fn(*tangents)))
    assert_same(ruled, *args)


def fixed_point(x, w, bias):
    def solve(residual, y):
        return lax.fori_loop(0, 3, lambda _, y: y - residual(y), y)

    def solve_tangent(linear, y):
        return 2 * y - linear(y)

    return lax.custom_root(lambda y: y - layer(y, w, bias) / 8 - x, x, solve, solve_tangent)


def linear_solve(x, w, bias):
    def solve(matvec, y):
        return 2 * y - matvec(y)

    return lax.custom_linear_solve(lambda y: y + conv(y, w) / 8, x + bias, solve, solve)


def only_backward(x, w, bias):
    blurred = jax.custom_vjp(lambda x, w: x)
    blurred.defvjp(lambda x, w: (x, w), lambda w, dy: (conv(dy, w), None))
    return blurred(x + bias, w)


def only_tangent(x, w, bias):
    blurred = jax.custom_jvp(lambda x, w: x)
    blurred.defjvp(lambda primals, tangents: (primals[0], conv(tangents[0], primals[1])))
    return blurred(x + bias, w)


def as_custom_gradient(x, w, bias):
    return jax.custom_gradient(lambda x: (x, lambda dy: conv(dy, W)))(x + bias)


def mapped(fn):
    return lambda x, w, bias: jax.vmap(fn, (0, None, None))(x[:, None], w, bias)


@contextmanager
def switched_on(flag):
    """JAX's next implementation of a transformation, where it has one."""
    steps(layer, X, W, BIAS)  # Activations are traced once, and later tests need today's form.
    before = getattr(jax.config, flag, True)
    if not before:
        jax.config.update(flag, True)
    try:
        yield
    finally:
        if not before:
            jax.config.update(flag, False)


HIDDEN = {
    "custom_root": ("", fixed_point),
    "mapped_custom_root": ("", mapped(fixed_point)),
    "custom_root_in_a_jit": ("", jax.jit(fixed_point)),
    "custom_linear_solve": ("", linear_solve),
    "custom_vjp": ("", NESTED["custom_vjp"]),
    "only_backward": ("", only_backward),
    "only_backward_in_a_checkpoint": ("", jax.checkpoint(only_backward)),
    "only_tangent": ("", only_tangent),
    "custom_gradient": ("", as_custom_gradient),
    "remat3": ("jax_remat3", lambda *args: jax.checkpoint(layer)(*args)),
    "mapped_remat3": ("jax_remat3", mapped(lambda *args: jax.checkpoint(layer)(*args))),
    "custom_vjp3": ("jax_custom_vjp3", only_backward),
    "custom_jvp3": ("jax_custom_jvp3", only_tangent),
}


def gradient(fn):
    return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2))


@pytest.mark.parametrize(("flag", "fn"), HIDDEN.values(), ids=HIDDEN)
def test_hidden_convolutions_are_routed(flag, fn):
    with switched_on(flag):
        assert "convolution" in cuda_calls(gradient(fn), X, W, BIAS)
        for fast in (jcc.accelerate(fn), gradient(jcc.accelerate(fn))):
            assert "convolution" not in cuda_calls(fast, X, W, BIAS)
        assert_same(fn, X, W, BIAS)


@pytest.mark.parametrize(("flag", "fn"), HIDDEN.values(), ids=HIDDEN)
def test_options_hold_in_rules_that_run_after_their_block(flag, fn):
    def deterministic(*args):
        with jcc.options(deterministic=True):
            return jcc.accelerate(fn)(*args)

    with switched_on(flag):
        problems = map(json.loads, problems_in(cuda_text(gradient(deterministic), X, W, BIAS)))
    # A bias's gradient has one engine, and so takes no options.
    assert {p.get("deterministic") for p in problems if p["op"] != "bias_grad"} == {True}


@pytest.mark.parametrize("nesting", ["scan", "cond", "checkpoint"])
def test_a_rule_may_take_its_tangents_through_control_flow(gpu_lowering, nesting):
    def block(x, w):
        return x + norms.conv(x, w) * norms.conv(x, 2 * w)

    nested = {
        "scan": lambda x, w: lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
        "cond": lambda x, w: lax.cond(x[0, 0, 0, 0] < 99, block, lambda x, w: x, x, w),
        "checkpoint": jax.checkpoint(block),
    }[nesting]
    ruled = jax.custom_jvp(nested)
    ruled.defjvp(lambda primals, tangents: jax.jvp(nested, primals, tangents))
    norms.assert_same(ruled, normal(0, 2, 4, 4, 4), normal(1, 3, 3, 4, 4, scale=0.05))
