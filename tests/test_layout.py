"""Imports and includes point one way, from each stage to the ones after it."""

import ast
import re

import pytest

from .support.platforms import KERNELS, ROOT

PYTHON = ["__main__", "_commands", "__init__", "_compare", "_explain", "_accelerate", "_api"]
PYTHON += ["_primitives", "_lowering", "_progress", "_runtime", "_model"]
CUDA = ["module", "xla", "tuner", "engines", "steps", "runtime", "problem"]
PACKAGE = ROOT / "jax_cudnn_conv"


def stage(path, root):
    return path.relative_to(root).parts[0].partition(".")[0]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            folder = path.parents[node.level - 1]
            for name in [node.module] if node.module else [alias.name for alias in node.names]:
                found = stage(folder / name, PACKAGE)
                yield found if found in PYTHON else "__init__"
        elif isinstance(node, ast.Import | ast.ImportFrom) and PACKAGE.name in ast.unparse(node):
            yield "__init__"


def included(path):
    for name in re.findall(r'#include "(.+)"', path.read_text()):
        if (target := KERNELS.get(name, ROOT / "cuda" / name)).exists():
            yield stage(target, ROOT / "cuda")


@pytest.mark.parametrize(
    ("root", "pattern", "stages", "uses"),
    [(PACKAGE, "*.py", PYTHON, imported), (ROOT / "cuda", "*.[ch]*", CUDA, included)],
    ids=["python", "cuda"],
)
def test_no_stage_uses_an_earlier_one(root, pattern, stages, uses):
    edges = {(path, used) for path in root.rglob(pattern) for used in uses(path)}
    assert len(edges) > 50
    assert [e for e in edges if stages.index(e[1]) < stages.index(stage(e[0], root))] == []
