"""The numbers that the matcher works out for itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cudnn_conv._accelerate.dataflow import Dataflow
from jax_cudnn_conv._accelerate.inlining import open_jits

from ..support.cases import normal
from ..support.norms import assert_same, conv, problems_of


def constant(fn):
    jaxpr = jax.make_jaxpr(fn)(2.0)
    return Dataflow(jaxpr, jaxpr.eqns).constant(jaxpr.jaxpr.outvars[0])


KNOWN = {
    "root": lambda x: jnp.sqrt(2 / jnp.pi),
    "of_an_integer": lambda x: lax.rsqrt(lax.add(5, 2).astype(jnp.float32)),
    "powers": lambda x: jnp.power(3.0, -0.5) - jnp.square(jnp.log(2.0)) + jnp.exp(1.0) ** -2,
    "rounded_at_each_step": lambda x: jnp.bfloat16(256) + 1 + 1,
    "wrapped": lambda x: jnp.int8(100) * 2,
    "filling": lambda x: -jnp.tile(jnp.full((2, 3), 1.5).T, 2) / 4,
    "compared": lambda x: jnp.float32(3) - 1 > 0,
    "infinite": lambda x: 1 / jnp.zeros(()),
}
UNKNOWN = {
    "traced": lambda x: jnp.sqrt(x),
    "varying": lambda x: jnp.arange(2.0) * 2,
    "complex": lambda x: jnp.sqrt(jnp.complex64(-4)),
    "quotient_of_integers": lambda x: lax.div(7, 0),
    "near_an_integer": lambda x: (jnp.log(8.0) / jnp.log(2.0)).astype(jnp.int32),
}


@pytest.mark.parametrize("fn", KNOWN.values(), ids=KNOWN)
def test_it_is_what_jax_computes(fn):
    np.testing.assert_allclose(np.float64(fn(2.0)), np.float64(constant(fn)), rtol=1e-6)


@pytest.mark.parametrize("fn", UNKNOWN.values(), ids=UNKNOWN)
def test_what_is_not_one_sure_number_is_left_alone(fn):
    assert constant(fn) is None


def test_a_literal_that_an_opened_jit_casts_to_an_integer_is_known():
    jaxpr = jax.make_jaxpr(lambda: jax.jit(lambda x: x.astype(jnp.int32))(127.0))()
    (span,) = open_jits(jaxpr.jaxpr, staging=True)
    assert Dataflow(jaxpr, span.eqns).constant(jaxpr.jaxpr.outvars[0]) == 127


AROUND = {
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    "cond": lambda f: lambda x, w: lax.cond(x.sum() < 1e9, f, lambda x, w: x, x, w),
    "fori_loop": lambda f: lambda x, w: lax.fori_loop(0, 2, lambda _, x: f(x, w), x),
    "two_checkpoints": lambda f: jax.checkpoint(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", AROUND)
def test_the_arrays_of_an_opened_jit_stay_inside_what_is_around_it(gpu_lowering, name):
    @jax.jit
    def layer(x, w):
        return conv(x[:, np.array([3, 0, 2, 1])], w) + np.arange(4, dtype=np.float32)

    def fn(x, w):
        return AROUND[name](lambda x, w: jnp.tanh(layer(x, w)))(x, w)

    args = normal(0, 2, 4, 4, 4), normal(1, 3, 3, 4, 4, scale=0.3)
    assert [step.kind for step in problems_of(fn, *args)[0].epilogue] == ["add", "tanh"]
    assert_same(fn, *args)
