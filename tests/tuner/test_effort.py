"""What the tuner tries first, how much more it compiles, and what it compiles ahead."""

import json

import jax
import pytest

from jax_cudnn_conv import _runtime
from jax_cudnn_conv._lowering import custom_call

from ..lowering.test_lowering import DEPTHWISE
from ..support.cases import Case
from ..support.driver import run_on_stand_ins, small_call
from ..support.platforms import cuda_text, problems_in

# It moves 302 MB, which takes a stand-in 100 us.
LARGE = {"batch": 288, "x_size": [1024], "y_size": [1024], "window": [3], "pad_low": [1]}
LARGE |= dict.fromkeys(["channels", "features", "groups"], 128)
WIDE = Case((64, 64, 64, 128), (3, 3), 128, dtype="bfloat16", activation="relu")
AHEAD = """
    for call in asked["calls"]:
        native.compile_ahead(0, call)
    native.wait_for_compiling_ahead()
"""


def compiled(folder, file="stencil.cu"):
    include = f'#include "{file}"'.encode()
    return {path.name for path in folder.glob("v1/*") if include in path.read_bytes()}


def plan(folder, call, microseconds):
    settings = {"JAX_CUDNN_CONV_CACHE_DIR": folder, "RUN_MICROSECONDS": microseconds}
    return run_on_stand_ins("answer(native.initialize(0, asked['call']))", settings, call=call)


def first_families(case):
    """By operation, among those that have kernels of their own for it."""
    types = case.x, (*case.window, case.x[-1], case.features), (case.features,)
    step = jax.grad(lambda *args: case.layer(*args).sum(), (0, 1, 2))
    text = cuda_text(step, *(jax.ShapeDtypeStruct(shape, case.dtype) for shape in types))
    firsts = {}
    for call in map(json.loads, problems_in(text)):
        others = {"backward": ["separate"], "wgrad": ["cudnn"]}.get(call["op"], ["streamed"])
        names = _runtime.native().families(json.dumps(call))
        firsts[call["op"]] = next((name for name in names if name in ["hopper", *others]), None)
    return firsts


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (WIDE, {"fprop": "hopper", "backward": "hopper"}),
        (WIDE.but(x=(64, 64, 64, 256), features=256), {"dgrad": "streamed", "wgrad": "hopper"}),
        (WIDE.but(strides=2), {"fprop": "hopper", "backward": "separate"}),
        (WIDE.but(window=(5, 5), strides=3), {"fprop": "streamed"}),
    ],
)
def test_our_kernels_lead_a_wide_layer_where_they_usually_win(case, expected):
    assert expected.items() <= first_families(case).items()


@pytest.mark.parametrize(
    ("changes", "microseconds", "kernels"),
    [
        (LARGE, 105, 1),
        (LARGE, 123, 2),
        (LARGE, 135, 3),
        (LARGE, 500, 8),
        (LARGE | {"autotune": False}, 500, 1),
        (LARGE | {"deterministic": True}, 500, 1),
        (LARGE | {"batch": 1}, 3, 2),
    ],
)
def test_rivals_are_compiled_as_far_as_the_first_is_from_its_floor(
    tmp_path, changes, microseconds, kernels
):
    plan(tmp_path, small_call(**changes), microseconds)
    assert len(compiled(tmp_path)) == kernels


def test_a_rival_that_is_compiled_already_is_tried_however_little_it_may_save(tmp_path):
    def laps(microseconds):
        code = "native.initialize(0, asked['call']); answer(driver.laps_on(0))"
        settings = {"JAX_CUDNN_CONV_CACHE_DIR": tmp_path, "RUN_MICROSECONDS": microseconds}
        found = run_on_stand_ins(code, settings, call=small_call(**LARGE))
        (choice,) = (path for path in tmp_path.glob("v1/*") if b"\nplan " in path.read_bytes()[:40])
        choice.unlink()
        return found

    alone = laps(105)
    laps(500)
    assert alone <= 6 and laps(50) >= 16


def test_a_backward_kernel_is_checked_without_compiling_its_parts(tmp_path):
    assert plan(tmp_path, small_call("backward", **LARGE), 150).startswith("stencil")
    assert len(compiled(tmp_path)) == 1
    assert compiled(tmp_path, "direct.cu")


@pytest.mark.parametrize(
    "call",
    [
        small_call(autotune=False, epilogue=[{"kind": "relu"}]),
        small_call("backward", autotune=False),
        small_call("backward", autotune=False, families=["separate", "stencil"]),
    ],
    ids=["fprop", "backward", "parts"],
)
def test_what_planning_needs_is_compiled_ahead_and_the_card_is_left_alone(tmp_path, call):
    code = AHEAD + "    answer([driver.allocated(), driver.loaded_cubins(), driver.laps_on(0)])"
    settings = {"JAX_CUDNN_CONV_CACHE_DIR": tmp_path}
    assert run_on_stand_ins(code, settings, calls=[call, "{not a call"]) == [0, 0, 0]
    files = ("stencil.cu", "direct.cu", "trial.cu", "helpers.cu", "pointwise.cu")
    ahead = [compiled(tmp_path, file) for file in files]
    plan(tmp_path, call, 100)
    assert ahead[0] and ahead == [compiled(tmp_path, file) for file in files]


def test_nothing_is_compiled_ahead_for_a_choice_that_is_known(tmp_path):
    plan(tmp_path, small_call(autotune=False), 100)
    for name in compiled(tmp_path):
        (tmp_path / "v1" / name).unlink()
    settings = {"JAX_CUDNN_CONV_CACHE_DIR": tmp_path}
    run_on_stand_ins(AHEAD + "    answer(0)", settings, calls=[small_call(autotune=False)])
    assert not compiled(tmp_path)


def test_a_process_that_ends_drops_what_has_not_begun(tmp_path):
    code = """
        for call in asked["calls"]:
            native.compile_ahead(0, call)
        native.wait_for_planning()
        answer(0)
    """
    calls = [small_call(batch=batch) for batch in range(1, 200)]
    run_on_stand_ins(code, {"JAX_CUDNN_CONV_CACHE_DIR": tmp_path}, calls=calls)
    assert len(compiled(tmp_path)) < 50


@pytest.mark.ampere
def test_lowering_compiles_ahead_unless_it_exports(monkeypatch):
    started = []
    monkeypatch.setattr(custom_call, "compile_ahead", started.append)
    case = DEPTHWISE.but(x=(3, 11, 13, 64))
    inputs = case.inputs()
    checks = [jax.export.DisabledSafetyCheck.custom_call(t) for t in _runtime.TARGETS.values()]
    jax.export.export(jax.jit(case.step), platforms=["cuda"], disabled_checks=checks)(*inputs)
    assert started == []
    text = jax.jit(case.step).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert started == problems_in(text) != []
