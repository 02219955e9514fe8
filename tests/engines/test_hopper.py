"""Our tensor-core kernels for Hopper: every configuration, not only the one that wins."""

import json

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import TARGETS, native

from ..support import calls
from ..support.blocks import as_block
from ..support.cards import as_if_on
from ..support.cases import Case, as_if_large
from ..support.emulator import run_hopper
from ..support.platforms import (
    assert_every_configuration_is_right,
    calls_in,
    cuda_text,
    kernels_for,
    problems_in,
)


def half(*arguments, **keywords):
    return Case(*arguments, **{"dtype": "bfloat16"} | keywords)


def tf32(*arguments, **keywords):
    return Case(*arguments, precision="default", **keywords)


AWKWARD = {
    "square": half((3, 19, 21, 64), (3, 3), 64),
    "narrow": half((5, 17, 27, 32), (3, 3), 32, activation="relu", dtype="float16"),
    "odd_widths": half((2, 9, 13, 24), (3, 2), 40, activation="silu"),
    "bare": half((2, 11, 9, 72), (2, 3), 24, padding="VALID", activation="identity", bias=False),
    "wide_padding": half(
        (2, 6, 7, 32), (3, 3), 48, padding=((2, 2), (0, 2)), activation="identity"
    ),
    "pointwise": half((7, 13, 11, 64), (1, 1), 256, activation="tanh"),
    "projection": half((3, 13, 11, 144), (1, 1), 24, activation="gelu", bias=False),
    "strided": half((2, 19, 18, 32), (3, 3), 64, 2),
    "skipping": half((2, 15, 16, 40), (1, 1), 32, 2),
    "dilated": half((2, 14, 19, 32), (3, 3), 32, dilation=(2, 3)),
    "causal": half((2, 333, 64), (3,), 64, padding="CAUSAL", dilation=2),
    "far_apart": half((1, 700, 32), (2,), 64, padding="CAUSAL", dilation=100),
    "volume": half((1, 5, 9, 10, 32), (3, 3, 3), 32),
    "grouped": half((2, 9, 10, 64), (3, 3), 64, groups=16, activation="relu"),
    "groups_of_48": half((1, 9, 10, 96), (3, 3), 32, groups=2),
    "stem": half((2, 23, 21, 3), (7, 7), 64, 2, activation="relu"),
    "image_out": half((2, 9, 8, 64), (4, 4), 3, 2, transposed=True, activation="tanh"),
    "rgb_out": half((2, 9, 16, 64), (3, 3), 3),
    "folded": half((2, 9, 32, 8), (3, 3), 16),
    "upsampling": half((2, 9, 10, 128), (2, 2), 64, 2, transposed=True, activation="identity"),
    "overlapping_up": half((2, 9, 7, 32), (4, 4), 32, 2, transposed=True, activation="silu"),
    "transposed": half((2, 9, 7, 32), (3, 3), 40, transposed=True),
    "wide": half((1, 10, 9, 136), (3, 3), 128),
    "tf32": tf32((2, 11, 13, 64), (3, 3), 40, activation="silu"),
    "tf32_narrow": tf32((3, 9, 11, 16), (3, 3), 32, activation="identity"),
    "tf32_strided": tf32((2, 77, 32), (4,), 72, 2, activation="relu"),
    "tf32_grouped": tf32((2, 9, 10, 96), (2, 2), 32, groups=2, activation="tanh"),
    "tf32_up": tf32((2, 9, 7, 32), (2, 2), 24, 2, transposed=True),
    "tf32_stem": tf32((2, 18, 16, 3), (4, 4), 32, 2, activation="relu"),
    "tf32_odd_widths": tf32((2, 9, 7, 20), (2, 3), 36),
}
AWKWARD |= {
    f"{name}_with_steps": as_block(AWKWARD[name], **steps)
    for name, steps in {
        "square": {"residual": "before", "activation": "relu", "wide": ("w", "operands")},
        "odd_widths": {"bias": "sample", "scale": "channel", "residual": "after"},
        "pointwise": {"input_activation": "silu", "wide": ("y",), "precision": "default"},
        "narrow": {"activation": "elu", "residual": "after", "wide": ("w", "operands")},
        "strided": {"activation": "snake", "input_activation": "hard_swish"},
        "grouped": {"scale": "sample", "residual": "before", "activation": "gelu_exact"},
        "overlapping_up": {"residual": "before", "input_activation": "relu"},
        "tf32_narrow": {"input_activation": "elu", "activation": "elu"},
        "tf32": {"residual": "before", "input_activation": "leaky_relu"},
    }.items()
}
EXAMPLE = half((2, 7, 9, 40), (3, 3), 72)
EXAMPLES = {"per_example": EXAMPLE, "per_example_wide": as_block(EXAMPLE, wide=("w",))}
every_layer = pytest.mark.parametrize("name", [*AWKWARD, *EXAMPLES])


@pytest.fixture(autouse=True)
def large():
    with as_if_large():
        yield


def per_example(count, case=EXAMPLE):
    sets = [case.inputs(seed) for seed in range(count)]
    x, dy = (np.stack([one[i] for one in sets]) for i in (0, 3))
    return jax.vmap(case.step, (0, None, None, 0)), (x, *sets[0][1:3], dy)


def problems_of(name, apart=True):
    """The step's own calls and the separate passes, as problems that hopper.cu is offered."""
    if name in EXAMPLES:
        step, inputs = per_example(33, EXAMPLES[name])
        found = problems_in(cuda_text(lambda *inputs: step(*inputs)[2], *inputs))
    else:
        found = calls.problems_of(AWKWARD[name], apart)
    return [p for p in found if '"taps_major"' in p or json.loads(p)["op"] == "backward"]


@pytest.mark.hopper
@every_layer
def test_each_problem_left_for_the_kernel_has_a_configuration(name):
    problems = problems_of(name)
    expected = "wgrad" if name in EXAMPLES else "backward"
    if name in ("pointwise_with_steps", "overlapping_up_with_steps"):
        expected = "dgrad"
    assert expected in [json.loads(problem)["op"] for problem in problems]
    for problem in problems:
        assert kernels_for(problem, "hopper"), problem
    own = problems_of(name, apart=False)
    for problem in own if name.endswith("_with_steps") else own[-1:]:
        best, *_ = kernels_for(problem, "hopper")
        assert native().compile(best["source"], 90).startswith(b"\x7fELF")


@pytest.mark.hopper
@every_layer
def test_each_kind_of_configuration_on_the_emulator(name):
    for text in problems_of(name, apart=name in ("odd_widths", "strided", "tf32_strided")):
        inputs = calls.random_inputs(text)
        # With few multiprocessors, each block goes round its stages.
        kernels = kernels_for(text, "hopper", multiprocessors=6 if name == "wide" else 2)
        assert kernels
        for kernel in kernels[:1] + kernels[1:][-1:] * (json.loads(text)["op"] == "backward"):
            calls.assert_solves(text, inputs, run_hopper(text, kernel, inputs), kernel["name"])


@pytest.mark.hopper
@pytest.mark.gpu
@every_layer
def test_every_configuration_on_the_gpu(name):
    for problem in problems_of(name):
        assert_every_configuration_is_right(problem, "hopper")


ELU = {"kind": "elu", "constant": 0.75}
# What made x, and whether a gradient is carried.
JUNCTIONS = {
    "odd_widths": ([{"kind": "relu"}], True),
    "pointwise": ([ELU], True),
    "narrow": ([{"kind": "tanh"}], False),
    "tf32_narrow_with_steps": ([], True),
    "tf32_up": ([ELU], False),
    "transposed": ([ELU], True),
}


def linked_problems(name):
    """A bare convolution with its moments, and the backward call with a junction."""
    forward, *_, backward = map(json.loads, problems_of(name, apart=False))
    forward |= {"epilogue": forward["epilogue"][:1], "inputs": forward["inputs"][:3]}
    forward |= {"outputs": forward["outputs"][:1], "saved_at": -1, "prologue": []}
    made_by, carries = JUNCTIONS[name]
    backward["inputs"] += [["carried", backward["dtype"]]] * carries
    backward["made_by"] = made_by
    return calls.with_moments(json.dumps(forward), "channel"), json.dumps(backward)


every_linked_layer = pytest.mark.parametrize("name", JUNCTIONS)


@pytest.mark.hopper
@every_linked_layer
def test_moments_and_junctions_on_the_emulator(name):
    for text in linked_problems(name):
        inputs, kernel = calls.random_inputs(text), kernels_for(text, "hopper", 2)[0]
        assert kernel["writes"] and native().compile(kernel["source"], 90).startswith(b"\x7fELF")
        calls.assert_solves(text, inputs, run_hopper(text, kernel, inputs), kernel["name"])


@pytest.mark.hopper
@pytest.mark.gpu
@every_linked_layer
def test_moments_and_junctions_on_the_gpu(name):
    for problem in linked_problems(name):
        assert_every_configuration_is_right(problem, "hopper")


@pytest.mark.parametrize("case", AWKWARD.values(), ids=AWKWARD)
def test_layer(backend, case):
    with jcc.options(autotune=False):
        case.check()


@pytest.mark.hopper
def test_a_forced_stencil_engine_keeps_the_calls_that_it_can_run():
    dense, strided = AWKWARD["square"], half((2, 16, 16, 3), (4, 4), 64, 2)

    def backward_channels(case):
        problems = map(json.loads, problems_in(cuda_text(case.step, *case.inputs())))
        return [p["channels"] for p in problems if p["op"] == "backward"]

    assert (backward_channels(dense), backward_channels(strided)) == ([64], [16])
    with jcc.options(engines={"backward": "stencil:any"}):
        assert (backward_channels(dense), backward_channels(strided)) == ([], [3])


def test_many_per_example_gradients_are_one_call_without_copies_of_the_data(backend):
    step, inputs = per_example(33)
    with as_if_on(90):
        text = cuda_text(step, *inputs)
    assert calls_in(text) == dict.fromkeys(["fprop", "bias_grad", "dgrad", "wgrad"], 1)
    assert '"copies":33' in problems_in(text)[-1]
    found = jax.device_get(jax.jit(step)(*inputs))
    for i, (x, dy) in enumerate(zip(inputs[0], inputs[3])):
        EXAMPLE.compare([a[i] for a in found], EXAMPLE.expected(x, *inputs[1:3], dy), dy)


@pytest.mark.gpu
@pytest.mark.parametrize("workspace", [2**24, 2**20], ids=["one_round", "overlapping_rounds"])
def test_the_engine_that_other_gpus_use_for_per_example_gradients(workspace):
    with as_if_on(90):
        problem = json.loads(problems_of("per_example")[-1])
    problem |= {"engine": "stacked", "workspace": workspace}
    text = json.dumps(problem)
    inputs, ((dw_shape, _),) = calls.random_inputs(text), calls.buffers(text)[1].values()
    results = [
        jax.ShapeDtypeStruct((1, *dw_shape), "bfloat16"),
        jax.ShapeDtypeStruct((1, workspace), "uint8"),
    ]
    operands = (array[None] for array in inputs.values())
    dw, _ = jax.ffi.ffi_call(TARGETS["wgrad"], results)(*operands, problem=text)
    calls.assert_solves(text, inputs, {"w": dw[0]})
