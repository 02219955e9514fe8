"""Flax nnx, whose modules change in place."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..api.test_general import FLAX_SETTINGS
from ..support.cases import assert_trees_close, normal
from ..support.recipes import check_recipe
from .test_accelerate import X, exact  # noqa: F401
from .test_libraries import Library, check_block, every_block

# nnx imports JAX's private names, so a new JAX can break it. `.ci/run` also runs this file alone,
# on a JAX that nnx works with.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.mark.usefixtures("exact")
def test_the_recipe(gpu_lowering):
    check_recipe("nnx")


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


# A variable, and what a call does to it.
UPDATES = {
    "filled": (lambda: nnx.Cache(None), lambda v, x: v.set_value(x)),
    "emptied": (lambda: nnx.Cache(jnp.ones(2)), lambda v, x: v.set_value(None)),
    "lengthened": (
        lambda: nnx.Cache((jnp.ones(2),)),
        lambda v, x: v.set_value((*v.get_value(), x)),
    ),
    "shortened": (
        lambda: nnx.Cache((jnp.ones(2),) * 3),
        lambda v, x: v.set_value(v.get_value()[:-1]),
    ),
    "key_renamed": (lambda: nnx.Cache({"a": 1}), lambda v, x: v.set_value({"b": 1})),
    "list_in_place": (lambda: nnx.Cache([]), lambda v, x: v.get_raw_value().append(x)),
    "python_number": (lambda: nnx.Cache(0), lambda v, x: v.set_value(v.get_value() + 1)),
    "ref": (lambda: nnx.Cache(jnp.ones(2), ref=True), lambda v, x: v.__setitem__(..., v[...] + x)),
}


@pytest.mark.filterwarnings("ignore:.*found no convolution")
@pytest.mark.parametrize(("first", "update"), UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("run", [jcc.accelerate, lambda fn: partial(jcc.explain, fn)])
def test_any_update_of_a_variable_is_kept(run, first, update):
    def values(fn):
        model = nnx.Dict(cache=first())
        for x in (jnp.arange(2.0), jnp.full(2, 5.0)):
            fn(model, x)
        raw = model.cache.get_raw_value()
        return type(raw), jax.tree.map(
            lambda leaf: np.asarray(leaf).tolist(), model.cache.get_value()
        )

    def fn(model, x):
        update(model.cache, x)

    assert values(run(fn)) == values(fn)


def test_a_model_from_outside_jit_is_not_given_tracers():
    model = Stateful()
    with pytest.raises(Exception, match="trace level"):
        jax.jit(lambda x: jcc.accelerate(loss)(model, x))(X)
    assert not model.norm.mean[...].any()


def test_explain_leaves_a_model_of_shapes_as_it_is():
    model = nnx.eval_shape(Stateful)
    assert len(jcc.explain(loss, model, X)) == 1
    assert isinstance(model.norm.mean.get_value(), jax.ShapeDtypeStruct)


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
