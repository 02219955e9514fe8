"""A batch norm that is folded into the widening 1x1 convolution before it."""

import json
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc

from ..support import norms
from ..support.cards import as_if_on
from ..support.cases import as_if_expansions_were_large, as_if_large, normal
from ..support.norms import assert_as_accurate_as_lax, conv, passes, problems_of, with_gradients
from ..support.platforms import cuda_text, problems_in
from .test_links import TRANSFORMATIONS, junctions_of

CHANNELS, FEATURES = 16, 32


@pytest.fixture(autouse=True)
def large():
    with as_if_expansions_were_large(), jcc.options(autotune=False):
        yield


def inputs(shape=(4, 6, 8), mean=0.5):
    x = (mean + normal(0, *shape, CHANNELS)).astype(jnp.bfloat16)
    w = normal(1, *[1] * (len(shape) - 1), CHANNELS, FEATURES, scale=0.3)
    return x, w, 1 + normal(2, FEATURES, scale=0.2), normal(3, FEATURES)


block = partial(norms.block, activation=lambda z: z)


def with_bias(x, w, scale, shift):
    y = conv(x, w) + scale.astype(x.dtype)
    return (norms.normalised(y, (0, 1, 2)) * scale + shift).astype(x.dtype)


def channel_first(x, w, scale, shift):
    y = lax.conv(x.transpose(0, 3, 1, 2), w.astype(x.dtype).transpose(3, 2, 0, 1), (1, 1), "VALID")
    z = norms.normalised(y, (0, 2, 3)) * scale[:, None, None] + shift[:, None, None]
    return jax.nn.gelu(z.astype(x.dtype))


def in_flax(x, w, scale, shift):
    """Its statistics are results too."""
    norm = nn.BatchNorm(use_running_average=False, momentum=0.0, dtype=x.dtype)
    state = {"batch_stats": {"mean": 0 * shift, "var": 0 * shift}}
    y, new = norm.apply(
        {"params": {"scale": scale, "bias": shift}, **state}, conv(x, w), mutable=True
    )
    return nn.silu(y), new["batch_stats"]


def bottlenecks(x, w, scale, shift, activation=jax.nn.softplus):
    """Both terms of the first sum are folded."""
    x = activation(block(x, w, scale, shift) + block(x, w[..., ::-1], shift, scale))
    return x + block(conv(x, w.swapaxes(-1, -2)), w, scale, shift)


# With the steps of the layers that have any.
BLOCKS = {
    "plain": (block, ["bias"]),
    "centred": (partial(norms.block, centred=True), ["bias silu"]),
    "with_bias": (with_bias, ["bias"]),
    "channel_first": (channel_first, ["bias gelu"]),
    "in_flax": (in_flax, ["bias silu"]),
    "bottlenecks": (bottlenecks, ["bias", "bias residual softplus", "bias residual"]),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_norm_becomes_the_layers_steps(name):
    fn, expected = BLOCKS[name]
    steps = [" ".join(s.label for s in problem.epilogue) for problem in problems_of(fn, *inputs())]
    assert list(filter(None, steps)) == expected
    assert not passes(fn, *inputs())


@pytest.mark.parametrize("name", BLOCKS)
def test_values_and_gradients(backend, name):
    assert_as_accurate_as_lax(BLOCKS[name][0], *inputs())


def constant_channels():
    x, w, *rest = inputs()
    x[..., 0], w[..., 0] = 3, 0
    return x, w, *rest


HARD_INPUTS = {
    "a_large_mean": lambda: inputs(mean=100),
    "constant_channels": constant_channels,
    "a_batch_of_one": lambda: inputs((1, 12, 16)),
    "1d": lambda: inputs((4, 48)),
    "3d": lambda: inputs((2, 3, 4, 8)),
}


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_inputs(gpu_lowering, name):
    assert_as_accurate_as_lax(partial(block, centred=True), *HARD_INPUTS[name]())


def test_a_shift_of_the_input_has_no_gradient():
    """The statistics cancel it, by less than a rounding of each element of dx."""
    x, *rest = inputs((16, 128, 128))

    def drift(fn):
        _, (dx, *_) = jax.jit(with_gradients(fn))(x, *rest)
        return np.linalg.norm(np.float64(dx).sum((0, 1, 2))) / np.linalg.norm(np.float64(dx))

    assert drift(jcc.accelerate(block)) <= 2 * drift(block)


def test_a_nan_in_the_weights_stays_in_its_feature():
    x, w, *rest = inputs()
    w[0, 0, 1, 2] = np.nan
    found, expected = (np.isnan(fn(x, w, *rest)) for fn in (jcc.accelerate(block), block))
    np.testing.assert_array_equal(found, expected)
    assert expected.sum() == expected[..., 2].size


def rectified(x, w):
    scale = jnp.linspace(0.5, 1.5, FEATURES)
    # So far from zero that no rounding changes what the relu lets through.
    shift = jnp.resize(jnp.array([8.0, -8.0]), FEATURES)
    x = jax.nn.relu(block(x, w, scale, shift) + block(x, w[..., ::-1], scale, 0 * shift))
    return conv(conv(x, w.swapaxes(-1, -2)), w) / 8 + x


def test_the_next_layer_takes_the_relus_derivative(gpu_lowering):
    x, w, *_ = inputs()
    with as_if_large():
        with as_if_on(90):
            assert junctions_of(rectified, x, w) == ["relu"]
        assert_as_accurate_as_lax(rectified, x, w)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    transformation = TRANSFORMATIONS[name]
    fn = lambda x, w: rectified(x, w) / 16  # noqa: E731
    assert_as_accurate_as_lax(fn, *inputs()[:2], transformation=transformation)


def strided(x, w, scale, shift):
    numbers = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w.astype(x.dtype), (1, 2), "SAME", dimension_numbers=numbers)
    return (norms.normalised(y, (0, 1, 2)) * scale + shift).astype(x.dtype)


def read_twice(x, w, scale, shift):
    y = conv(x, w)
    return (norms.normalised(y, (0, 1, 2)) * scale).astype(x.dtype), y


LEFT = {
    "strided": strided,
    "read_twice": read_twice,
    "by_sample": partial(block, groups=4),
    "float16": lambda x, *rest: block(x.astype("float16"), *rest),
    "a_window": lambda x, w, *rest: block(x, jnp.tile(w, (3, 1, 1, 1)), *rest),
    "no_wider": lambda x, w, *rest: block(x, w[..., :CHANNELS], *(a[:CHANNELS] for a in rest)),
}


@pytest.mark.parametrize("name", LEFT)
def test_other_norms_keep_their_passes(name):
    assert "scale" in passes(LEFT[name], *inputs())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_on_a_mesh(kind):
    manual = kind == AxisType.Manual
    mesh = Mesh(jax.devices("cpu")[:2], "data", axis_types=AxisType.Auto if manual else kind)
    specs = (P("data"), P(), P(), P())
    fn = jcc.accelerate(partial(block, axis_name="data" if manual else None))
    if manual:
        fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=P("data"))
    expected = block(*inputs())
    with jax.set_mesh(mesh):
        args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(inputs(), specs)]
        step = jax.jit(lambda *args: (fn(*args), jax.grad(lambda *a: fn(*a).sum())(*args)))
        assert ("op='wgrad'" in str(jax.make_jaxpr(fn)(*args))) == manual
        np.testing.assert_allclose(np.float32(step(*args)[0]), np.float32(expected), atol=2**-4)


@pytest.mark.ampere
def test_every_call_keeps_the_options_after_their_block():
    @jax.jit
    def loss(*args):
        with jcc.options(deterministic=True):
            return jcc.accelerate(block)(*args).sum()

    calls = problems_in(cuda_text(jax.grad(loss, (0, 1)), *inputs()))
    convolutions = [call for call in map(json.loads, calls) if call["op"] != "bias_grad"]
    assert len(convolutions) >= 4 and all(call.get("deterministic") for call in convolutions)


def test_the_plan_names_the_layer():
    x, *rest = inputs()
    model = jcc.accelerate(lambda params, x: block(x, params["expand"], *rest[1:]))
    rows = jcc.plan("H100", model, {"expand": rest[0]}, x)
    assert [(row.operation, row.layer) for row in rows] == [
        ("wgrad", "expand"),
        ("fprop", "expand"),
    ]
