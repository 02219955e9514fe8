"""On each card, the benchmarks' layers and networks get one of the engines that cuDNN ranks first.

It needs cuDNN and no GPU, so name it to run it. Each pass is tried on two cards or dtypes, in
turn, unless EVERY_PASS is set:

pytest tests/heuristics.py
"""

import json
import os
from functools import cache

import jax
import pytest

import jax_cudnn_conv as jcc
from benchmarks import networks
from benchmarks.layer import reference_layers
from jax_cudnn_conv._model.architectures import ARCHITECTURES
from jax_cudnn_conv._model.geometry import Axis, Geometry
from jax_cudnn_conv._primitives.convolution import conv_p
from jax_cudnn_conv._runtime import native

from .support.cards import CARDS, bare_problem, calls_on, cudnn_engines, equations

FIRST = 4
HEURISTIC_A, ONE_GROUP, TYPICAL, FALLBACK = range(4)
UNLIMITED = {"workspace": 2**40}
# Each dtype that has tensor cores, and float32 without them.
SETTINGS = [
    (capability, dtype, precision)
    for capability, row in ARCHITECTURES.items()
    for dtype, precision in [*((d, "default") for d in row.tensor_cores), ("float32", "highest")]
    if row.cudnn_dtypes
]
DENSE = Geometry(256, 128, 128, (Axis(28, 28, 3, pad_low=1),) * 2)


def programs():
    for layer in reference_layers():
        step = layer.step("ours", "train" if layer.per_example else "fwd")
        yield layer.name, jax.make_jaxpr(step)(*layer.types())
    for name in networks.YARDSTICK:
        workload, key = networks.build(name, tiny=False), jax.random.key(0)
        types = *jax.eval_shape(workload.init, key), jax.eval_shape(workload.data, key)
        yield name, jax.make_jaxpr(jcc.accelerate(workload.loss))(*types)


@cache
def passes():
    """{(geometry, result, whether that is a float32 dw): where it is first found}"""
    found = {}
    for name, program in programs():
        for problem in (e.params["problem"] for e in equations(program) if e.primitive is conv_p):
            for result in "w" if problem.op == "wgrad" else "yxw":
                found.setdefault((problem.geometry, result, problem.making(result).wide), name)
    return found


def has_our_kernel(call, capability):
    text = json.dumps(call)
    card = CARDS[capability]["multiProcessorCount"], ARCHITECTURES[capability].shared_bytes
    return native().stencil_kernels(text) or native().hopper_kernels(text, *card)


def first_engines(capability, call, engines):
    """The first good ones of each list that the tuner would time."""
    good = [e for e in engines if e["tensor_cores"]]
    # On GeForce cards TF32 is no faster than float32, and the rest only twice as fast.
    modest = ARCHITECTURES[capability].tensor_speed <= 2
    plain = call["dtype"] == "float32" and (modest or not call.get("tf32"))
    if plain or (modest and not good):
        good = [e for e in engines if not is_last_resort(e)]
    ranked = any(e["list"] != FALLBACK and not is_last_resort(e) for e in engines)
    lists = (HEURISTIC_A, ONE_GROUP, TYPICAL) if ranked else (FALLBACK,)
    return {e["name"] for one in lists for e in [e for e in good if e["list"] == one][:FIRST]}


def is_last_resort(engine):
    return engine["name"].split("_")[0] == "eng0" and not engine["tensor_cores"]


def ill_served(capability, calls):
    """The calls whose workspace admits none of the first engines."""
    answers = cudnn_engines(capability, [*calls, *(call | UNLIMITED for call in calls)])
    return [
        call
        for call, (admitted, _), (engines, _) in zip(calls, answers, answers[len(calls) :])
        if not first_engines(capability, call, engines) & {engine["name"] for engine in admitted}
    ]


@pytest.mark.parametrize("capability", sorted({capability for capability, *_ in SETTINGS}))
def test_every_pass_has_one_of_the_first_engines(capability):
    names = {}
    for i, ((geometry, result, wide), name) in enumerate(passes().items()):
        turns = [SETTINGS[(i + far) % len(SETTINGS)] for far in (0, len(SETTINGS) // 2)]
        for card, dtype, precision in SETTINGS if os.environ.get("EVERY_PASS") else turns:
            if card == capability:
                problem = bare_problem(geometry, dtype, result, precision)
                for call in calls_on(card, problem.with_wide_dw() if wide else problem):
                    if not has_our_kernel(call, card):
                        names[json.dumps(call)] = name
    assert len(names) > 10
    failed = map(json.dumps, ill_served(capability, list(map(json.loads, names))))
    assert not [f"{names[call]}: {call}" for call in failed]


def square(batch, size, channels, features, window, stride=1, dilation=1, groups=1):
    pad = window // 2 * dilation
    axis = Axis(size, -(-size // stride), window, stride, dilation, pad)
    return Geometry(batch, channels, features, (axis,) * 2, groups)


def test_a_layer_that_the_heuristic_overlooks_still_gets_tensor_cores():
    """With cuDNN 9.19, heuristic A offers each of these none within the usual workspace."""
    overlooked = [
        (square(4, 33, 256, 256, 9), "bfloat16", "y"),
        (square(8, 19, 192, 384, 3, dilation=12), "bfloat16", "w"),
        (square(4, 65, 512, 512, 3, groups=2), "bfloat16", "w"),
        (square(2, 56, 256, 256, 7, groups=2), "float16", "w"),
        (square(64, 28, 192, 96, 5), "float32", "w"),
        (square(16, 56, 384, 384, 3, groups=2), "float32", "x"),
        (square(32, 127, 64, 64, 9, stride=4), "float32", "w"),
        (square(64, 28, 10, 1280, 3, groups=10), "bfloat16", "x"),
        (square(8, 129, 64, 64, 3, dilation=24), "float32", "x"),
        (Geometry(2, 1024, 1024, (Axis(1001, 1001, 16, 1, 2, 15),)), "float32", "x"),
        (Geometry(128, 512, 1024, (Axis(200, 200, 1),), 8), "bfloat16", "x"),
        (Geometry(44, 768, 768, (Axis(49, 50, 128, pad_low=64),), 16), "float16", "y"),
        (Geometry(1, 768, 768, (Axis(16000, 16000, 15, pad_low=7),), 4), "bfloat16", "x"),
        (Geometry(1, 384, 384, (Axis(16, 8, 3, 2),) * 3, 2), "bfloat16", "x"),
        (Geometry(1, 768, 768, (Axis(16, 8, 3, 2),) * 3, 4), "float32", "x"),
    ]
    calls = [call for one in overlooked for call in calls_on(90, bare_problem(*one))]
    assert len(calls) == len(overlooked)
    for call, (engines, _) in zip(calls, cudnn_engines(90, calls)):
        ranked = any(e["tensor_cores"] and e["list"] != FALLBACK for e in engines)
        assert ranked or has_our_kernel(call, 90), call


def test_hoppers_workspace_would_leave_an_a100_without_tf32():
    for_hopper, for_ampere = (
        [call for r in "yxw" for call in calls_on(card, bare_problem(DENSE, "float32", r))]
        for card in (90, 80)
    )
    assert ill_served(80, for_hopper + for_ampere) == for_hopper


@pytest.mark.parametrize("capability", [c for c in ARCHITECTURES if c < 80])
def test_the_table_withholds_only_what_has_no_tensor_cores(capability):
    dtypes = ("bfloat16", "float16", "float32")
    calls = [call for dtype in dtypes for call in calls_on(80, bare_problem(DENSE, dtype))]
    answers = cudnn_engines(capability, [call | UNLIMITED for call in calls])
    served = [any(engine["tensor_cores"] for engine in engines) for engines, _ in answers]
    assert served == [dtype in ARCHITECTURES[capability].tensor_cores for dtype in dtypes]


def test_an_erratum_keeps_its_engine_from_the_tuner():
    (call,) = calls_on(80, bare_problem(DENSE, "float32", "w", "highest", "cudnn"))
    uneven = call | {"pad_low": [0, 0]}
    (even_engines, _), (engines, reasons) = cudnn_engines(80, [call, uneven])
    assert any(engine["name"].startswith("eng20_") for engine in even_engines)
    assert not any(engine["name"].startswith("eng20_") for engine in engines)
    assert any(r.startswith("cudnn:eng20_") and "padding is uneven" in r for r in reasons)
