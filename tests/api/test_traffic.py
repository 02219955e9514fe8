"""A sharded block sends no more between four CPU devices than it does in lax."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jax_cudnn_conv as jcc

from ..support.cases import assert_close, normal
from ..support.meshes import mesh_of, place, run

pytestmark = pytest.mark.usefixtures("cpu_custom_calls")

X = normal(0, 4, 16, 8, 16)
# A dense layer's weights and bias, the norm's scale, and a depthwise layer's weights.
PARAMETERS = [
    normal(1, 3, 3, 16, 16, scale=0.1),
    normal(2, 16),
    normal(3, 16),
    normal(4, 3, 3, 1, 16),
]
BY_FEATURE = P(None, None, None, "d")
# Of x, of the parameters, and of the layers' results.
SHARDINGS = {
    "batch": (P("d"), [P()] * 4, P("d")),
    "spatial": (P(None, "d"), [P()] * 4, P(None, "d")),
    "features": (P(), [BY_FEATURE, P("d"), P("d"), BY_FEATURE], BY_FEATURE),
}


def in_lax(x, w, groups=1, out_sharding=None):
    settings = {"precision": "highest", "out_sharding": out_sharding}
    specs = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, specs, groups, **settings)


def block(conv, x, w, bias, scale, depthwise):
    h = conv(x, w) + bias
    mean, variance = h.mean((1, 2), keepdims=True), h.var((1, 2), keepdims=True)
    h = jax.nn.silu((h - mean) * lax.rsqrt(variance + 1e-5) * scale)
    return conv(h, depthwise, groups=16) + x + bias


def training_step(function, *inputs):
    y, pullback = jax.vjp(function, *inputs)
    return y, *pullback(jnp.cos(y))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sharded", SHARDINGS)
def test_a_block_with_a_norm(kind, sharded):
    (of_x, of_parameters, of_y), mesh = SHARDINGS[sharded], mesh_of(kind, names=("d",))
    out_sharding = of_y if kind == AxisType.Explicit else None
    stock = partial(in_lax, out_sharding=out_sharding)
    blocks = [
        partial(block, stock),
        jcc.accelerate(partial(block, stock)),
        partial(block, partial(jcc.conv, precision="highest", out_sharding=out_sharding)),
    ]
    with jax.set_mesh(mesh):
        inputs = place(mesh, [X, *PARAMETERS], [of_x, *of_parameters])
        expected, *ours = (run(partial(training_step, each), inputs) for each in blocks)
    for found in ours:
        for value, wanted in zip(found.results, expected.results, strict=True):
            assert_close(value, wanted)
            assert value.sharding.is_equivalent_to(wanted.sharding, value.ndim)
        assert found.bytes_in("all-gather") <= expected.bytes_in("all-gather")
        assert 0 < found.bytes_in() <= 1.1 * expected.bytes_in()
        # Each device has run a quarter of both layers, and not in lax.
        sizes = [
            p["batch"] * p["y_size"][0] * p["features"]
            for p, _ in found.calls
            if p["op"] == "fprop"
        ]
        assert len(sizes) == 2 * 4
        assert set(sizes) == {X[:, :, 0].size // 4}
