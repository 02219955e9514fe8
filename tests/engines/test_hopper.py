"""Our tensor-core kernels for Hopper: every configuration, not only the one that wins."""

import json

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import TARGETS, native

from ..support import reference
from ..support.cases import Case, as_if_large, assert_close, normal
from ..support.emulator import run_hopper
from ..support.platforms import (
    assert_every_configuration_is_right,
    cuda_calls,
    cuda_text,
    problems_in,
)


def half(*arguments, **keywords):
    return Case(*arguments, **{"dtype": "bfloat16"} | keywords)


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
    "tf32": Case((2, 11, 13, 64), (3, 3), 40, precision="default", activation="silu"),
}
every_layer = pytest.mark.parametrize("name", [*AWKWARD, "per_example"])
EXAMPLE = half((2, 7, 9, 40), (3, 3), 72)


@pytest.fixture(autouse=True)
def large():
    with as_if_large():
        yield


def per_example(count):
    sets = [EXAMPLE.inputs(seed) for seed in range(count)]
    x, dy = (np.stack([one[i] for one in sets]) for i in (0, 3))
    return jax.vmap(EXAMPLE.step, (0, None, None, 0)), (x, *sets[0][1:3], dy)


def problems_of(name, apart=True):
    """The step's own calls and the separate passes, as problems that hopper.cu is offered."""
    if name == "per_example":
        step, inputs = per_example(33)
        texts = [cuda_text(lambda *inputs: step(*inputs)[2], *inputs)]
    else:
        case = AWKWARD[name]

        def separately(x, w, bias, dy):
            return case.step(x, w, bias, dy)[1], case.step(x, w + 1, bias, dy)[2]

        texts = [cuda_text(fn, *case.inputs()) for fn in (case.step, separately)[: 1 + apart]]
    found = dict.fromkeys(problem for text in texts for problem in problems_in(text))
    return [p for p in found if '"taps_major"' in p or json.loads(p)["op"] == "backward"]


@every_layer
def test_each_problem_left_for_the_kernel_has_a_configuration(name):
    problems = problems_of(name)
    expected = {"tf32": "dgrad", "per_example": "wgrad"}.get(name, "backward")
    assert expected in [json.loads(problem)["op"] for problem in problems]
    for problem in problems:
        assert native().hopper_kernels(problem), problem
    best, *_ = native().hopper_kernels(problems_of(name, apart=False)[-1])
    assert native().compile(best["source"], 90).startswith(b"\x7fELF")


@every_layer
def test_each_kind_of_configuration_on_the_emulator(name):
    for text in problems_of(name, apart=name in ("odd_widths", "strided")):
        text = text.replace('"float16"', '"bfloat16"')
        problem, shapes = json.loads(text), native().buffer_shapes(text)[0]
        operands = [normal(i, *s, dtype=problem["dtype"], scale=0.5) for i, s in enumerate(shapes)]
        # With few multiprocessors, each block goes round its stages.
        kernels = native().hopper_kernels(text, multiprocessors=6 if name == "wide" else 2)
        assert kernels
        for kernel in kernels[:1] + kernels[1:][-1:] * (problem["op"] == "backward"):
            expected = reference.solve(problem, operands)
            if problem["op"] == "backward" and not kernel["writes"]:
                saved = np.asarray(operands[1 if len(operands) == 4 else 0], np.float64)
                expected[0] = operands[0] * reference.slope_from_saved(problem["activation"], saved)
            for found, want in zip(run_hopper(text, kernel, operands), expected, strict=True):
                assert_close(found, want, problem["dtype"], f"{kernel['name']} for {text}", scale=1)


@pytest.mark.gpu
@every_layer
def test_every_configuration_on_the_gpu(name):
    for problem in problems_of(name):
        assert_every_configuration_is_right(problem, "hopper")


@pytest.mark.parametrize("case", AWKWARD.values(), ids=AWKWARD)
def test_layer(backend, case):
    with jcc.options(autotune=False):
        case.check()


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
    assert cuda_calls(step, *inputs) == dict.fromkeys(["fprop", "bias_grad", "dgrad", "wgrad"], 1)
    assert '"copies":33' in problems_in(cuda_text(step, *inputs))[-1]
    found = jax.device_get(jax.jit(step)(*inputs))
    for i, (x, dy) in enumerate(zip(inputs[0], inputs[3])):
        EXAMPLE.compare([a[i] for a in found], EXAMPLE.expected(x, *inputs[1:3], dy), dy)


@pytest.mark.gpu
@pytest.mark.parametrize("workspace", [2**24, 2**20], ids=["one_round", "overlapping_rounds"])
def test_the_engine_that_other_gpus_use_for_per_example_gradients(workspace):
    problem = json.loads(problems_of("per_example")[-1])
    problem |= {"engine": "stacked", "workspace": workspace}
    text = json.dumps(problem)
    shapes, (dw_shape,) = native().buffer_shapes(text)
    operands = [normal(i, *shape, dtype="bfloat16") for i, shape in enumerate(shapes)]
    results = [
        jax.ShapeDtypeStruct((1, *dw_shape), "bfloat16"),
        jax.ShapeDtypeStruct((1, workspace), "uint8"),
    ]
    dw, _ = jax.ffi.ffi_call(TARGETS["wgrad"], results)(*(a[None] for a in operands), problem=text)
    assert_close(dw[0], reference.solve(problem, operands)[0], "bfloat16")
