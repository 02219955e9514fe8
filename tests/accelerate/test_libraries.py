"""The recipes work, and each kind of step is found around the layers of Flax and Equinox."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import relu

from jax_cudnn_conv._model.kinds import ACTIVATIONS

from ..support.cases import normal
from ..support.norms import problems_of
from ..support.recipes import check_recipe
from .test_accelerate import KEY, exact  # noqa: F401
from .test_steps import BF16, F32, X, assert_same, steps

pytestmark = pytest.mark.usefixtures("exact")


@pytest.mark.parametrize("library", ["linen", "Haiku", "Equinox"])
def test_the_recipe(gpu_lowering, library):
    with jax.default_prng_impl("unsafe_rbg"):  # The quickest to compile.
        check_recipe(library)


class Library(NamedTuple):
    init: Callable
    apply: Callable  # To one sample, with float32 parameters.
    by_channel: Callable = lambda values: values


def linen(dtype, **settings):
    layer = nn.Conv(4, (3, 3), dtype=dtype, **settings)
    return Library(lambda key: layer.init(key, X[0]), layer.apply)


def equinox(dtype):
    return Library(
        lambda key: eqx.nn.Conv2d(4, 4, 3, padding=1, key=key),
        lambda layer, x: jax.tree.map(lambda leaf: leaf.astype(dtype), layer)(x),
        lambda values: values[:, None, None],
    )


def around(kind):
    row = ACTIVATIONS[kind]
    if row.operand_gradient:
        return lambda f, x, c, s: row.function(f(x), c), f"bias {kind}"
    function = partial(row.function, **{row.constant[0]: 0.3} if row.constant else {})
    return lambda f, x, c, s: function(f(function(x))), f"input_{kind} bias {kind}"


# Of the layer, a sample, values for each channel, and values that differ by sample too.
BLOCKS = {
    "residual_first": (lambda f, x, c, s: relu(f(x) + x), "bias residual relu"),
    "residual_last": (lambda f, x, c, s: x + relu(f(x)), "bias relu residual"),
    "bias_by_sample": (lambda f, x, c, s: relu(f(x) + s), "bias bias relu"),
    "scale_by_channel": (lambda f, x, c, s: x + c * f(x), "bias scale residual"),
    "scale_by_sample": (lambda f, x, c, s: f(x) * (1 + s) + s, "bias scale bias"),
    "jits": (
        lambda f, x, c, s: jax.jit(lambda z: relu(z * c + x))(jax.jit(f)(relu(x))),
        "input_relu bias scale residual relu",
    ),
    "casts": (
        lambda f, x, c, s: relu(f(x).astype(F32) + x.astype(F32)).astype(x.dtype),
        "bias residual relu",
    ),
    "transposes": (lambda f, x, c, s: relu(f(x).T + x.T).T, "bias residual relu"),
    **{kind: around(kind) for kind in ACTIVATIONS},
}
every_block = pytest.mark.parametrize("block", BLOCKS)


def network(library, body, dtype, copies):
    """A function and its arguments. With `copies`, each has its own of every argument."""

    def one(params, x, c, s):
        c, s = (library.by_channel(values.astype(dtype)) for values in (c, s))
        return body(partial(library.apply, params), x, c, s)

    def drawn(*shape, **keywords):
        return normal([*shape, len(shape)], *copies, *shape, **keywords)

    params = jax.tree.map(lambda p: drawn(*p.shape, scale=0.2), jax.eval_shape(library.init, KEY))
    fn = jax.vmap(one, (None, 0, None, 0))
    args = params, drawn(*X.shape, dtype=dtype), 1 + drawn(4, scale=0.2), drawn(4, 4)
    return jax.vmap(fn) if copies else fn, *args


def check_block(library, block):
    body, expected = BLOCKS[block]
    for dtype in (F32, BF16):
        for copies in ((), (2,)):
            assert steps(*network(library(dtype), body, dtype, copies)) == expected, (dtype, copies)
    if block not in ACTIVATIONS:  # test_steps.py checks their values.
        assert_same(*network(library(F32), body, F32, (2,)))


@every_block
@pytest.mark.parametrize("library", [linen, equinox])
def test_steps_are_found(library, block):
    check_block(library, block)


@pytest.mark.parametrize("library", [linen, equinox])
@pytest.mark.parametrize("copies", [(), (2,)])
def test_a_float32_bias_is_read_before_its_cast(library, copies):
    (problem,) = problems_of(*network(library(BF16), lambda f, x, c, s: f(x), BF16, copies))
    assert (problem.dtype, problem.epilogue[0].dtype) == (BF16, F32)


def test_float32_weights_are_read_before_their_cast():
    layer = nn.Conv(32, (3, 3), feature_group_count=32, dtype=BF16)
    x = jax.ShapeDtypeStruct((8, 56, 56, 32), BF16)
    (problem,) = problems_of(layer.apply, jax.eval_shape(layer.init, KEY, x), x)
    assert (problem.dtype, problem.dtype_of("w")) == (BF16, F32)


@pytest.mark.parametrize("copies", [(), (2,)])
def test_preferred_element_type(copies):
    wide = partial(lax.conv_general_dilated, preferred_element_type=jnp.float32)
    library = linen(BF16, conv_general_dilated=wide)
    (problem,) = problems_of(*network(library, lambda f, x, c, s: relu(f(x)), BF16, copies))
    assert [step.label for step in problem.epilogue] == ["bias", "relu"]
    assert (problem.dtype, problem.result_dtype) == (BF16, F32)
