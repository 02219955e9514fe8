"""What each release stored and promised still holds. record.py made the samples, on an H100."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_cudnn_conv._runtime import native

from ..support import stand_in
from ..support.cases import assert_close
from ..support.platforms import ON_GPU, calls_in, problems_in, run_python
from . import record

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/interface.json"))
PROGRAMS = sorted(HERE.glob("*/*.exported"))
VERSION_1_FIELDS = """
    version op dtype batch channels features groups x_size y_size window strides dilation pad_low
    activation bias keep_preactivation bias_grad recompute transposed copies taps_major
    isolated_groups workspace alignment tf32 kernels autotune deterministic engine
"""

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
# JAX reads the exports of older versions of itself, not those of newer ones.
needs_the_recording_jax = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="the samples were exported by JAX 0.11.2"
)


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def check_program(path):
    with jax.enable_x64(path.stem == "float64"), np.load(path.with_suffix(".npz")) as stored:
        exported = load(path)
        if not ON_GPU:
            exported = dataclasses.replace(exported, platforms=("cpu",))
        inputs = [stored[f"input{i}"].astype(a.dtype) for i, a in enumerate(exported.in_avals)]
        args, kwargs = exported.in_tree.unflatten(inputs)
        for i, found in enumerate(jax.tree.leaves(exported.call(*args, **kwargs))):
            kind = "tf32" if path.stem == "tf32" else found.dtype.name
            assert_close(found, stored[f"result{i}"], kind, f"result {i}")


@needs_the_recording_jax
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_exported_program_gives_its_recorded_results(path):
    with stand_in.installed():
        check_program(path)


@needs_the_recording_jax
def test_the_programs_use_every_target_and_field_of_version_1():
    text = "".join(load(path).mlir_module() for path in HERE.glob("ed0a8c6/*.exported"))
    assert set(calls_in(text)) == set(record.OPERATIONS)
    used = {field for problem in problems_in(text) for field in json.loads(problem)}
    assert used == set(VERSION_1_FIELDS.split())


def installed_cache(release, folder):
    shutil.copytree(release / "cache", folder / "cache")
    (folder / "cache/v1").chmod(0o700)
    return folder / "cache"


@every_release
def test_its_cache_entries_open_whole(release, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_CONV_CACHE_DIR", str(installed_cache(release, tmp_path)))
    kinds = set()
    for path in (release / "cache/v1").iterdir():
        _, length, rest = path.read_bytes().split(b"\n", 2)
        key, value = rest[: int(length)].decode(), rest[int(length) + 1 : -16]
        assert native().cache_load(key) == value
        kinds.add(key.split()[0])
    assert kinds == {"plan", "kernel"}


@pytest.mark.gpu
@needs_the_recording_jax
@every_release
def test_its_programs_run_quietly_with_its_cache(release, tmp_path):
    code = f"""
        from tests.releases.test_releases import Path, check_program
        for name in ("dense", "depthwise"):
            check_program(Path({str(release)!r}, name + ".exported"))
    """
    _, err = run_python(code, JAX_CUDNN_CONV_CACHE_DIR=installed_cache(release, tmp_path))
    assert "jax_cudnn_conv warning" not in err


@every_release
def test_its_signatures_still_take_the_same_calls(release):
    then, now = json.loads((release / "interface.json").read_text()), record.interface()
    assert now["explain"][: len(then["explain"])] == then["explain"]
    for name, old in then["functions"].items():
        new = now["functions"][name]
        if name == "explain":
            # Its function may still be named, which tests/explain checks, but through **kwargs.
            old[0][1] = "POSITIONAL_ONLY"
        required = {parameter[0] for parameter in old if parameter[2] == "required"}
        assert {parameter[0] for parameter in new if parameter[2] == "required"} <= required, name
        # A required parameter may gain a default.
        old, new = ([p[:2] if p[0] in required else p for p in each] for each in (old, new))
        positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
        assert new[: len(positional)] == positional, name
        assert all(parameter in new for parameter in old), name
