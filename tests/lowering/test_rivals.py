"""The layers that stay in lax since it is faster, and what XLA is given for them."""

import re

import jax
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv._model.geometry import Axis, Geometry

from .. import fuzz
from ..support.cards import bare_problem, square
from ..support.cases import Case
from ..support.platforms import calls_in, cuda_calls, cuda_text

FFT = "lax's Winograd and FFT algorithms are faster for this float32 window"
PRODUCT = "without tensor cores, a 1x1 layer is faster as a matrix product"
ALGORITHMS = "without tensor cores, lax has more of cuDNN's algorithms to choose from"


@pytest.mark.parametrize(
    ("geometry", "reason"),
    [
        (square(96), ALGORITHMS),
        (Geometry(64, 96, 96, (Axis(28, 14, 3, 2, pad_low=1),) * 2), ALGORITHMS),
        (square(5, 1), ALGORITHMS),  # Few products, but many positions.
        (square(96, 1), PRODUCT),
        (square(96, groups=96), None),
        (square(3, multiplier=32), None),
        (square(16).but(batch=2), None),
    ],
)
def test_exact_float32_stays_in_lax_unless_it_is_small_or_has_a_kernel(geometry, reason):
    problem = bare_problem(geometry, "float32")
    assert problem.lax_reason is None
    assert problem.but(precision=lax.Precision.HIGHEST).lax_reason == reason


@pytest.mark.parametrize(
    ("geometry", "dtype", "reason"),
    [
        (square(64, 9), "float32", FFT),
        (square(64, 9), "bfloat16", None),
        (square(64, 9, 64), "float32", None),
        (square(256, 5), "float32", FFT),
        (square(128, 7), "float32", None),
        (square(32), "float64", ALGORITHMS),
        (square(32, 1), "float64", ALGORITHMS),
        (Geometry(2, 16, 16, (Axis(1001, 219, 128, 4),), 16), "float64", ALGORITHMS),
        (Geometry(16, 64, 32, (Axis(112, 55, 4, 2),) * 2), "float64", ALGORITHMS),
        (square(2).but(batch=1), "float64", None),
    ],
)
def test_what_lax_runs_faster_has_a_reason_unless_it_is_steered(geometry, dtype, reason):
    problem = bare_problem(geometry, dtype)
    assert problem.lax_reason == reason
    assert problem.but(implementation="cudnn").lax_reason is None


@pytest.mark.parametrize(("dtype", "convolutions"), [("float32", 0), ("float64", 3)])
def test_a_1x1_layer_is_a_matrix_product_except_in_float64(dtype, convolutions):
    case = Case((4, 32, 32, 64), (1, 1), 64, dtype=dtype)
    with jax.enable_x64():
        assert sum(cuda_calls(case.step, *case.inputs()).values()) == convolutions


ENSEMBLE = Case((2, 9, 8, 6), (3, 2), 4, strides=(2, 1), groups=2, implementation="xla")


@pytest.mark.parametrize("transposed", [False, True])
def test_an_ensemble_is_right_in_lax(backend, transposed):
    fuzz.ensemble(ENSEMBLE.but(transposed=transposed))


def test_an_ensembles_wgrad_has_the_form_that_xla_recognises():
    types = [jax.ShapeDtypeStruct((5, *x.shape), x.dtype) for x in ENSEMBLE.inputs()]
    text = cuda_text(jax.vmap(ENSEMBLE.step), *types)
    counts = re.findall(r"batch_group_count = (\d+) : i64, feature_group_count = (\d+)", text)
    assert sorted(counts) == [("1", "10"), ("1", "10"), ("10", "1")]


GATE = Case((5, 1, 1, 24), (1, 1), 6, activation="silu", dtype="bfloat16")


@pytest.mark.parametrize("case", [GATE, GATE.but(dtype="float32", transposed=True)])
def test_a_gates_layers_are_sums_in_xla(backend, case):
    text = cuda_text(case.step, *case.inputs())
    assert not calls_in(text) and "dot_general" not in text
    case.check()
    fuzz.ensemble(case)


@pytest.mark.ampere
@pytest.mark.parametrize(
    "changes", [{"x": (5, 1, 2, 24)}, {"x": (256, 1, 1, 2048), "features": 128}]
)
def test_more_positions_or_products_get_a_call(changes):
    case = GATE.but(**changes)
    assert "fprop" in cuda_calls(case.step, *case.inputs())


def test_a_gate_of_integers_is_exact(backend):
    x, w = np.full((2, 1, 1, 300), 127, np.int8), np.full((1, 1, 300, 3), -128, np.int8)
    assert (jcc.conv(x, w, preferred_element_type="int32") == 300 * 127 * -128).all()
