"""Mapped weights: large copies run one by one, and small ones as groups."""

import json
import re

import jax
import pytest

from .. import fuzz
from ..support.blocks import Block
from ..support.cases import Case, as_if_copies_were_large, as_if_large
from ..support.platforms import cuda_text, problems_in

LAYER = Case((2, 10, 12, 16), (3, 3), 32, dtype="bfloat16", activation="relu")


def lowered(case, copies):
    types = [jax.ShapeDtypeStruct((copies, *x.shape), x.dtype) for x in case.inputs()]
    return cuda_text(jax.vmap(case.step), *types)


@pytest.mark.parametrize(
    "case",
    [
        LAYER,
        LAYER.but(x=(2, 20, 20, 4), window=(8, 8), strides=4, dtype="float32", precision="default"),
        LAYER.but(x=(3, 5, 7, 3), features=3, dtype="float16"),
        LAYER.but(transposed=True, strides=2, groups=2),
        Block((2, 30, 8), (3,), 8, residual="before", bias="sample", input_activation="elu"),
    ],
)
def test_one_by_one(backend, case):
    with as_if_copies_were_large(), as_if_large():
        fuzz.ensemble(case)


@pytest.mark.ampere
@pytest.mark.parametrize(
    ("changes", "groups"),
    [
        ({}, 5),
        ({"x": (64, 32, 32, 16)}, 1),
        ({"x": (4, 65, 65, 24), "window": (8, 8), "features": 64}, 1),
        ({"x": (4, 65, 65, 32), "window": (8, 8), "features": 64}, 5),
    ],
)
def test_the_size_of_a_copy_decides(changes, groups):
    problems = map(json.loads, problems_in(lowered(LAYER.but(**changes), 5)))
    assert {p["groups"] for p in problems if p["op"] != "bias_grad"} == {groups}


@pytest.mark.ampere
@pytest.mark.parametrize(("channels", "folded"), [(32, False), (16, False), (6, True)])
def test_copies_that_make_good_groups_keep_their_pixels(channels, folded):
    case = LAYER.but(x=(2, 28, 28, channels), window=(4, 4), strides=2, features=32)
    with as_if_large():
        (fprop,) = (p for p in map(json.loads, problems_in(lowered(case, 8))) if p["op"] == "fprop")
    assert ((fprop["channels"], fprop["features"]) != (8 * channels, 8 * 32)) == folded


@pytest.mark.ampere
def test_copies_share_one_workspace():
    text = lowered(LAYER.but(x=(64, 32, 32, 16)), 60)
    asked = [json.loads(problem)["workspace"] for problem in problems_in(text)]
    shares = re.findall(r"custom_call.*tensor<(\d+)x(\d+)xui8>", text)
    assert len(asked) == len(shares) > 1
    for wanted, (slices, share) in zip(asked, shares):
        assert wanted <= int(slices) * int(share) < wanted + int(slices)


@pytest.mark.ampere
@pytest.mark.parametrize(
    "case",
    [
        Block((2, 20, 20, 12), (8, 8), 96, 4, groups=3, bias="sample", precision="default"),
        Block((2, 6, 5, 144), (7, 7), 144, groups=2, dtype="bfloat16"),
        Block((2, 6, 5, 3), (3, 3), 192, groups=3, dtype="bfloat16"),
    ],
    ids=["thin", "long", "multiplier"],
)
def test_large_groups_that_cudnn_serves_badly_become_copies(backend, case):
    with as_if_copies_were_large():
        problems = map(json.loads, problems_in(cuda_text(case.step, *case.inputs())))
        assert {p.get("groups", 1) for p in problems} == {1}
        case.check()
