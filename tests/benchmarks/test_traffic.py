import pytest

from benchmarks.traffic import kernels_in

HLO = """
%fused (p: f32[999]) -> f32[999] {
  ROOT %inner = f32[999]{0} copy(%p)
}

ENTRY %main (x: bf16[1000,295]) -> pred[1000,295] {
  %x = bf16[1000,295]{1,0} parameter(0)
  %call = (f32[1000,295]{1,0}, u8[77777]{0}) custom-call(%x, %x), custom_call_target="a_fprop_v1"
  %y = f32[1000,295]{1,0} get-tuple-element(%call), index=0
  ROOT %loop_convert_fusion = pred[1000,295]{1,0} fusion(%y, %x), kind=kLoop, calls=%fused
}
"""


def test_each_kernel_counts_its_results_and_each_operand_once():
    found = [kernel[:3] for kernel in kernels_in(HLO)]
    assert found == [
        ("a_fprop_v1", True, pytest.approx(0.6)),
        ("%loop_convert_fusion", False, pytest.approx(0.7)),
    ]
