"""The sweep draws what users write, and its two contenders compute the same layer."""

from dataclasses import replace

import jax
import pytest

from benchmarks.layers import disagreement
from benchmarks.sweep import sweep_layers

from ..support.cases import normal

LAYERS = sweep_layers(150, 0)


def test_it_reaches_every_kind_of_layer():
    assert {len(layer.kernel) for layer in LAYERS} == {1, 2, 3}
    for wanted in (
        lambda layer: layer.dtype == "float32" and layer.precision is None,
        lambda layer: layer.channel_first and layer.transpose,
        lambda layer: layer.copies > 8,
        lambda layer: layer.x[-1] % 2 and layer.features % 2,
        lambda layer: layer.kernel[0] > 100,
    ):
        assert any(map(wanted, LAYERS))


@pytest.mark.parametrize("layer", {x.family: x for x in LAYERS}.values(), ids=lambda x: x.family)
def test_ours_and_lax_agree(layer):
    sizes = [2, *[max(layer.kernel[0], 4)] * len(layer.kernel), layer.x[-1]]
    layer = replace(layer, x=sizes, dtype="float32", precision="highest", activation="tanh")
    inputs = [normal(i, *t.shape, scale=0.03) for i, t in enumerate(layer.types())]
    results = [jax.jit(layer.step(name, "train"))(*inputs) for name in ("ours", "lax")]
    assert disagreement(*results) < 1e-4
