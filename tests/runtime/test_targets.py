"""What NVRTC is asked to make for each card, and the developer's switch."""

import ctypes
import json
from itertools import cycle

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cudnn_conv._model.architectures import ARCHITECTURES
from jax_cudnn_conv._runtime import _imitated, native

from ..support import calls
from ..support.cases import Case
from ..support.compiler import load_library
from ..support.driver import run_on_stand_ins, small_call, start_on_stand_ins
from ..support.platforms import KERNELS, compilable, run_python

TRIAL = '#define ELEMENT bfloat16\n#include "trial.cu"'


@pytest.mark.ampere
@pytest.mark.parametrize(
    ("capability", "dtype"), list(zip(ARCHITECTURES, cycle(["float16", "bfloat16", "float32"])))
)
def test_the_passes_compile_for_each_architecture(capability, dtype):
    case = Case((2, 8, 8, 64), (3, 3), 64, dtype=dtype)
    texts = {json.loads(text)["op"]: text for text in calls.problems_of(case, apart=False)}
    sources = [native().pass_kernel(texts[op], 1)["source"] for op in ("fprop", "bias_grad")]
    if capability < 80:  # The others have had the same instructions since Ampere.
        sources += [native().direct_kernel(texts["fprop"])["source"], TRIAL]
    # The assembler refuses a kernel whose shared memory or registers the card does not have.
    for source in [*sources, native().helpers_kernel(texts["fprop"])]:
        if compilable(capability):
            assert native().compile(source, capability).startswith(b"\x7fELF")
        else:
            with pytest.raises(RuntimeError, match="Install the cuda12 extra"):
                native().compile(source, capability)


def test_bfloat16_is_rounded_alike_without_the_instruction():
    main = """
        #include "rounding.cuh"
        extern "C" void round_all(unsigned* bits, int count) {
          for (int i = 0; i < count; ++i) bits[i] = nearest_bfloat16(bits[i]);
        }
    """
    library = load_library({"main.cc": main, "rounding.cuh": KERNELS["rounding.cuh"].read_text()})
    tails = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | tails).ravel()
    with np.errstate(invalid="ignore"):
        expected = bits.view(np.float32).astype(jnp.bfloat16).astype(np.float32)
    library.round_all(ctypes.c_void_p(bits.ctypes.data), len(bits))
    np.testing.assert_array_equal((bits << 16).view(np.float32), expected)


def test_ptx_and_cubins_are_stored_apart_under_their_options(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_CONV_CACHE_DIR", str(tmp_path))
    assert native().compile(TRIAL, 80).startswith(b"\x7fELF")
    assert b".target sm_80" in native().compile(TRIAL, 80, as_ptx=True)
    keys = sorted(key for _, key, _ in native().cache_summaries())
    assert b"--gpu-architecture=compute_80 --std=c++17" in keys[0]
    assert b"--gpu-architecture=sm_80 --std=c++17" in keys[1]


PLAN = """
    if asked["imitated"]:
        native.imitate(asked["imitated"], 64 << 10)
    engine = native.initialize(0, asked["call"])
    answer([engine.split(":")[0], driver.loaded_cubins() > 0, driver.loaded_ptx() > 0])
"""


@pytest.mark.parametrize(
    ("card", "imitated", "as_ptx"), [(75, 0, False), (990, 0, True), (90, 75, True)]
)
def test_a_card_gets_ptx_if_nvrtc_does_not_know_it_or_it_stands_in(card, imitated, as_ptx):
    call = small_call(autotune=False)
    found = run_on_stand_ins(PLAN, {"CAPABILITY": card}, call=call, imitated=imitated)
    assert found == ["stencil", not as_ptx, as_ptx]


def test_a_card_cannot_stand_in_for_a_later_one():
    process = start_on_stand_ins(PLAN, {"CAPABILITY": 80}, call=small_call(), imitated=90)
    assert "is sm_80 and cannot run a later architecture's code" in process.communicate()[1]


def test_the_switch_reaches_the_route():
    code = """
        import jax, jax_cudnn_conv as jcc
        x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((1, 8, 8), (3, 8, 8)))
        print(jax.jit(jcc.conv).trace(x, w).lower(lowering_platforms=("cuda",)).as_text())
    """
    assert "stablehlo.convolution" in run_python(code, JAX_CUDNN_CONV_ARCHITECTURE=75)[0]


def test_an_unknown_architecture_is_refused(monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_CONV_ARCHITECTURE", "ampere")
    with pytest.raises(ValueError, match=r"must be one of \[70, 75, .* got 'ampere'"):
        _imitated()
