"""Whatever surrounds a convolution in a program that JAX takes, `accelerate` takes too."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..support.cases import assert_trees_close
from ..support.platforms import calls_in, cuda_calls
from .test_accelerate import BIAS, W, X, conv, exact, layer  # noqa: F401
from .test_steps import steps

pytestmark = pytest.mark.usefixtures("exact")

NESTINGS = {
    "jit": lambda fn: jax.jit(lambda x: fn(x)),
    "checkpoint": lambda fn: jax.checkpoint(lambda x: fn(x)),
    "cond": lambda fn: lambda x: lax.cond(x.sum() > 0, fn, lambda x: x, x),
    "scan": lambda fn: lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=1)[0],
}


def in_float64(nest):
    def fn(x, w, bias):
        with jax.enable_x64():
            x, w, bias = (jnp.asarray(array, jnp.float64) for array in (x, w, bias))
            # The offset would swallow the result in float32.
            y = nest(lambda x: conv(jax.nn.relu(x), w) * 0.3 + bias + 1e9)(x)
            return (y - 1e9).astype(jnp.float32)

    return fn


@pytest.mark.parametrize("nest", [lambda fn: fn, *NESTINGS.values()], ids=["flat", *NESTINGS])
def test_x64_for_a_part_of_the_function(nest):
    fn, x = in_float64(nest), abs(X)
    expected = jax.jit(fn)(x, W, BIAS)
    assert_trees_close(jcc.accelerate(fn)(x, W, BIAS), expected)
    assert_trees_close(jax.jit(jcc.accelerate(fn))(x, W, BIAS), expected)
    assert_trees_close(jax.jit(in_float64(lambda f: jcc.accelerate(nest(f))))(x, W, BIAS), expected)


@pytest.mark.parametrize("preset", ["F32_F32_F32", "BF16_BF16_F32_X6"])
def test_a_preset_as_the_default_precision(preset):
    expected = layer(X, W, BIAS)
    with jax.default_matmul_precision(preset):
        assert_trees_close(jcc.accelerate(layer)(X, W, BIAS), expected)


@pytest.mark.parametrize("shape", ["n, 7, 6, 8", "4, h, w, 8"])
def test_only_convolutions_of_a_symbolic_shape_stay_in_lax(shape):
    def fn(x):
        fixed = layer(x.mean((0, 1, 2), keepdims=True), W, BIAS)
        return jax.nn.relu(
            fixed + jax.jit(layer)(jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]), W, BIAS)
        )

    def export(implementation, platform):
        allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_cudnn_conv_fprop_v1")]
        fast = jax.jit(jcc.accelerate(fn, implementation))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
        return jax.export.export(fast, platforms=[platform], disabled_checks=allowed)(x)

    assert calls_in(export(None, "cuda").mlir_module()) == {"convolution": 1, "fprop": 1}
    with jax.default_device(jax.devices("cpu")[0]):
        assert_trees_close(export(None, "cpu").call(X), fn(X))
    with pytest.raises(ValueError, match="symbolic"):
        export("cudnn", "cuda")


@pytest.mark.parametrize(
    ("nesting", "depth"), [("jit", 100), ("checkpoint", 50), ("cond", 40), ("scan", 40)]
)
def test_deep_nesting(nesting, depth):
    def fn(x):
        return layer(x, W, BIAS)

    for _ in range(depth):
        fn = NESTINGS[nesting](fn)
    jax.eval_shape(fn, X)
    assert steps(fn, X) == "bias tanh"


@pytest.mark.parametrize("innermost", [jnp.sin, jax.nn.relu, lambda x: layer(x, W, BIAS)])
def test_work_grows_with_the_depth_of_shared_jits(innermost):
    def python_calls(depth):
        fn = innermost
        for _ in range(depth):
            fn = jax.jit(lambda x, inner=fn: inner(inner(x)))
        jax.eval_shape(fn, X)
        with cProfile.Profile() as profile:
            jax.eval_shape(jcc.accelerate(lambda x: fn(conv(fn(x), W))), X)
        return pstats.Stats(profile).total_calls

    python_calls(1)
    assert python_calls(20) < 3 * python_calls(10)


@pytest.mark.parametrize("keyword", ["in_shardings", "out_shardings"])
@pytest.mark.parametrize("inside", ["convolution", "activation"])
def test_an_inner_jit_keeps_its_shardings(keyword, inside):
    devices = jax.devices("cpu")[:2]
    sharding = NamedSharding(Mesh(np.array(devices), "d"), P("d"))
    parts = {"convolution": lambda x: conv(x, W), "activation": jax.nn.relu}
    parts[inside] = jax.jit(parts[inside], **{keyword: sharding})

    def fn(x):
        return parts["activation"](parts["convolution"](x))

    with jax.default_device(devices[0]):
        for outer in (lambda fn: fn, jax.jit):
            found, expected = outer(jcc.accelerate(fn))(X), outer(fn)(X)
            assert found.sharding.is_equivalent_to(sharding, X.ndim)
            assert_trees_close(found, expected)


def test_an_input_is_read_before_it_is_donated():
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)

    def fn(x):
        return jax.nn.relu(conv(x, W) + doubled(x))

    assert_trees_close(jcc.accelerate(fn)(jnp.asarray(X)), fn(jnp.asarray(X)))


def test_as_a_decorator():
    assert cuda_calls(jcc.accelerate()(layer), X, W, BIAS) == {"fprop": 1}
    in_lax = jcc.accelerate(implementation="xla")(layer)
    assert (in_lax.__name__, cuda_calls(in_lax, X, W, BIAS)) == ("layer", {"convolution": 1})
    with pytest.raises(ValueError, match="implementation"):
        jcc.accelerate(implementation="fast")
    for not_a_function in ("xla", None):
        with pytest.raises(TypeError, match="takes a function"):
            jcc.accelerate(not_a_function)
