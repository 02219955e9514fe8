"""The kernels that take any shape, on the emulator: pointwise.cu, helpers.cu and direct.cu."""

import json

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import native

from ..support import calls, emulator, norms, reference, reference_steps
from ..support.blocks import Block
from ..support.cases import DTYPES, assert_close, assert_sums_columns, normal
from ..support.platforms import cuda_text, problems_in

HALF = {"dtype": "bfloat16"}
# Depthwise layers reach the call in their own shape, however odd.
ODD = Block((3, 5, 7, 7), (2, 3), 7, groups=7, **HALF)
BLOCKS = {
    "less_than_a_vector_left": ODD.but(activation="snake", scale="channel", residual="before"),
    "rows_joined": ODD.but(x=(2, 4, 6, 7), bias="sample", residual="after", dtype="float16"),
    "unaligned_samples": ODD.but(scale="sample", activation="elu", wide=("operands", "y")),
    "own_residual_gradient": Block(
        (2, 150, 16), (3,), 24, scale="channel", residual="before", activation="relu", **HALF
    ),
    "wide_rows": Block((2, 9, 4), (1,), 600, bias="sample", activation="silu", precision="high"),
    "float64": Block((2, 4, 5, 6), (3, 2), 9, 2, groups=3, residual="before", dtype="float64"),
    "transposed": Block((2, 3, 4, 8), (3, 3), 8, 2, transposed=True, bias="sample", **HALF),
    "volume": Block((1, 3, 4, 5, 8), (2, 1, 2), 8, dilation=2, wide=("w", "operands"), **HALF),
    "prologue": ODD.but(input_activation="gelu", activation="identity"),
    "transposed_prologue": ODD.but(input_activation="relu", transposed=True, strides=2),
}
every_block = pytest.mark.parametrize("name", BLOCKS)


def problems_of(case, *operations):
    with jax.enable_x64(case.dtype == "float64"):
        found = [text for text in calls.problems_of(case) if json.loads(text)["op"] in operations]
    assert found
    return found


def check_step_pass(text, scale=0.5):
    problem, inputs = calls.described(text), calls.random_inputs(text, scale)
    result, _ = problem["outputs"][0]
    bare = reference.solve(problem | {"epilogue": [], "saved_at": 0}, inputs)[result]
    calls.assert_solves(text, inputs, emulator.run_step_pass(text, inputs, bare))


@pytest.mark.ampere
@every_block
def test_the_epilogue_as_a_pass(name):
    for text in problems_of(BLOCKS[name], "fprop", "dgrad"):
        if json.loads(text).get("epilogue"):
            check_step_pass(text)


@pytest.mark.ampere
@every_block
def test_the_pass_over_dy(name):
    for text in problems_of(BLOCKS[name], "bias_grad"):
        inputs = calls.random_inputs(text)
        calls.assert_solves(text, inputs, emulator.run_pullback(text, inputs))


@pytest.mark.ampere
@every_block
def test_the_direct_convolution(name):
    for text in problems_of(BLOCKS[name], "fprop", "dgrad", "wgrad"):
        inputs = calls.random_inputs(text)
        calls.assert_solves(text, inputs, emulator.run_direct(text, inputs))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(
    "activation", sorted([*reference_steps.ACTIVATIONS, *reference_steps.LEARNED])
)
def test_each_functor(activation, dtype):
    case = Block((2, 40, 8), (1,), 8, activation=activation, bias="sample", dtype=dtype)
    forward, backward = problems_of(case, "fprop", "bias_grad")[:2]
    check_step_pass(forward, scale=1.2)
    inputs = calls.random_inputs(backward, scale=3)
    if "saved" in inputs and reference_steps.KINDS[activation].slope_from_output:
        inputs["saved"][:] = reference_steps.activate(activation, np.float64(inputs["saved"]))
    calls.assert_solves(backward, inputs, emulator.run_pullback(backward, inputs))
    for text in (forward, backward):
        assert native().compile(native().pass_kernel(text, 1)["source"], 80).startswith(b"\x7fELF")


def gated_norm(x, w, scale, shift, by_sample, result):
    y = norms.conv(x, w)
    z = norms.normalised(y, (1, 2) if by_sample else (0, 1, 2), centred=by_sample) * scale + shift
    z = jax.nn.silu(z).astype(result)
    return z * z.mean((1, 2), keepdims=True) if by_sample else z


@pytest.mark.parametrize(
    ("shape", "dtype", "result", "by_sample"),
    [
        ((3, 5, 7, 7), "bfloat16", "float32", False),
        ((2, 4, 9, 24), "float16", "float16", True),
    ],
)
def test_the_sums_of_a_norm(shape, dtype, result, by_sample):
    fn = jcc.accelerate(lambda *args: gated_norm(*args, by_sample, result))
    lowered = cuda_text(norms.with_gradients(fn), *norms.block_inputs(shape, dtype))
    texts = {text for text in problems_in(lowered) if json.loads(text)["op"] == "bias_grad"}
    assert {"y" in calls.buffers(text)[0] for text in texts} == {False, True}
    for text in sorted(texts):
        inputs = calls.random_inputs(text)
        calls.assert_solves(text, inputs, emulator.run_pullback(text, inputs))
        assert native().compile(native().pass_kernel(text, 1)["source"], 80).startswith(b"\x7fELF")


@pytest.mark.parametrize(("rows", "channels"), [(256, 8), (1024, 4)])
def test_sums_far_from_zero_keep_their_digits(rows, channels):
    case = Block((1, rows, channels), (1,), channels, groups=channels, activation="relu")
    (text,) = problems_of(case, "bias_grad")
    inputs = {role: array + 1000 for role, array in calls.random_inputs(text).items()}
    assert_sums_columns(emulator.run_pullback(text, inputs)["gradient0"], inputs["y"])


def call_in(dtype):
    return problems_of(ODD.but(dtype=dtype, residual="before"), "fprop")[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernels_for_any_shape_compile(dtype):
    text = call_in(dtype)
    trial = f'#define ELEMENT {dtype}\n#include "trial.cu"'
    for source in (native().direct_kernel(text)["source"], native().helpers_kernel(text), trial):
        assert native().compile(source, 80).startswith(b"\x7fELF")


@pytest.mark.parametrize(("rows", "columns"), [(1, 8), (300, 8), (70, 128)])
def test_partial_sums_go_to_two_results_of_their_own_dtypes(rows, columns):
    partials, dtypes = normal(0, rows, 141), ("float32", "bfloat16")
    found = emulator.sum_partials(call_in("bfloat16"), partials, 100, dtypes, columns)
    for totals, expected, dtype in zip(found, np.split(np.float64(partials).sum(0), [100]), dtypes):
        assert_close(totals, expected, dtype)


def test_partial_sums_far_from_zero_keep_their_digits():
    partials = normal(0, 32, 141) + 1000
    found = emulator.sum_partials(call_in("float32"), partials, 100, ["float32"] * 2, 8)
    assert_sums_columns(np.concatenate(found), partials)


def test_partial_sums_keep_infinities():
    partials = normal(0, 32, 8)
    partials[3, :4], partials[20, 2:5] = (
        (np.inf, -np.inf, np.inf, -np.inf),
        (np.inf, np.inf, np.nan),
    )
    found, _ = emulator.sum_partials(call_in("float32"), partials, 5, ["float32"] * 2, 8)
    np.testing.assert_array_equal(found, [np.inf, -np.inf, np.inf, np.nan, np.nan])


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_transposes(dtype):
    text, array = call_in(dtype), normal(0, 3, 45, 72, dtype=dtype)
    np.testing.assert_array_equal(emulator.transpose(text, array), array.swapaxes(1, 2))
    np.testing.assert_array_equal(emulator.transpose_lines(text, array), array.swapaxes(0, 1))
