"""Our depthwise and thin kernels: every configuration, not only the one that wins."""

import json
from itertools import cycle

import pytest

from jax_cudnn_conv._model.architectures import ARCHITECTURES
from jax_cudnn_conv._runtime import native

from ..support import calls
from ..support.blocks import as_block
from ..support.cases import Case, assert_sums_columns
from ..support.emulator import run_stencil
from ..support.platforms import assert_every_configuration_is_right, compilable

HALF = {"dtype": "bfloat16"}
AWKWARD = {
    "depthwise_3x3": Case((3, 13, 17, 24), (3, 3), 24, groups=24, **HALF),
    "odd_channels": Case((2, 9, 11, 7), (3, 5), 7, groups=7, activation="relu", **HALF),
    "many_channels": Case((1, 5, 6, 1100), (3, 3), 1100, groups=1100, activation="tanh"),
    "strided": Case((2, 15, 14, 12), (5, 5), 12, 2, groups=12, activation="silu", **HALF),
    "stride_3_and_5": Case((2, 16, 23, 6), (2, 7), 6, (3, 5), groups=6, bias=False),
    "dilated": Case((2, 14, 19, 8), (3, 3), 8, dilation=(2, 5), groups=8, activation="gelu"),
    "strided_dilated": Case((2, 17, 21, 4), (3, 3), 4, 2, dilation=(3, 2), groups=4, **HALF),
    "large_window": Case((2, 12, 15, 6), (13, 13), 6, groups=6, activation="identity", **HALF),
    "multiplier": Case((2, 8, 9, 6), (3, 3), 18, groups=6, **HALF),
    "valid": Case((2, 9, 10, 10), (3, 3), 10, padding="VALID", groups=10, dtype="float16"),
    "wide_padding": Case((2, 5, 6, 4), (3, 3), 4, padding=((4, 1), (0, 5)), groups=4),
    "causal": Case((3, 45, 40), (4,), 40, padding="CAUSAL", groups=40, activation="silu", **HALF),
    "causal_dilated": Case((2, 37, 6), (3,), 6, 1, "CAUSAL", 4, groups=6, activation="gelu"),
    "long_1d": Case((2, 50, 12), (31,), 12, groups=12, activation="silu", **HALF),
    "filter_bank": Case((2, 300, 8), (128,), 8, 4, groups=8, activation="gelu", **HALF),
    "odd_filter": Case((2, 140, 6), (101,), 6, 3, dilation=2, groups=6),
    "long_rows": Case((1, 4, 60, 4), (3, 107), 4, groups=4),
    "long_multiplier": Case((2, 40, 3), (23,), 48, groups=3, **HALF),
    "long_thin": Case((2, 90, 2), (129,), 3, 5),
    "volume": Case((2, 5, 6, 7, 8), (3, 3, 3), 8, (2, 1, 1), groups=8, **HALF),
    "mask_head": Case((2, 9, 13, 64), (1, 1), 1, **HALF),
    "rgb_out": Case((2, 11, 13, 22), (3, 3), 3, **HALF),
    "wide_to_thin": Case((1, 6, 7, 330), (3, 3), 2, activation="silu"),
    "gate": Case((2, 15, 18, 2), (7, 7), 1, **HALF),
    "gray_in": Case((2, 13, 11, 1), (3, 3), 32),
    "rgb_stem": Case((2, 15, 17, 3), (3, 3), 20, 2, activation="relu", dtype="float16"),
    "upsampling": Case((1, 4, 5, 3, 16), (3, 3, 3), 1, 2, transposed=True, **HALF),
    "depthwise_up": Case(
        (2, 6, 7, 10), (4, 4), 10, 2, groups=10, activation="silu", transposed=True
    ),
}
AWKWARD |= {
    f"{name}_with_steps": as_block(AWKWARD[name], **steps)
    for name, steps in {
        "depthwise_3x3": {"residual": "before", "activation": "relu6", "wide": ("w", "operands")},
        "odd_channels": {"bias": "sample", "scale": "channel", "residual": "after"},
        "strided": {"input_activation": "gelu_exact", "wide": ("y",)},
        "causal": {"activation": "hard_swish", "residual": "after", "wide": ("w", "operands")},
        "volume": {"activation": "snake", "scale": "sample"},
        "odd_filter": {"input_activation": "elu", "residual": "before"},
        "rgb_out": {"bias": "sample", "residual": "before", "input_activation": "leaky_relu"},
        "gray_in": {"activation": "softplus", "input_activation": "tanh"},
        "depthwise_up": {"residual": "before", "input_activation": "elu"},
    }.items()
}
every_layer = pytest.mark.parametrize("case", AWKWARD.values(), ids=AWKWARD)


def problems_of(case):
    return [p for p in calls.problems_of(case) if json.loads(p)["op"] != "bias_grad"]


@pytest.mark.ampere
@every_layer
def test_each_pass_has_a_kernel(case):
    offered = {json.loads(p)["op"] for p in problems_of(case) if native().stencil_kernels(p)}
    assert offered >= {"fprop", "dgrad", "wgrad"}


@pytest.mark.parametrize(("name", "other"), list(zip(AWKWARD, cycle(ARCHITECTURES))))
def test_kernels_compile_for_hopper_and_each_other_architecture_in_turn(name, other):
    for problem in problems_of(AWKWARD[name]):
        for kernel, capability in zip(native().stencil_kernels(problem), (other, 90)):
            if compilable(capability):
                assert native().compile(kernel["source"], capability).startswith(b"\x7fELF")


@every_layer
def test_best_and_last_configuration_on_the_emulator(case):
    for text in problems_of(case):
        inputs, kernels = calls.random_inputs(text), native().stencil_kernels(text)
        for kernel in kernels[:1] + kernels[1:][-1:]:
            calls.assert_solves(text, inputs, run_stencil(text, kernel, inputs), kernel["name"])


def with_moments(name):
    return calls.with_moments(problems_of(AWKWARD[name].but(activation="identity"))[0], "channel")


summing = pytest.mark.parametrize(
    "name", ["depthwise_3x3", "odd_channels", "many_channels", "rgb_stem", "depthwise_up"]
)


@summing
def test_moments_on_the_emulator(name):
    text = with_moments(name)
    inputs, kernel = calls.random_inputs(text), native().stencil_kernels(text)[0]
    calls.assert_solves(text, inputs, run_stencil(text, kernel, inputs), kernel["name"])


def test_moments_far_from_zero_keep_their_digits_on_the_emulator():
    # Few pixels, since the emulator's two blocks leave long sums to each thread.
    case = Case((1, 8, 8, 8), (3, 3), 8, groups=8, activation="identity")
    text = calls.with_moments(problems_of(case)[0], "channel")
    inputs = calls.random_inputs(text)
    inputs["operand0"] += 1000
    found = run_stencil(text, native().stencil_kernels(text)[0], inputs)
    assert_sums_columns(found["moments"][0], found["y"])


@pytest.mark.gpu
@summing
def test_moments_on_the_gpu(name):
    assert_every_configuration_is_right(with_moments(name), "stencil")


@pytest.mark.gpu
@every_layer
def test_every_configuration_on_the_gpu(case):
    for problem in problems_of(case):
        assert_every_configuration_is_right(problem, "stencil")


@every_layer
def test_layer(backend, case):
    case.check()
