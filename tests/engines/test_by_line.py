"""An operand with a row for each line of pixels, in each engine that can be given one."""

import json

import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import native

from ..support import calls, emulator
from ..support.cards import as_if_on
from ..support.cases import as_if_large, normal
from ..support.platforms import cuda_text, kernels_for, problems_in
from .test_passes import check_step_pass

CHANNELS = {"hopper": 32, "streamed": 96}


def call_for(family, **changes):
    def layer(x, w, bias):
        return jcc.conv(x, w, bias, activation="silu", depth_to_space=2)

    size = CHANNELS[family]
    shapes = (2, 5, 9, size), (3, 3, size, 2 * size), (2 * size,)
    with as_if_large(), as_if_on(90):
        (text,) = problems_in(cuda_text(layer, *(normal(0, *s, dtype="bfloat16") for s in shapes)))
    assert json.loads(text)["by_line"]
    return json.dumps(json.loads(text) | changes)


@pytest.mark.hopper
@pytest.mark.parametrize("family", CHANNELS)
def test_our_kernels_on_the_emulator(family):
    text = call_for(family, families=[family])
    inputs, kernel = calls.random_inputs(text), kernels_for(text, family, multiprocessors=2)[0]
    calls.assert_solves(text, inputs, getattr(emulator, f"run_{family}")(text, kernel, inputs))


def test_the_pass_after_cudnn_and_the_tuners_reference_on_the_emulator():
    check_step_pass(text := call_for("hopper"))
    inputs = calls.random_inputs(text)
    calls.assert_solves(text, inputs, emulator.run_direct(text, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", [*(pytest.param(ours, marks=pytest.mark.hopper) for ours in CHANNELS), "cudnn"]
)
def test_on_the_gpu(family):
    text = call_for(family if family in CHANNELS else "streamed", families=[family])
    faults = [fault for _, _, fault in native().survey(text, family)]
    assert "" in faults and not any("disagrees" in fault for fault in faults)
