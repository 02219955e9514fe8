"""Our kernel for large depthwise windows: every configuration, not only the one that wins."""

import json
from itertools import cycle, product

import pytest

from jax_cudnn_conv._model.architectures import ARCHITECTURES
from jax_cudnn_conv._model.geometry import Axis, Geometry
from jax_cudnn_conv._runtime import native

from ..support import calls
from ..support.blocks import as_block
from ..support.cards import bare_problem, calls_on
from ..support.cases import Case
from ..support.emulator import run_banded
from ..support.platforms import assert_every_configuration_is_right, kernels_for


def depthwise(x, window, **fields):
    return Case(x, window, x[-1], groups=x[-1], **{"dtype": "bfloat16"} | fields)


AWKWARD = {
    "7x7": depthwise((3, 11, 19, 24), (7, 7), activation="identity"),
    "activated": depthwise((2, 9, 10, 8), (7, 7), activation="gelu", dtype="float16"),
    "even_valid": depthwise((2, 12, 21, 8), (6, 10), padding="VALID", bias=False),
    "full_padding": depthwise((1, 3, 5, 8), (5, 11), padding=((4, 0), (3, 10))),
    "tall": depthwise((1, 22, 14, 8), (21, 19), activation="identity"),
    "long_rows": depthwise((3, 300, 16), (31,), activation="silu", precision="default"),
    "causal": depthwise((1, 90, 40), (17,), padding="CAUSAL", activation="relu"),
}
AWKWARD |= {
    f"{name}_with_steps": as_block(AWKWARD[name], **steps)
    for name, steps in {
        "activated": {"residual": "before", "input_activation": "elu", "wide": ("w", "operands")},
        "long_rows": {"bias": "sample", "scale": "channel", "wide": ("y",)},
    }.items()
}
every_layer = pytest.mark.parametrize("case", AWKWARD.values(), ids=AWKWARD)


def problems_of(case):
    return [p for p in calls.problems_of(case) if json.loads(p)["op"] != "bias_grad"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("window", [(7, 7), (31, 31), (51, 5), (5, 51), (15,), (501,)])
def test_what_is_stated_for_it_fits_the_card(capability, window):
    card = ARCHITECTURES[capability]
    for size, result in product((max(window) // 2 + 1, 2 * max(window)), "yxw"):
        axes = tuple(Axis(size, size, taps, pad_low=taps // 2) for taps in window)
        (call,) = calls_on(
            capability, bare_problem(Geometry(64, 64, 64, axes, 64), "bfloat16", result)
        )
        kernels = native().banded_kernels(json.dumps(call), card.multiprocessors, card.shared_bytes)
        assert 0 < max(kernel["shared_bytes"] for kernel in kernels) <= card.shared_bytes


@pytest.mark.parametrize(("name", "capability"), list(zip(AWKWARD, cycle([80, 90, 100, 120]))))
def test_kernels_compile(name, capability):
    for problem in calls.problems_of(AWKWARD[name], apart=False):
        for kernel in kernels_for(problem, "banded")[:1]:
            assert native().compile(kernel["source"], capability).startswith(b"\x7fELF")


@every_layer
def test_configurations_on_the_emulator(case):
    """A card of one multiprocessor gives its blocks long runs, and one of seven splits a group."""
    ran = set()
    for text, (multiprocessors, rank) in zip(problems_of(case), cycle([(1, 0), (7, -1), (7, 0)])):
        if kernels := kernels_for(text, "banded", multiprocessors):
            inputs, kernel = calls.random_inputs(text), kernels[rank]
            calls.assert_solves(text, inputs, run_banded(text, kernel, inputs), kernel["name"])
            ran.add(json.loads(text)["op"])
    assert ran >= {"fprop", "dgrad", "wgrad"}


@pytest.mark.ampere
@pytest.mark.gpu
@every_layer
def test_every_configuration_on_the_gpu(case):
    for problem in problems_of(case):
        if kernels_for(problem, "banded"):
            assert_every_configuration_is_right(problem, "banded")


@every_layer
def test_layer(backend, case):
    case.check()
