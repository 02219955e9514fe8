"""Runs the native module on the stand-in cards of driver.cc, in a process that has no JAX."""

import json
import os
import subprocess
import tempfile
import textwrap
from functools import cache
from pathlib import Path

from jax_cudnn_conv._runtime import library_folders, native

from .platforms import finish, start_python

# The code finds `driver`, `native`, what it was `asked`, and a function to `answer` with.
_PRELUDE = """
import ctypes, importlib.util, json, pathlib
driver = ctypes.CDLL({driver!r})
spec = importlib.util.spec_from_file_location("_native", {native!r})
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
native.set_library_folders({folders!r})
native.set_kernel_folder(str(pathlib.Path({native!r}).with_name("kernels")))
asked = json.loads(pathlib.Path({asked!r}).read_text())
def answer(value): print(json.dumps(value), flush=True)
"""


@cache
def _folder():
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_suffix(".cc")
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*command, source, "-o", "libcuda.so.1"], cwd=folder.name, check=True)
    return folder


def start_on_stand_ins(code, environment=None, **asked):
    with tempfile.NamedTemporaryFile("w", dir=_folder().name, delete=False) as file:
        json.dump(asked, file)
    prelude = _PRELUDE.format(
        driver=f"{_folder().name}/libcuda.so.1",
        native=native().__file__,
        folders=library_folders(),
        asked=file.name,
    )
    return start_python(prelude + textwrap.dedent(code), **environment or {})


def answer_of(process):
    return json.loads(finish(process)[0])


def run_on_stand_ins(code, environment=None, **asked):
    return answer_of(start_on_stand_ins(code, environment, **asked))


def small_call(op="fprop", **changes):
    """A depthwise call that needs no cuDNN, and has a few stencil engines that compile quickly."""
    ports = {
        "fprop": (["x", "w"], ["y"]),
        "dgrad": (["y", "w"], ["x"]),
        "wgrad": (["x", "y"], ["w"]),
        "backward": (["y", "x", "w"], ["dx", "dw"]),
    }
    inputs, outputs = ([[role, "float32"] for role in roles] for roles in ports[op])
    call = {"version": 2, "op": op, "dtype": "float32", "inputs": inputs, "outputs": outputs}
    call |= dict.fromkeys(["channels", "features", "groups"], 3)
    call |= {"x_size": [2], "y_size": [2], "window": [1], "taps_major": True, "workspace": 2**20}
    return json.dumps(call | {"families": ["stencil", "separate"], "autotune": True} | changes)
