"""`python -m jax_cudnn_conv`: the installation check, the report and the cache."""

import re
import shutil
from pathlib import Path

import jax
import pytest

from jax_cudnn_conv.__main__ import main
from jax_cudnn_conv._commands import checks, layers
from jax_cudnn_conv._runtime import native

from ..support.driver import run_on_stand_ins, small_call
from ..support.platforms import ON_GPU


def test_the_installation_check_passes(capsys):
    assert main() == 0
    out = capsys.readouterr().out
    assert out.endswith("OK\n")
    assert ("cuDNN 9." if ON_GPU else "convolutions run in lax") in out


def test_the_installation_check_fails_on_a_mismatch(monkeypatch, capsys):
    right = layers.conv
    monkeypatch.setattr(layers, "conv", lambda *args, **kwargs: 1.1 * right(*args, **kwargs))
    assert main() == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("batch", [4, 5])
def test_a_lone_bias_gradient_does_not_cancel_into_a_mismatch(gpu_lowering, batch):
    layer = layers.Layer("one feature", (batch, 32, 32, 32), (1, 1), 1)
    assert layers.measure(layer, "bfloat16", jax.devices()[:1]).errors["dbias"] < 2**-7


@pytest.mark.parametrize("layer", layers.LAYERS, ids=lambda layer: layer.name)
def test_both_sides_of_the_report_have_one_shape(layer):
    w = (*layer.window, layer.x[-1] // layer.groups, layer.features)
    types = [jax.ShapeDtypeStruct(shape, "float16") for shape in (layer.x, w, w[-1:])]
    assert jax.eval_shape(layer.ours, *types) == jax.eval_shape(layer.in_lax, *types)


def test_the_report_goes_on_after_a_layer_fails(monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise RuntimeError("no engine can run")

    monkeypatch.setattr(layers, "conv_transpose", fail)
    monkeypatch.setattr(checks, "LAYERS", [layers.LAYERS[i] for i in (5, -1, 9)])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert main(["--report"]) == 1
    out = capsys.readouterr().out
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.5\n" in out
    assert re.search(r"transposed +float32 +FAILED: no engine can run\n", out)
    engine = "stencil:" if ON_GPU else "not running on an NVIDIA GPU\n"
    assert re.search(rf"depthwise 1D +float32 +\S+e.\d\d +\d+ +\d+ +[\d.]+x  {engine}", out)
    assert ("on 4 devices" in out and out.endswith("FAILED: 1 of 4\n")) or ON_GPU


def test_the_cache_is_listed_and_cleared(tmp_path, monkeypatch, capsys):
    shutil.copytree(Path(__file__).parents[1] / "releases/ed0a8c6/cache", tmp_path / "cache")
    folder = tmp_path / "cache/v1"
    folder.chmod(0o700)
    (folder / "notes.txt").write_text("mine")
    (folder / ("0" * 16)).touch()
    monkeypatch.setenv("JAX_CUDNN_CONV_CACHE_DIR", str(folder.parent))
    call = small_call(autotune=False)
    engine = run_on_stand_ins("answer(native.initialize(0, asked['call']))", call=call)
    times = {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    assert main(["--cache"]) == 0
    out = capsys.readouterr().out
    assert re.search(rf"Stand-in sm_90 .*\n  fprop +float32 +x 1x2x3 +w 1x1x3 +{engine}\n", out)
    assert re.search(r"H100.*\n  \w+ .* us\n", out)
    choices, kernels = map(int, re.search(r"(\d+) choices, (\d+) kernels, 1 unread", out).groups())
    assert choices + kernels + 1 == len(native().cache_summaries()) == len(times) - 2
    assert times == {path: path.stat().st_mtime_ns for path in folder.iterdir()}

    assert main(["--clear-cache"]) == 0
    assert f"deleted {len(times) - 2} entries" in capsys.readouterr().out
    assert {path.name for path in folder.iterdir()} == {"claims", "notes.txt"}
