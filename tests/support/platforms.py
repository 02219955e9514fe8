import os
import re
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path
from unittest import mock

import jax

from jax_cudnn_conv._runtime import architecture, native

ON_GPU = jax.default_backend() == "gpu"
ARCHITECTURE = architecture(jax.local_devices()[0])
ROOT = Path(__file__).parents[2]
KERNELS = {path.name: path for path in ROOT.glob("cuda/**/*.cu*")}


def cuda_text(fn, *args):
    """The program as lowered for a GPU, which takes none. It will not run, so needs no kernels."""
    with mock.patch("jax_cudnn_conv._lowering.custom_call.compile_ahead"):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def problems_in(text):
    """The `problem` attributes of a lowered program."""
    return [found.replace("\\22", '"') for found in re.findall(r'problem = "([^"]*)"', text)]


def calls_in(text):
    """Counts our custom calls by operation, and XLA's convolutions and loops."""
    calls = Counter(re.findall(r"custom_call @jax_cudnn_conv_(\w+?)_v1", text))
    calls += Counter(re.findall(r"stablehlo\.(convolution|while)", text))
    return dict(calls)


def cuda_calls(fn, *args):
    return calls_in(cuda_text(fn, *args))


def compilable(capability):
    """CUDA 13 has dropped Volta."""
    return capability > 70 or native().library("NVRTC")[0].startswith("12.")


def kernels_for(problem, family, multiprocessors=132):
    if family == "stencil":
        return native().stencil_kernels(problem)
    kernels = getattr(native(), f"{family}_kernels")
    return kernels(problem, multiprocessors, ARCHITECTURE.shared_bytes)


def assert_every_configuration_is_right(problem, family):
    findings = native().survey(problem, family)
    assert len(findings) == len(kernels_for(problem, family))
    assert [(engine, fault) for engine, _, fault in findings if fault] == [], problem


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, out + err
    return out, err


def run_python(code, **environment):
    return finish(start_python(code, **environment))
