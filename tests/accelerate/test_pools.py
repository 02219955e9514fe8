"""Pooling gives lax's values and gradients to the bit, ties included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..support.cards import equations
from ..support.cases import normal
from ..support.norms import conv

# The spatial shape, and the window, strides and padding.
POOLS = {
    "halving": ((6, 8), (2, 2), (2, 2), "VALID"),
    "with_a_remainder": ((7, 5), (2, 2), (2, 2), "VALID"),
    "overlapping": ((8, 7), (3, 3), (2, 2), "SAME"),
    "padded_on_both_sides": ((8, 6), (3, 3), (2, 2), ((1, 1), (2, 1))),
    "with_gaps": ((11,), (2,), (3,), "SAME"),
    "volume": ((3, 4, 5), (1, 2, 3), (1, 2, 2), "SAME"),
}


def pooled_copy(window, strides, padding, reduction=(-jnp.inf, lax.max)):
    padding = padding if isinstance(padding, str) else ((0, 0), *padding, (0, 0))

    def fn(x):
        y = conv(x, jnp.eye(x.shape[-1]).reshape(*[1] * len(window), *x.shape[-1:] * 2))
        return lax.reduce_window(y, *reduction, (1, *window, 1), (1, *strides, 1), padding)

    return fn


def few_values(seed, *shape, dtype="float32"):
    """Small whole numbers: many are equal, and their sums are exact."""
    return np.round(normal(seed, *shape)).astype(jnp.dtype(dtype))


def scatters(fn, x):
    found = equations(jax.make_jaxpr(jax.grad(lambda x: jcc.accelerate(fn)(x).sum()))(x).jaxpr)
    return any(eqn.primitive.name == "select_and_scatter_add" for eqn in found)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", POOLS)
def test_ties_go_where_lax_sends_them(name, dtype):
    size, *pool = POOLS[name]
    fn, x = pooled_copy(*pool), few_values(0, 2, *size, 3, dtype=dtype)

    def results(fn):
        y, pullback = jax.vjp(fn, x)
        return fn(x), y, *pullback(few_values(1, *y.shape, dtype=dtype))

    assert not scatters(fn, x)
    found, expected = (jax.jit(results, static_argnums=0)(f) for f in (jcc.accelerate(fn), fn))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", POOLS)
def test_the_gradient_of_a_sum_runs_no_window(name):
    size, *pool = POOLS[name]
    fn, x = pooled_copy(*pool, (0.0, lax.add)), few_values(0, 2, *size, 3)

    def results(fn):
        y, pullback = jax.vjp(fn, x)
        dy = few_values(1, *y.shape)
        return y, *pullback(dy), *jax.linear_transpose(fn, x)(dy), jax.jvp(fn, (x,), (x**2,))[1]

    gradient = jax.jit(jax.grad(lambda x: jcc.accelerate(fn)(x).sum()))
    assert "reduce_window" not in gradient.lower(x).as_text()
    found, expected = (jax.jit(results, static_argnums=0)(f) for f in (jcc.accelerate(fn), fn))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_forward_mode_and_second_derivatives():
    size, *pool = POOLS["overlapping"]
    fn, (x, dot) = pooled_copy(*pool), few_values(0, 2, 3, 2, *size, 3)

    def results(fn):
        gradient = jax.vmap(jax.grad(lambda x: (fn(x) ** 3).sum()))
        twice = jax.grad(lambda x: jnp.vdot(gradient(x), dot))(x)
        return jax.jvp(fn, (x[0],), (dot[0],))[1], twice

    found, expected = (jax.jit(results, static_argnums=0)(f) for f in (jcc.accelerate(fn), fn))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_backward_pass_keeps_a_byte_for_each_window():
    size, *pool = POOLS["overlapping"]
    fn, x = jcc.accelerate(pooled_copy(*pool)), few_values(0, 2, *size, 3)
    y, pullback = jax.eval_shape(lambda x: jax.vjp(fn, x), x)
    kept = [(leaf.size, leaf.dtype) for leaf in jax.tree.leaves(pullback) if leaf.size >= y.size]
    assert kept == [(y.size, jnp.int8)]


def test_a_window_that_overlaps_many_stays_in_lax():
    assert scatters(pooled_copy((3, 3), (1, 1), "SAME"), few_values(0, 2, 6, 6, 3))
