"""What happens when a library or module is missing or too old."""

import os
import subprocess

import pytest

from ..support.platforms import ON_GPU, run_python

LOAD_CUDNN = """
    from jax_cudnn_conv._runtime import native
    native().set_library_folders([])
    try:
        print(native().library("cuDNN")[0])
    except RuntimeError as error:
        print(error)
"""


def test_a_missing_native_module_is_an_error_only_on_a_gpu():
    out, _ = run_python("""
        import sys
        sys.modules["jax_cudnn_conv._native"] = None
        import jax.numpy as jnp, jax_cudnn_conv as jcc
        x, w = jnp.ones((1, 1, 2)), jnp.ones((3, 2, 1))
        print(jcc.conv(x, w, implementation="xla").item())
        try:
            print(jcc.conv(x, w).item())
        except RuntimeError as error:
            print(error)
    """)
    assert out.startswith("2.0\n")
    assert "pip install" in out if ON_GPU else out == "2.0\n2.0\n"


def test_a_cudnn_that_cannot_be_loaded_names_the_fix(tmp_path):
    (tmp_path / "libcudnn.so.9").write_text("not a library")
    out, _ = run_python(LOAD_CUDNN, LD_LIBRARY_PATH=tmp_path)
    assert "cannot load libcudnn.so.9" in out
    assert "cuda12 or cuda13 extra" in out


@pytest.mark.parametrize(
    ("version", "expected"),
    [(91002, "is cuDNN 9.10.2, and 9.11.0 or newer is needed"), (91100, "9.11.0\n")],
)
def test_a_cudnn_known_to_be_wrong_is_refused(tmp_path, version, expected):
    source = f'extern "C" unsigned long cudnnGetVersion() {{ return {version}; }}'
    command = [
        os.environ.get("CXX", "c++"),
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        "-o",
        "libcudnn.so.9",
    ]
    subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)
    assert expected in run_python(LOAD_CUDNN, LD_LIBRARY_PATH=tmp_path)[0]
