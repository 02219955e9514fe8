"""Installs the package in each way that users do. It downloads and builds, so name it to run it:

pytest tests/installation.py
"""

import importlib.metadata
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest

from .support.platforms import KERNELS, ROOT


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--installer=uv", "--outdir", folder, ROOT, cwd=folder)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.fixture
def python(tmp_path):
    """Runs a clean environment's Python, outside the checkout."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    return lambda *args: run(tmp_path / "env/bin/python", "-I", *args, cwd=tmp_path)


@pytest.fixture
def install(python, tmp_path):
    """Installs into that environment. pip would unpack gigabytes each time, where uv links them."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--python", "env/bin/python"]
    return lambda requirement: run(*command, requirement, cwd=tmp_path)


def unpacked(sdist, folder):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    return next((folder / "source").iterdir())


def as_git_url(sdist, folder):
    source, identity = unpacked(sdist, folder), ["-c", "user.name=test", "-c", "user.email=test"]
    (source / "PKG-INFO").unlink()
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run("git", *identity, *command, cwd=source)
    return f"git+file://{source}"


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_installation_check_passes(dist, python, install, tmp_path, source):
    install(dist.get(source) or as_git_url(dist["sdist"], tmp_path))
    assert python("-m", "jax_cudnn_conv").endswith("OK\n")
    python("-c", "from jax_cudnn_conv._runtime import native; native()")


def test_what_the_wheel_holds(dist, tmp_path):
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        names = wheel.namelist()
    kernels = {f"jax_cudnn_conv/kernels/{name}" for name in KERNELS}
    assert {*kernels, "jax_cudnn_conv/py.typed"} <= set(names)
    assert any(name.endswith("licenses/THIRD_PARTY_NOTICES.md") for name in names)
    audit = run(sys.executable, "-m", "auditwheel", "show", dist["wheel"], cwd=tmp_path)
    assert 'platform tag: "manylinux_' in " ".join(audit.split())


@pytest.mark.parametrize("cuda", [12, 13])
def test_one_wheel_loads_the_libraries_of_either_extra(dist, python, install, cuda):
    install(f"{dist['wheel']}[cuda{cuda}]")
    code = "from jax_cudnn_conv._runtime import native; print(*native().library({!r}))"
    cudnn, nvrtc = (python("-c", code.format(name)) for name in ("cuDNN", "NVRTC"))
    assert cudnn.startswith("9.") and "/env/" in cudnn
    assert nvrtc.startswith(f"{cuda}.") and "/env/" in nvrtc


def test_the_build_has_wheels_on_every_python_that_jax_supports(tmp_path):
    classifiers = "\n".join(importlib.metadata.metadata("jax").get_all("Classifier"))
    versions = re.findall(r"Python :: (3\.\d+)", classifiers)
    assert versions
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (tmp_path / "build.in").write_text("\n".join(project["build-system"]["requires"]))
    for version in versions:
        settings = f"--python-version={version}", "--only-binary=:all:"
        run(sys.executable, "-m", "uv", "pip", "compile", *settings, "build.in", cwd=tmp_path)


def test_without_cuda_it_is_pure_python(dist, python, install, tmp_path, monkeypatch):
    """The build as macOS would run it, with no compiler."""
    install("scikit-build-core")
    monkeypatch.setenv("CXX", "false")
    python(
        "-c",
        f"import os, sys; os.chdir({str(unpacked(dist['sdist'], tmp_path))!r})\n"
        "import sysconfig; sysconfig.get_config_vars()\n"
        "import platform; platform.mac_ver = lambda: ('14.0', ('', '', ''), 'arm64')\n"
        "from scikit_build_core.build import build_wheel\n"
        f"sys.platform = 'darwin'; build_wheel({str(tmp_path)!r})",
    )
    install(next(tmp_path.glob("*-py3-none-any.whl")))
    assert python("-m", "jax_cudnn_conv").endswith("OK\n")
