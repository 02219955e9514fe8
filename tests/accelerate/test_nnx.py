"""Flax nnx, whose modules change in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..api.test_general import FLAX_SETTINGS
from ..support.cases import assert_trees_close, normal
from .test_accelerate import X, exact  # noqa: F401
from .test_libraries import Library, check_block, every_block

# nnx imports JAX's private names, so a new JAX can break it. `.ci/run` also runs this file alone,
# on a JAX that nnx works with.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(8, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.same_norm = self.norm

    def __call__(self, x):
        return self.dropout(self.same_norm(self.dropout(self.norm(self.conv(x)))))


def numbers(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))


def loss(model, x):
    return (model(x) * X).sum()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda route: route(loss),
        lambda route: nnx.jit(nnx.value_and_grad(route(loss))),
        lambda route: route(nnx.jit(nnx.value_and_grad(loss))),
    ],
    ids=["eager", "inside", "outside"],
)
@pytest.mark.usefixtures("exact")
def test_state_updates_are_kept(wrap):
    models, steps = (Stateful(), Stateful()), (wrap(jcc.accelerate), wrap(lambda fn: fn))
    for _ in range(2):
        found, expected = (jax.tree.leaves(step(m, X)) for step, m in zip(steps, models))
        np.testing.assert_allclose(
            *(np.concatenate([np.ravel(v) for v in r]) for r in (found, expected)), atol=1e-3
        )
    assert_trees_close(*map(numbers, models))
    assert models[0].norm.mean[...].any()


@pytest.mark.usefixtures("exact")
def test_changes_that_cannot_be_kept_are_refused():
    model = Stateful()
    with pytest.raises(ValueError, match="that change would be lost"):
        jcc.accelerate(lambda model: setattr(model, "extra", nnx.Param(X)))(model)
    with pytest.raises(Exception, match="trace level"):
        jcc.accelerate(model)(X)


def test_explain_runs_the_function_once():
    model = Stateful()
    assert len(jcc.explain(lambda model, x: model(x), model, X)) == 1
    assert model.dropout.rngs.count[...] == 2


@pytest.mark.parametrize("settings", FLAX_SETTINGS)
def test_its_conv_takes_conv_general_dilated(backend, settings):
    x, results = normal(0, 2, 9, 9, 8), []
    for function in (jcc.conv_general_dilated, lax.conv_general_dilated):
        module = nnx.Conv(8, 12, conv_general_dilated=function, rngs=nnx.Rngs(0), **settings)
        results.append(jax.tree.leaves(nnx.value_and_grad(lambda m: jnp.sum(m(x) ** 2))(module)))
    assert_trees_close(*results)


def nnx_library(dtype):
    def build(key):
        return nnx.Conv(4, 4, (3, 3), dtype=dtype, rngs=nnx.Rngs(key))

    graph = nnx.graphdef(nnx.eval_shape(lambda: build(0)))
    return Library(lambda key: nnx.state(build(key)), lambda p, x: nnx.merge(graph, p)(x))


@every_block
@pytest.mark.usefixtures("exact")
def test_steps_are_found(block):
    check_block(nnx_library, block)
