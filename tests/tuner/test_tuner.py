"""How engines are chosen, forced, checked and remembered."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import TARGETS, native

from ..lowering.test_format import VERSION_1
from ..lowering.test_lowering import DENSE, DEPTHWISE
from ..support.blocks import as_block
from ..support.cases import Case, as_if_large
from ..support.platforms import KERNELS, cuda_text, finish, problems_in, run_python, start_python

pytestmark = [pytest.mark.gpu, pytest.mark.ampere]
STEPS = {"scale": "channel", "residual": "before", "activation": "leaky_relu"}


def rows_of(case):
    rows = {}
    for row in jcc.explain(case.step, *case.inputs()):
        rows.setdefault(row.operation, row)
    return rows


def test_the_compiled_gradient_holds_our_calls_and_no_xla_convolution():
    gradient = jax.jit(jax.grad(lambda *args: jcc.conv_bias_sigmoid(*args).sum(), (0, 1, 2)))
    text = gradient.lower(*DENSE.inputs()[:3]).compile().as_text()
    targets = set(re.findall(r'custom_call_target="([^"]*)"', text))
    assert targets == {TARGETS[op] for op in ("fprop", "dgrad", "wgrad", "bias_grad")}
    assert " convolution(" not in text


def test_explain_gives_each_engine_and_its_time():
    rows = rows_of(DENSE)
    assert list(rows) == ["fprop", "bias_grad", "dgrad", "wgrad"]
    assert rows["fprop"].fused == ("bias", "sigmoid")
    for op in ("fprop", "dgrad", "wgrad"):
        assert rows[op].implementation == "cudnn"
        assert rows[op].time > 0
        assert rows[op].reason is None


@pytest.mark.parametrize(
    "case",
    [
        *(DENSE.but(dtype=dtype) for dtype in ("float16", "float32", "float64")),
        Case((3, 5, 6, 7, 6), (2, 3, 3), 34, (1, 2, 1), groups=2, dtype="float64"),
        Case((2, 37, 5), (4,), 5, groups=5, dtype="float64"),
    ],
)
def test_every_dtype_has_a_cudnn_engine(case):
    case = case.but(implementation="cudnn")
    case.check()
    with jax.enable_x64(case.dtype == "float64"):
        rows = rows_of(case)
    assert {rows[op].implementation for op in ("fprop", "dgrad", "wgrad")} == {"cudnn"}


def test_groups_of_48_channels_have_a_tensor_core_engine():
    x, w = jnp.ones((64, 28, 28, 192), "bfloat16"), jnp.ones((3, 3, 48, 192), "bfloat16")
    (row,) = jcc.explain(lambda: jcc.conv_dgrad(x, w, x.shape, groups=4, implementation="cudnn"))
    assert re.match(r"cudnn:eng[1-9]", row.engine)


def test_float32_results_of_16_bit_data_have_cudnn_engines():
    case = as_block(DENSE, residual="before", wide=("w", "operands", "y"), precision="default")
    case.check()
    assert {rows_of(case)[op].implementation for op in ("fprop", "dgrad", "wgrad")} == {"cudnn"}


def test_a_1d_layer_is_offered_to_cudnn_as_a_column_and_as_a_row():
    case = Case((4, 100, 64), (3,), 128, dtype="float16")
    firsts = {n.endswith("_column"): n for n in reversed(engines_for(case, "fprop")) if "eng" in n}
    assert len(firsts) == 2
    for name in firsts.values():
        with jcc.options(engines={"fprop": name}):
            case.check()


def test_without_autotune_nothing_is_timed():
    with jcc.options(autotune=False):
        assert {row.time for row in rows_of(DENSE).values()} == {None}


def engines_for(case, op):
    with (
        jcc.options(engines={op: "no such engine"}),
        pytest.raises(Exception, match="These can") as error,
    ):
        jax.block_until_ready(jax.jit(case.step)(*case.inputs()))
    return re.findall(r"^  (\w[\w:=-]*)", str(error.value).split("These can:")[1], re.MULTILINE)


@pytest.mark.parametrize(
    ("case", "op", "families"),
    [
        (DENSE, "fprop", {"cudnn", "cudnn_fused", "direct"}),
        (DENSE.but(activation="gelu"), "fprop", {"cudnn", "cudnn_fused", "direct"}),
        (as_block(DENSE, **STEPS), "fprop", {"cudnn", "cudnn_fused", "direct"}),
        (as_block(DENSE, bias="sample"), "fprop", {"cudnn", "direct"}),
        (as_block(DENSE, activation="snake"), "fprop", {"cudnn", "direct"}),
        (as_block(DEPTHWISE, input_activation="silu"), "fprop", {"stencil", "split", "direct"}),
        (as_block(DEPTHWISE, input_activation="silu"), "wgrad", {"stencil", "split", "direct"}),
        (DENSE, "wgrad", {"cudnn", "direct"}),
        (DEPTHWISE, "dgrad", {"stencil", "cudnn", "direct"}),
        (DEPTHWISE, "backward", {"stencil", "separate"}),
    ],
)
def test_an_engine_of_each_family_can_be_forced(case, op, families):
    firsts = {name.split(":")[0]: name for name in reversed(engines_for(case, op))}
    assert set(firsts) == families
    for name in firsts.values():
        with jcc.options(engines={op: name}):
            case.check()
            rows = rows_of(case)
        assert op not in rows if name == "separate" else rows[op].engine == name


@pytest.mark.hopper
def test_an_engine_that_the_tuner_does_not_time_can_be_forced():
    case = Case((3, 19, 21, 64), (3, 3), 64, dtype="bfloat16")
    with as_if_large():
        fprop = problems_in(cuda_text(case.step, *case.inputs()))[0]
        tried = {name for name, *_ in native().survey(fprop, "cudnn:")}
        offered = (name for name in engines_for(case, "fprop") if name.startswith("cudnn:"))
        name = next(name for name in offered if name not in tried)
        with jcc.options(engines={"fprop": name}):
            case.check()
            assert rows_of(case)["fprop"].engine == name


def test_when_no_engine_works_the_error_gives_the_problem_and_the_reasons():
    name = next(name for name in engines_for(DEPTHWISE, "wgrad") if name.startswith("stencil"))
    message = rf'(?s)no engine can run .*"op":"wgrad".*{name}: needs \d+ bytes of workspace'
    with (
        jcc.options(workspace_limit=0, engines={"wgrad": name}),
        pytest.raises(Exception, match=message),
    ):
        DEPTHWISE.check()


@pytest.mark.parametrize("limit", [0, 2**20])
def test_a_greedy_engine_is_kept_within_the_limit(limit):
    case = Case((1, 168, 64, 128), (3, 3), 128, dtype="float16")
    with jcc.options(workspace_limit=limit):
        case.check()
        assert rows_of(case)["wgrad"].workspace <= limit


@pytest.mark.parametrize(
    ("x", "dtype", "workspace", "message"),
    [
        ((1, 4, 16, 15, 64), "bfloat16", 3735552, "a buffer has the shape"),
        ((1, 4, 16, 16, 64), "float16", 3735552, "a buffer is not bfloat16"),
        ((1, 4, 16, 16, 64), "bfloat16", 16, "the workspace must have the shape"),
    ],
)
def test_the_handler_checks_its_buffers(x, dtype, workspace, message):
    results = [
        jax.ShapeDtypeStruct((1, 4, 16, 16, 64), "bfloat16"),
        jax.ShapeDtypeStruct((1, workspace), "uint8"),
    ]
    operands = [jnp.zeros(shape, dtype) for shape in (x, (1, 64, 3, 3, 64), (1, 64))]
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(
            jax.ffi.ffi_call(TARGETS["fprop"], results)(*operands, problem=VERSION_1)
        )


def test_a_program_of_version_1_runs():
    case = DENSE
    x, w, bias, dy = case.inputs()
    results = [
        jax.ShapeDtypeStruct((1, *x.shape), x.dtype),
        jax.ShapeDtypeStruct((1, json.loads(VERSION_1)["workspace"]), "uint8"),
    ]
    operands = (x[None], np.moveaxis(w, -1, 0)[None], bias[None])
    y, _ = jax.ffi.ffi_call("jax_cudnn_conv_fprop_v1", results)(*operands, problem=VERSION_1)
    case.compare((y[0], None, None, None), (case.expected(x, w, bias, dy)[0], None, None, None), dy)


def test_a_wrong_engine_is_dropped_with_a_warning(tmp_path):
    kernels = tmp_path / "kernels"
    kernels.mkdir()
    for path in KERNELS.values():
        shutil.copy(path, kernels)
    source = (kernels / "stencil.cu").read_text()
    assert "write<HAS_BIAS>" in source
    (kernels / "stencil.cu").write_text(source.replace("write<HAS_BIAS>", "write<MAX_STEPS>"))
    code = f"""
        from tests.tuner.test_tuner import *
        native().set_kernel_folder({str(kernels)!r})
        with jcc.options(autotune=False):
            DEPTHWISE.check()
            print(rows_of(DEPTHWISE)["fprop"].implementation)
    """
    # With a choice kept from an earlier run, the engine would not be tried.
    out, err = run_python(code, JAX_CUDNN_CONV_CACHE_DIR=tmp_path / "cache")
    assert out == "cudnn\n"
    assert err.count("jax_cudnn_conv warning: dropped stencil") == 1


def test_a_steep_slope_makes_no_engine_disagree(tmp_path):
    code = """
        from tests.tuner.test_tuner import *
        steep = as_block(Case((9, 32, 40), (4,), 72), constant=3.0, **STEPS)
        steep.but(dtype="bfloat16").check()
        with jax.enable_x64():
            steep.but(dtype="float64").check()
    """
    assert "disagrees" not in run_python(code, JAX_CUDNN_CONV_CACHE_DIR=tmp_path)[1]


REPORT = """
    from tests.tuner.test_tuner import *
    for case in (DENSE, DEPTHWISE.but(x=(2, 1, 8, 64), window=(1, 1))):
        case.check()
        print([(row.engine, row.time) for row in rows_of(case).values()])
"""


def test_choices_are_remembered_and_a_damaged_cache_is_survived(tmp_path):
    def entries():
        return {path: path.read_bytes() for path in (tmp_path / "v1").iterdir()}

    first, err = run_python(REPORT, JAX_CUDNN_CONV_CACHE_DIR=tmp_path)
    assert "jax_cudnn_conv warning" not in err
    stored = entries()
    assert run_python(REPORT, JAX_CUDNN_CONV_CACHE_DIR=tmp_path)[0] == first
    assert entries() == stored

    plans = [path for path, content in stored.items() if b"\nplan " in content[:40]]
    assert len(plans) >= 4
    plans[0].write_bytes(stored[plans[0]][:-40])
    plans[1].write_bytes(bytes(range(256)) * 9)
    plans[2].write_bytes(stored[plans[2]].replace(b" sm_", b" SM_"))
    plans[3].write_bytes(stored[plans[0]])
    processes = [start_python(REPORT, JAX_CUDNN_CONV_CACHE_DIR=tmp_path) for _ in range(2)]
    assert max(finish(p)[1].count("jax_cudnn_conv warning") for p in processes) == 1


def test_deterministic_gives_the_same_bits_in_every_run_and_process(tmp_path):
    code = """
        import hashlib
        from tests.tuner.test_tuner import *
        with jcc.options(deterministic=True):
            for case in (DENSE.but(dtype="float32"), DENSE.but(x=(32, 28, 28, 64)), DEPTHWISE):
                step, inputs = jax.jit(case.step), case.inputs()
                runs = {b"".join(np.asarray(r).tobytes() for r in step(*inputs)) for _ in range(5)}
                (bits,) = runs
                print(hashlib.sha256(bits).hexdigest())
    """
    processes = [start_python(code, JAX_CUDNN_CONV_CACHE_DIR=folder) for folder in ("", tmp_path)]
    first, second = (finish(process)[0] for process in processes)
    assert first == second
    assert len(first.split()) == 3


@pytest.mark.parametrize(
    "case", [DENSE, Case((4, 32, 32, 32), (3, 3), 64, 2, precision="default", activation="silu")]
)
def test_every_timed_cudnn_engine_is_right(case):
    for problem in problems_in(cuda_text(case.step, *case.inputs())):
        if json.loads(problem)["op"] != "bias_grad":
            timed = [row for row in native().survey(problem, "cudnn") if row[1]]
            assert timed
            assert [row for row in timed if row[2]] == []
