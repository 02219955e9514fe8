"""Each rewrite, on layers that its rule picks, equals the reference in all three passes."""

import json
import re

import jax
import numpy as np
import pytest

from .. import fuzz
from ..support.blocks import as_block
from ..support.cases import Case, as_if_large
from ..support.platforms import cuda_calls, cuda_text, problems_in

# TF32 problems get the rewrites too. Through the stand-in they are exact, so any slip shows.
FAST = {"precision": "default"}
HALF = {"dtype": "bfloat16"}
CUDNN = {"implementation": "cudnn"}  # For layers that would be left in their shape for hopper.cu.

# A layer, the pass that is rewritten, and what the engines are then given.
REWRITTEN = {
    "long_row": (
        Case((2, 70, 32), (65,), 32, dtype="bfloat16"),
        "fprop",
        {"window": [17], "channels": 128, "features": 128},
    ),
    "strided_volume_groups": (
        Case((1, 3, 4, 4, 272), (2, 3, 3), 272, 2, groups=2, dtype="bfloat16"),
        "dgrad",
        {"groups": 1, "channels": 136},
    ),
    "fold": (
        Case((2, 6, 16, 8), (3, 3), 8, **FAST, **CUDNN),
        "fprop",
        {"channels": 16, "x_size": [6, 8]},
    ),
    "fill_slab": (
        Case((2, 6, 16, 8), (3, 3), 8, **FAST),
        "fprop",
        {"channels": 32, "x_size": [6, 4]},
    ),
    "fold_odd_width": (Case((2, 5, 19, 6), (3, 5), 5, **FAST, **CUDNN), "wgrad", {"features": 40}),
    "fold_y_alone": (
        Case((2, 5, 12, 32), (3, 3), 32, **FAST, **CUDNN),
        "fprop",
        {"channels": 32, "features": 64, "window": [3, 4], "strides": [1, 2]},
    ),
    "fold_thin_y": (Case((2, 5, 32, 64), (3, 3), 3, **HALF, **CUDNN), "wgrad", {"features": 24}),
    "fold_x_alone": (
        Case((2, 6, 8, 32), (3, 3), 128, 2, **FAST, **CUDNN),
        "wgrad",
        {"strides": [2, 1]},
    ),
    "whole_tiles": (
        Case((2, 13, 32, 3), (7, 7), 64, 2, **HALF, **CUDNN),
        "dgrad",
        {"channels": 64, "features": 256, "window": [4, 2]},
    ),
    "stem_unfolded": (
        Case((2, 13, 32, 3), (7, 7), 64, 2, **HALF),
        "backward",
        {"channels": 16, "features": 64, "window": [4, 4]},
    ),
    "band": (Case((16, 20, 50, 2), (19, 31), 2, groups=2, **HALF), "fprop", {"window": [19, 1]}),
    "band_apart": (
        Case((16, 20, 50, 33), (29, 31), 33, groups=33, **HALF),
        "wgrad",
        {"copies": 33, "outputs": [["w", "float32"]]},
    ),
    "band_long_rows": (
        Case((16, 20, 120, 2), (19, 35), 2, groups=2, transposed=True, **HALF),
        "dgrad",
        {"window": [19, 2], "isolated_groups": True},
    ),
    "fold_3d": (Case((1, 3, 4, 9, 16), (3, 3, 3), 16, **FAST, **CUDNN), "dgrad", {"channels": 32}),
    "fold_strided": (Case((2, 41, 5), (2,), 6, 3, **FAST), "fprop", {"channels": 20}),
    "pad_channels": (
        Case((2, 5, 5, 34), (3, 3), 69, **FAST),
        "fprop",
        {"channels": 36, "features": 72},
    ),
    "pad_groups": (Case((2, 7, 70), (3,), 66, groups=2, **FAST), "wgrad", {"channels": 72}),
    "pad_long_groups": (Case((2, 9, 96), (40,), 96, groups=2, **HALF), "fprop", {"features": 128}),
    "pad_multiplier": (
        Case((2, 6, 7, 3), (3, 3), 192, groups=3, **HALF),
        "dgrad",
        {"channels": 24, "isolated_groups": True},
    ),
    "stem": (Case((2, 23, 33, 3), (7, 7), 64, 2, **FAST), "fprop", {"strides": [1, 1]}),
    "depth_to_space": (
        Case((2, 6, 7, 64), (5, 4), 6, 2, transposed=True, activation="silu", **FAST),
        "dgrad",
        {"strides": [1, 1], "epilogue": [{"kind": "add", "extent": "channel"}, {"kind": "silu"}]},
    ),
    "vocoder": (Case((2, 9, 64), (16,), 32, 8, transposed=True, **FAST), "dgrad", {"strides": [1]}),
    "patches": (
        Case((2, 30, 28, 3), (14, 14), 64, 14, "VALID", **FAST),
        "fprop",
        {"window": [1, 1]},
    ),
    "patch_rows": (
        Case((2, 6, 8, 32), (2, 2), 64, 2, **FAST, **CUDNN),
        "wgrad",
        {"window": [2, 1]},
    ),
    "dilated_1d": (Case((2, 50, 32), (3,), 32, 1, ((7, 2),), 5), "wgrad", {"dilation": [1, 1]}),
    "dilated_far": (Case((2, 700, 32), (2,), 32, 1, "CAUSAL", 256), "fprop", {"window": [2, 1]}),
    "dilated_3d": (
        Case((2, 20, 7, 23, 8), (3, 2, 3), 8, (1, 2, 1), ((4, 13), (0, 1), (11, 0)), (9, 2, 8)),
        "dgrad",
        {"batch": 144},
    ),
    "dead_taps": (Case((2, 6, 20, 8), (3, 3), 8, dilation=12), "fprop", {"window": [1, 3]}),
    "merge_groups": (Case((2, 6, 5, 96), (3, 3), 48, groups=24, **FAST), "fprop", {"groups": 3}),
    "merge_for_hopper": (
        Case((2, 6, 5, 48), (3, 3), 48, groups=12, **HALF),
        "fprop",
        {"groups": 3},
    ),
    "dilated_3d_as_it_is": (
        Case((1, 11, 11, 11, 8), (3, 3, 3), 8, dilation=9, **FAST, **CUDNN),
        "fprop",
        {"dilation": [9, 9, 9]},
    ),
    "uneven_padding": (
        Case((2, 8, 8, 8), (3, 3), 8, 2, dtype="float64"),
        "fprop",
        {"x_size": [9, 9]},
    ),
}


@pytest.mark.hopper
@pytest.mark.parametrize(("case", "op", "expected"), REWRITTEN.values(), ids=REWRITTEN)
def test_what_the_engines_are_given(case, op, expected):
    with jax.enable_x64(case.dtype == "float64"), as_if_large():
        problems = map(json.loads, problems_in(cuda_text(case.step, *case.inputs())))
    problem = next(problem for problem in problems if problem["op"] == op)
    assert {key: problem[key] for key in expected} == expected


@pytest.mark.ampere
@pytest.mark.parametrize("case", [case for case, *_ in REWRITTEN.values()], ids=REWRITTEN)
def test_rewrite(backend, case):
    inputs = case.inputs()
    with jax.enable_x64(case.dtype == "float64"), as_if_large():
        judged = case if backend == "gpu" else case.but(precision="highest")
        run = case.but(implementation=None) if backend == "lax" else case
        judged.compare(jax.jit(run.step)(*inputs), case.expected(*inputs), inputs[3])


@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.ampere), "float16"])
@pytest.mark.parametrize("name", [name for name in REWRITTEN if re.match("f|band|whole", name)])
def test_folded_gradients_are_rounded_once(backend, name, dtype):
    case = REWRITTEN[name][0].but(dtype=dtype, activation="identity")
    case = case.but(implementation=None) if backend == "lax" else case
    x, w, bias, dy = case.inputs()
    # A fold sums the even and the odd columns apart, which is exact in float32 but not in 16 bits.
    columns = np.arange(dy.shape[-2])[:, None]
    alternating = (-1) ** columns * (columns >= 4) * (columns < (len(columns) - 4) // 2 * 2)
    alternating = np.broadcast_to(alternating, dy.shape)
    x, dy = (
        np.ones_like(x),
        np.where(alternating, 512.0 * alternating, np.sign(np.float64(dy))).astype(dy.dtype),
    )
    with as_if_large():
        found = jax.jit(case.step)(x, w, bias, dy)
    for value, exact in zip(found[2:], case.expected(x, w, bias, dy)[2:]):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(np.float64(value), np.float64(exact.astype(value.dtype)))


@pytest.mark.ampere
@pytest.mark.parametrize("name", REWRITTEN)
def test_steps_come_through_a_rewrite(cpu_custom_calls, name):
    steps = {"bias": "sample", "scale": "channel", "residual": "before", "input_activation": "elu"}
    with as_if_large():
        as_block(REWRITTEN[name][0], **steps).check()


@pytest.mark.parametrize(
    ("case", "grouped"),
    [
        (Case((1, 8, 8, 32), (3, 3), 32), True),
        (Case((2, 8, 7, 32), (1, 1), 16, 2), False),
        (Case((1, 9, 8, 3), (3, 3), 32, padding=((0, 2), (-1, 1)), dilation=(1, 2)), False),
    ],
)
def test_per_example_gradients_are_one_wgrad_or_one_product(backend, case, grouped):
    x, w, bias, dy = case.inputs()
    step = jax.vmap(case.step, (0, None, None, 0))
    calls = cuda_calls(step, np.stack([x] * 3), w, bias, np.stack([dy] * 3))
    assert calls == {"fprop": 1, "bias_grad": 1, "dgrad": 1} | ({"wgrad": 1} if grouped else {})
    fuzz.per_example(case)
