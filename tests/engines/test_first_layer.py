"""A layer whose input has no gradient forms dz inside its wgrad."""

import json

import jax
import pytest

from ..support import calls, emulator
from ..support.cases import Case, as_if_large
from ..support.platforms import (
    assert_every_configuration_is_right,
    cuda_calls,
    cuda_text,
    kernels_for,
    problems_in,
)

HALF = {"dtype": "bfloat16"}
LAYERS = {
    "padded": ("hopper", Case((2, 16, 16, 3), (3, 3), 64, activation="relu", **HALF)),
    "tf32": ("hopper", Case((2, 9, 12, 32), (3, 3), 32, activation="silu", precision="default")),
    "thin": ("stencil", Case((2, 9, 11, 3), (3, 3), 16, activation="identity")),
    "depthwise": ("stencil", Case((2, 40, 8), (4,), 8, groups=8, activation="silu", **HALF)),
    "large_window": ("banded", Case((2, 9, 11, 8), (7, 7), 8, groups=8, **HALF)),
}
NEEDS = {"hopper": pytest.mark.hopper, "banded": pytest.mark.ampere}
every_layer = pytest.mark.parametrize(
    ("family", "case"),
    [pytest.param(*row, id=name, marks=NEEDS.get(row[0], ())) for name, row in LAYERS.items()],
)


@pytest.fixture(autouse=True)
def large():
    with as_if_large():
        yield


def backward_of(case):
    _, text = problems_in(cuda_text(case.first_step, *case.inputs()))
    assert [role for role, _ in json.loads(text)["outputs"]] == ["dw", "gradient0"]
    return text


@every_layer
def test_on_the_emulator(family, case):
    text = backward_of(case)
    inputs, kernel = calls.random_inputs(text), kernels_for(text, family, 2)[0]
    found = getattr(emulator, f"run_{family}")(text, kernel, inputs)
    calls.assert_solves(text, inputs, found, kernel["name"])


@pytest.mark.gpu
@every_layer
def test_every_configuration_on_the_gpu(family, case):
    assert_every_configuration_is_right(backward_of(case), family)


@pytest.mark.parametrize("case", [case for _, case in LAYERS.values()], ids=LAYERS)
def test_layer(backend, case):
    inputs = case.inputs()
    y, dw, dbias = jax.jit(case.first_step)(*inputs)
    expected_y, _, *expected = case.expected(*inputs)
    case.compare((y, None, dw, dbias), (expected_y, None, *expected), inputs[3])


def test_with_no_steps_it_is_a_plain_wgrad():
    case = LAYERS["thin"][1].but(bias=False)
    assert cuda_calls(case.first_step, *case.inputs()) == {"fprop": 1, "wgrad": 1}
