"""Our kernel for wide layers on Hopper, whether or not it wins."""

import json

import pytest

from jax_cudnn_conv._runtime import native

from ..support import calls
from ..support.blocks import as_block
from ..support.cases import Case
from ..support.emulator import run_direct, run_streamed
from ..support.platforms import assert_every_configuration_is_right, kernels_for

pytestmark = pytest.mark.hopper
HALF = {"dtype": "bfloat16"}
AWKWARD = {
    "square": Case((3, 9, 17, 72), (3, 3), 136, activation="silu", **HALF),
    "pointwise": as_block(
        Case((5, 7, 9, 200), (1, 1), 264, **HALF), bias="sample", residual="before"
    ),
    "strided": Case((2, 17, 18, 64), (3, 3), 80, 2, activation="relu", dtype="float16"),
    "skipping": Case((2, 15, 16, 80), (1, 1), 64, 2, **HALF),
    "upsampling": as_block(
        Case((2, 8, 7, 72), (4, 4), 64, 2, transposed=True, **HALF), bias="sample", residual="after"
    ),
    "long": Case((2, 150, 48), (5,), 104, padding="CAUSAL", dilation=2, precision="default"),
    "volume": Case((2, 3, 9, 7, 64), (2, 1, 3), 72, **HALF),
}


# The gradient of the input has no steps, so it serves to test the sums.
MOMENTS = dict.fromkeys(["square", "upsampling", "long", "volume"], "sample")
MOMENTS |= dict.fromkeys(["pointwise", "strided"], "channel")


def problems_of(name):
    """With no other family on offer, the kernel takes problems of any size."""
    problems = map(json.loads, calls.problems_of(AWKWARD[name], apart=False))
    forward = [p for p in problems if p["op"] in ("fprop", "dgrad")]
    assert len(forward) == 2 and all("streamed" in p["families"] for p in forward)
    layer, gradient = (json.dumps(p | {"families": ["streamed"]}) for p in forward)
    return layer, calls.with_moments(gradient, MOMENTS[name]) if name in MOMENTS else gradient


def with_norm(text, activation):
    """With x scaled and shifted for each sample as it is loaded, so that its padding would show."""
    problem = json.loads(text)
    steps = [{"kind": kind, "extent": "sample"} for kind in ("scale", "add")]
    operands = [[f"operand{len(problem['epilogue']) + i}", "float32"] for i in range(2)]
    problem |= {"prologue": [*steps, {"kind": activation}], "workspace": 2**24}
    return json.dumps(problem | {"inputs": problem["inputs"] + operands})


NORMED = {
    "normed": (as_block(AWKWARD["square"], residual="before"), "silu"),
    "normed_row": (Case((3, 150, 136), (3,), 64, padding="CAUSAL", dilation=2, **HALF), "relu"),
    "normed_volume": (AWKWARD["volume"].but(dtype="float16"), "sigmoid"),
}
every_problem = pytest.mark.parametrize("name", [*AWKWARD, *NORMED])


def all_problems_of(name):
    if name in AWKWARD:
        return problems_of(name)
    case, activation = NORMED[name]
    summed = name == "normed_row"
    case = case.but(activation="identity") if summed else case
    text = with_norm(calls.problems_of(case, apart=False)[0], activation)
    text = json.dumps(json.loads(text) | {"families": ["streamed", "split", "summed", "direct"]})
    return [calls.with_moments(text, "sample") if summed else text]


@every_problem
def test_on_the_emulator(name):
    for text in all_problems_of(name):
        inputs = calls.random_inputs(text)
        # With few multiprocessors, each block takes several items.
        (kernel,) = kernels_for(text, "streamed", multiprocessors=2)
        assert native().compile(kernel["source"], 90).startswith(b"\x7fELF")
        calls.assert_solves(text, inputs, run_streamed(text, kernel, inputs), kernel["name"])


@pytest.mark.gpu
@every_problem
def test_on_the_gpu(name):
    for problem in all_problems_of(name):
        assert_every_configuration_is_right(problem, "streamed")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NORMED)
def test_the_norm_as_a_pass_before_it(name):
    ((_, _, fault),) = native().survey(*all_problems_of(name), "split")
    assert not fault


def test_the_tuners_reference_applies_the_norm():
    (text,) = all_problems_of("normed_volume")
    inputs = calls.random_inputs(text)
    calls.assert_solves(text, inputs, run_direct(text, inputs))


@pytest.mark.parametrize(("batch", "offered"), [(64, True), (1, False)])
def test_it_competes_only_where_its_tiles_fill_the_gpu(batch, offered):
    problem = json.loads(calls.problems_of(AWKWARD["square"], apart=False)[0])
    problem |= {"batch": batch, "x_size": [32, 32], "y_size": [32, 32], "workspace": 2**24}
    problem |= {"channels": 256, "features": 256}
    assert bool(kernels_for(json.dumps(problem), "streamed")) == offered
