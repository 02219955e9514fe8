"""The split of a profile's kernels between our calls and XLA."""

import jax
import pytest

from benchmarks.models.kernels import instructions_of, split
from benchmarks.profile import Launch, launches_in

HLO = """
ENTRY %main.1 (x.1: bf16[8]) -> bf16[8] {
  %ffi_call.2 = (bf16[8]{0}, u8[1]{0}) custom-call(%x.1), custom_call_target="jax_cudnn_conv_fprop_v1"
  %custom-call.3 = bf16[8]{0} custom-call(%ffi_call.2), custom_call_target="__cublas$lt$matmul"
  ROOT %loop_add_fusion.4 = bf16[8]{0} fusion(%custom-call.3), kind=kLoop, calls=%fused_add
}
"""  # noqa: E501

PROFILE = """
planes {
  name: "/device:GPU:0"
  lines {
    name: "Stream #13(Compute)"
    events { metadata_id: 1 duration_ps: 8000000 }
    events { metadata_id: 1 duration_ps: 2000000 }
  }
  lines { name: "XLA Ops" events { metadata_id: 1 duration_ps: 8000000 } }
  event_metadata { key: 1 value { id: 1 name: "hopper" } }
}
"""


def test_a_profile_gives_each_launch_once():
    found = launches_in(jax.profiler.ProfileData.from_text_proto(PROFILE), calls=2)
    assert found == [Launch("hopper", 4), Launch("hopper", 1)]


def test_kernels_of_one_kind_are_summed_longest_first():
    launches = [Launch("hopper", 1000), *[Launch("loop_add_fusion_4", 1500)] * 2]
    assert split(launches, instructions_of(HLO)) == {
        "ours": 1,
        "xla": 3,
        "longest": [[3, "xla", "loop_add_fusion"], [1, "ours", "hopper"]],
    }


@pytest.mark.parametrize(
    ("kernel", "owner"),
    [
        ("hopper", "ours"),
        ("sm90_xmma_wgrad_implicit_gemm_bf16bf16", "ours"),
        ("loop_add_fusion_4", "xla"),
        ("sm90_xmma_gemm_bf16bf16_cublas", "xla"),
        ("MemcpyD2D", "xla"),
    ],
)
def test_the_name_decides_whose_it_is(kernel, owner):
    launches = [Launch(kernel, 1000)]
    found = split(launches, instructions_of(HLO))
    assert found[owner] == 1
    assert split(launches, instructions_of(HLO.replace("jax_cudnn_conv", "other")))["xla"] == 1
