"""A norm's sums and steps: under every transformation, and on data that is hard for them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..support.cases import TOLERANCE, assert_trees_close, normal
from ..support.norms import block, block_inputs, conv, normalised, passes, with_gradients

pytestmark = pytest.mark.usefixtures("gpu_lowering")

INPUTS = block_inputs()


def gated(x, w, scale, shift):
    y = block(x, w, scale, shift, groups=2, centred=True)
    return y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True))


def energy(fn):
    return lambda *args: jnp.sum(jnp.sin(fn(*args)))


def tangents(args):
    return tuple(normal(7, *arg.shape, dtype=arg.dtype) for arg in args)


def mapped(fn, axes):
    def run(*args):
        stacked = [
            x if axis is None else jnp.stack([x, 0.5 * x], axis) for x, axis in zip(args, axes)
        ]
        return jax.vmap(fn, axes)(*stacked)

    return run


def scanned(fn):
    return lambda x, *rest: lax.scan(lambda x, _: (fn(x, *rest), None), x, length=2)[0]


TRANSFORMATIONS = {
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, tangents(args)),
    "hessian_vector": lambda fn: (
        lambda *args: jax.jvp(jax.grad(energy(fn), (0, 1, 2, 3)), args, tangents(args))
    ),
    "gradient_penalty": lambda fn: jax.grad(energy(jax.grad(energy(fn))), (0, 1, 2, 3)),
    "shift_alone": lambda fn: jax.grad(energy(fn), 3),
    "grad_of_vmap": lambda fn: with_gradients(mapped(fn, (1, None, 0, None))),
    "vmap_of_grad": lambda fn: mapped(with_gradients(fn), (None, 0, None, 1)),
    "checkpoint": lambda fn: with_gradients(jax.checkpoint(fn)),
    "scan": lambda fn: with_gradients(scanned(fn)),
}


@pytest.mark.parametrize("fn", [block, gated])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name, fn):
    with jax.enable_x64():
        args = [np.float64(array) for array in INPUTS]
        transformed = [TRANSFORMATIONS[name](f) for f in (jcc.accelerate(fn), fn)]
        found, expected = (jax.jit(f)(*args) for f in transformed)
        assert_trees_close(found, expected, "float64")


def test_a_linear_function_can_be_transposed():
    x, w, scale, _ = INPUTS

    def fn(x):
        y = conv(x, w)
        return (y - y.mean((1, 2), keepdims=True)) * jnp.asarray(scale)

    assert passes(fn, x) == "sum(), add scale"
    assert_trees_close(*(jax.linear_transpose(f, x)(x) for f in (jcc.accelerate(fn), fn)))


def test_the_backward_pass_keeps_no_float32_copy_of_16_bit_data():
    args = block_inputs(dtype="bfloat16")
    kept = jax.eval_shape(lambda *args: jax.vjp(jcc.accelerate(block), *args)[1], *args)
    large = [leaf.dtype for leaf in jax.tree.leaves(kept) if leaf.size == args[0].size]
    assert len(large) <= 4 and set(large) == {jnp.dtype("bfloat16")}


@pytest.mark.usefixtures("cpu_custom_calls")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_statistics_across_devices(kind):
    manual = kind == AxisType.Manual
    mesh = Mesh(jax.devices("cpu")[:2], "data", axis_types=AxisType.Auto if manual else kind)
    specs = (P("data"), P(), P(), P())
    fn = partial(block, axis_name="data" if manual else None)
    fast = jcc.accelerate(fn)
    if manual:
        fast = jax.shard_map(fast, mesh=mesh, in_specs=specs, out_specs=P("data"))
    expected = jax.jit(jax.value_and_grad(energy(block), (0, 1, 2, 3)))(*INPUTS)
    with jax.set_mesh(mesh):
        args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(INPUTS, specs)]
        step = jax.jit(jax.value_and_grad(energy(fast), (0, 1, 2, 3)))
        sums = "totals" if kind == AxisType.Explicit else "known_moments"
        assert f"jax_cudnn_conv_{sums}" in str(step.trace(*args).jaxpr)
        assert_trees_close(step(*args), expected)


def of_copy(x, scale, shift, **keywords):
    """The convolution is exact, so all the error is the norm's."""
    return block(x, jnp.eye(x.shape[-1], dtype=x.dtype)[None, None], scale, shift, **keywords)


def with_constant_channel(x):
    return np.where(np.arange(x.shape[-1]) == 2, 3, x)


HARD = {
    "far_mean": ("float32", lambda x: x + 1000, {"centred": True}),
    "far_mean_in_groups": ("float32", lambda x: x + 1000, {"centred": True, "groups": 2}),
    "constant_channel": ("bfloat16", with_constant_channel, {}),
    "batch_of_one": ("bfloat16", lambda x: x[:1], {"groups": 4}),
    "float16_overflow": ("float16", lambda x: 2000 * x + 3000, {}),
}


@pytest.mark.parametrize("name", HARD)
def test_the_error_is_within_twice_that_of_lax(name):
    dtype, change, keywords = HARD[name]
    x, _, scale, shift = block_inputs((4, 8, 8, 8))
    args, fn = (change(x).astype(jnp.dtype(dtype)), scale, shift), partial(of_copy, **keywords)
    dy = normal(4, *args[0].shape, dtype=dtype)

    def results(fn, *args):
        y, pullback = jax.vjp(fn, *args)
        return y, *pullback(dy.astype(y.dtype))

    assert passes(fn, *args)
    found, theirs = (jax.jit(partial(results, f))(*args) for f in (jcc.accelerate(fn), fn))
    with jax.enable_x64():
        exact = jax.jit(partial(results, fn))(*map(np.float64, args))
    for ours, of_lax, right in zip(*([*map(np.float64, r)] for r in (found, theirs, exact))):
        floor = TOLERANCE["float32"] / 16 * np.linalg.norm(right)
        assert np.linalg.norm(ours - right) <= 2 * max(np.linalg.norm(of_lax - right), floor)


@pytest.mark.parametrize("groups", [None, 2])
def test_a_nan_spreads_as_in_lax(groups):
    x, w, *_ = INPUTS
    poison = np.zeros_like(x)
    poison[1, 2, 3, 5] = np.nan

    def fn(x):
        y = conv(x, w) + poison
        if groups:
            return normalised(y.reshape(*y.shape[:-1], groups, -1), (1, 2, 4))
        return normalised(y, (0, 1, 2))

    assert passes(fn, x)
    found, expected = (np.isnan(jax.jit(f)(x)) for f in (jcc.accelerate(fn), fn))
    assert 0 < expected.mean() < 0.5
    np.testing.assert_array_equal(found, expected)
