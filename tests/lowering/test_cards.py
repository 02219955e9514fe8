"""What each card is given: its statement of a layer, its workspace, and lax where it needs that."""

import json

import jax
import pytest

from jax_cudnn_conv._model.architectures import ARCHITECTURES, architecture_of
from jax_cudnn_conv._model.geometry import Axis, Geometry
from jax_cudnn_conv._runtime import TARGETS, native

from ..support import stand_in
from ..support.cards import as_if_on, bare_problem, calls_on, square
from ..support.cases import Case, as_if_large
from ..support.platforms import calls_in, cuda_calls, problems_in
from .test_rivals import ALGORITHMS, PRODUCT


@pytest.mark.parametrize("capability", [c for c in ARCHITECTURES if c >= 75])
def test_a_narrow_layer_is_folded_unless_hopper_cu_takes_it(capability):
    (call,) = calls_on(capability, bare_problem(square(32), "float16", "w"))
    assert call["channels"] == (32 if capability == 90 else 64)


def test_a_window_is_banded_only_where_tensor_cores_repay_the_zeros():
    problem = bare_problem(square(128, 31, 128), "float16")
    calls = {c: calls_on(c, problem)[0] for c in ARCHITECTURES}
    assert [c for c, call in calls.items() if call["channels"] > 128] == [75]
    assert [c for c, call in calls.items() if call["families"][0] == "banded"] == [80, 90, 100]


def test_a_dilation_is_undone_where_there_are_no_tensor_cores():
    problem = bare_problem(Geometry(2, 64, 8, (Axis(32, 32, 3, 1, 2, 2),) * 2), "float32")
    assert [calls_on(c, problem)[0]["dilation"] for c in (75, 80)] == [[1, 1], [2, 2]]


def test_a_dgrad_of_patches_keeps_both_strides_except_on_hopper():
    problem = bare_problem(Geometry(4, 64, 64, (Axis(32, 16, 2, 2),) * 2), "bfloat16", "x")
    assert [calls_on(c, problem)[0]["strides"] for c in (80, 90)] == [[2, 2], [2, 1]]


def test_a_t4_gets_even_padding_for_what_it_widens_to_float32():
    geometry = Geometry(4, 128, 128, (Axis(32, 16, 3, 2),) * 2, 2)
    problem = bare_problem(geometry, "float16", "w").with_wide_dw()
    calls = [calls_on(capability, problem)[0] for capability in (75, 80)]
    assert [(c["dtype"], c["x_size"][0]) for c in calls] == [("float32", 33), ("float32", 32)]


def test_only_tf32_has_room_for_copies_and_only_where_cudnn_makes_them():
    def has_room(capability, dtype):
        problem = bare_problem(square(256), dtype)
        (call,) = calls_on(capability, problem)
        return call["workspace"] > problem.geometry.size("x") * problem.dtype.itemsize

    assert [c for c in ARCHITECTURES if c >= 80 and has_room(c, "float32")] == [80, 86, 89, 120]
    assert not has_room(80, "bfloat16")


@pytest.mark.ampere
def test_an_export_has_room_for_an_a100():
    case = Case((64, 56, 56, 256), (3, 3), 256, precision="default")
    types = [jax.ShapeDtypeStruct(s, "float32") for s in (case.x, (3, 3, 256, 256), (256,))]
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS.values()]
    exported = jax.export.export(jax.jit(case.layer), platforms=["cuda"], disabled_checks=checks)
    (call,) = map(json.loads, problems_in(exported(*types).mlir_module()))
    (on_a100,) = calls_on(80, bare_problem(square(256), "float32"))
    assert call["workspace"] >= on_a100["workspace"]


@pytest.mark.parametrize(
    ("capability", "geometry", "dtype", "reason"),
    [
        (75, square(64), "float16", None),
        (75, square(64, 1), "float32", PRODUCT),
        (75, square(64), "float32", ALGORITHMS),
        (75, square(64), "bfloat16", "cuDNN has no fast bfloat16 engines on sm_75"),
        (75, square(64, groups=64), "bfloat16", None),
        (75, square(64, 33, 64), "bfloat16", None),
        (70, square(64), "float16", "cuDNN has no fast float16 engines on sm_70"),
        (70, square(64, groups=64), "float32", None),
        (70, square(64, groups=64), "float64", "cuDNN has no fast float64 engines on sm_70"),
        (61, square(64, groups=64), "float32", "sm_61 is older than this package's kernels"),
        (130, square(64), "bfloat16", None),
    ],
)
def test_what_a_card_cannot_do_has_a_reason(capability, geometry, dtype, reason):
    problem = bare_problem(geometry, dtype).but(architecture=architecture_of(capability))
    assert problem.lax_reason == reason


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 7), (5, 3), (160, 1)])
@pytest.mark.parametrize("window", [31, 251])
def test_layers_kept_without_cudnn_have_a_kernel(dtype, stride, dilation, window):
    size = (1999 - (window - 1) * dilation) // stride + 1
    geometry = Geometry(2, 6, 12, (Axis(2000, size, window, stride, dilation),) * 2, 6)
    for result in "yxw":
        (call,) = calls_on(70, bare_problem(geometry, dtype, result))
        assert "cudnn" not in call["families"]
        assert native().stencil_kernels(json.dumps(call))


DENSE = Case((2, 8, 8, 8), (3, 3), 16, 2, dtype="float16")
DEPTHWISE = Case((2, 8, 8, 8), (3, 3), 8, groups=8, dtype="bfloat16")


@pytest.mark.parametrize(
    ("capability", "case", "operations"),
    [
        (80, DENSE, {"fprop", "bias_grad", "dgrad", "wgrad"}),
        (75, DENSE.but(dtype="float32"), {"fprop", "bias_grad", "dgrad", "wgrad"}),
        (75, DENSE.but(dtype="bfloat16"), set()),
        (70, DEPTHWISE, {"fprop", "backward"}),
        (61, DEPTHWISE, set()),
    ],
)
def test_results_are_right_by_each_route(cpu_custom_calls, capability, case, operations):
    stand_in.calls.clear()
    with as_if_on(capability), as_if_large():
        case.check()
    assert {problem["op"] for problem, _ in stand_in.calls} == operations


@pytest.mark.parametrize(("window", "convolutions"), [(3, {"convolution": 3}), (1, {})])
def test_a_layer_that_lax_wins_has_none_of_our_calls(window, convolutions):
    case = Case((8, 32, 32, 64), (window,) * 2, 64, activation="relu", precision="highest")
    assert cuda_calls(case.step, *case.inputs()) == convolutions


def test_cudnn_by_name_is_an_error_where_it_has_no_engine():
    case = DENSE.but(dtype="bfloat16", implementation="cudnn")
    with as_if_on(75), pytest.raises(ValueError, match="no fast bfloat16 engines on sm_75"):
        cuda_calls(case.step, *case.inputs())


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_other_platforms_get_lax(platform):
    lowered = jax.jit(DENSE.step).trace(*DENSE.inputs()).lower(lowering_platforms=(platform,))
    assert calls_in(lowered.as_text()) == {"convolution": 3}
