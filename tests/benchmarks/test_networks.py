"""The networks are the yardstick, so their sizes are pinned."""

import jax
import pytest

from benchmarks import networks
from benchmarks.models.step import argument_types, jitted_step

# The elements of the parameters and of a batch.
SIZES = {
    "unet": (31_031_745, 4_194_304),
    "convnext": (19_834_888, 9_633_856),
    "efficientnet": (3_801_172, 19_267_712),
    "resnet": (18_509_608, 19_267_712),
    "gan": (23_696_516, 792_896),
    "diffusion": (7_422_851, 1_572_864),
    "decoder": (17_154_819, 65_536),
    "impala": (625_999, 12_583_936),
    "seeds": (13_546_896, 57_839_616),
    "codec": (5_348_641, 1_536_000),
    "mamba": (6_573_120, 33_554_432),
    "dp_sgd": (261_450, 788_992),
    "wavenet": (107_712, 4_259_840),
}


@pytest.fixture(params=networks.NETWORKS)
def name(request):
    if request.param == "convnext":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    return request.param


def test_a_network_keeps_its_size(name):
    workload = networks.build(name, tiny=False)
    carry, batch = argument_types(workload)
    sizes = (sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in (carry.params, batch))
    assert tuple(sizes) == SIZES[name]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(carry.params)} == {"float32"}


@pytest.mark.ampere
def test_only_our_step_holds_our_calls(name):
    workload = networks.build(name, tiny=True)
    types = argument_types(workload)
    for accelerated in (False, True):
        lowered = (
            jitted_step(workload, accelerated).trace(*types).lower(lowering_platforms=("cuda",))
        )
        assert ("@jax_cudnn_conv_" in lowered.as_text()) == accelerated
