"""`padding_mode`, with the padding written out and with the borders of a large layer put right."""

import re
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jax_cudnn_conv as jcc

from .. import fuzz
from ..support.blocks import Block
from ..support.cases import Case, as_if_borders_were_far_apart, as_if_large, assert_close, normal
from ..support.meshes import mesh_of, place, run
from ..support.platforms import cuda_text

SQUARE = Case((2, 14, 13, 8), (3, 3), 8, modes=("reflect", "wrap"))
CASES = {
    "square": SQUARE,
    "strided": SQUARE.but(window=(4, 3), strides=(2, 3), padding=((3, 2), (1, 2))),
    "dilated_on_one_side": Case((2, 40, 8), (3,), 8, 1, "CAUSAL", 4, modes=("edge",)),
    "beyond_the_input": Case((2, 3, 4), (9,), 8, modes=("reflect",)),
    "volume": Case((1, 9, 8, 9, 4), (3, 3, 3), 8, modes=("symmetric", "constant", "wrap")),
    "depthwise_in_one_pass": SQUARE.but(groups=8, dtype="bfloat16", activation="silu"),
    "not_recomputed": Case((2, 30, 8), (4,), 8, groups=8, activation="silu", modes=("wrap",)),
    "block": Block(
        (2, 14, 13, 32),
        (3, 3),
        32,
        dtype="bfloat16",
        scale="sample",
        residual="before",
        input_activation="sigmoid",
        wide=("w",),
        modes=("edge", "reflect"),
    ),
}


@pytest.fixture(params=["written_out", "corrected"])
def form(request, gpu_lowering):
    jax.clear_caches()
    corrected = request.param == "corrected"
    with as_if_large(), as_if_borders_were_far_apart() if corrected else nullcontext():
        yield


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(form, name):
    CASES[name].check()


@pytest.mark.parametrize("name", ["square", "beyond_the_input"])
def test_in_lax(name):
    CASES[name].but(implementation="xla").check()


@pytest.mark.parametrize("check", [fuzz.per_example, fuzz.ensemble, fuzz.forward_mode])
def test_transformations(form, check):
    check(SQUARE)


@pytest.mark.parametrize("groups", [1, 8])
def test_the_parts_of_dw_are_added_before_they_are_rounded(form, groups):
    fuzz.cancelling(
        Case((2, 14, 12, 8), (3, 3), 8, groups=groups, dtype="bfloat16", modes=SQUARE.modes)
    )


def test_each_gradient_alone(form):
    case = SQUARE.but(activation="identity", bias=False)
    x, w, _, dy = inputs = case.inputs()
    _, dx, dw, _ = case.expected(*inputs)
    assert_close(jcc.conv_dgrad(dy, w, x.shape, padding_mode=case.modes), dx)
    assert_close(jcc.conv_wgrad(x, dy, w.shape, padding_mode=case.modes), dw)


@pytest.mark.parametrize(
    ("given", "mode"),
    [("Circular", "wrap"), ("REPLICATE", "edge"), ("zeros", "constant"), ("reflect", "reflect")],
)
def test_other_libraries_names_and_upsampling(backend, given, mode):
    x, w = normal(0, 2, 5, 4), normal(1, 5, 4, 4)
    padded = np.pad(x.repeat(3, 1), [(0, 0), (2, 2), (0, 0)], mode)
    found = jcc.conv(x, w, upsample=3, padding_mode=given, precision="highest")
    assert_close(found, Case(padded.shape, (5,), 4, padding="VALID").linear(padded, w))


@pytest.mark.hopper
@pytest.mark.parametrize(("batch", "copied"), [(16, False), (1, True)])
def test_a_large_input_is_never_copied(batch, copied):
    def loss(x, w):
        return jcc.conv(x, w, activation="relu", padding_mode="reflect").sum()

    x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((batch, 256, 256, 64), (3, 3, 64, 64)))
    assert ("x258x258x64" in cuda_text(jax.grad(loss, (0, 1)), x, w)) == copied


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("data"), P(None, "data")], ids=["batch", "rows"])
def test_sharded(cpu_custom_calls, kind, spec):
    case, mesh = SQUARE.but(x=(4, 16, 12, 8)), mesh_of(kind)
    inputs = case.inputs()
    with jax.set_mesh(mesh), as_if_borders_were_far_apart():
        found = run(case.step, place(mesh, inputs, [spec, P(), P(), spec]))
    case.compare(found.results, case.expected(*inputs), inputs[3])
    assert found.calls
    assert "all-gather" not in found.kinds


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"padding_mode": "mirror"}, ValueError, "padding_mode must be 'zeros', 'reflect'"),
        ({"padding_mode": ["wrap"]}, ValueError, "for each of 2 spatial axes, got ['wrap']"),
        ({"padding_mode": None}, TypeError, "got None"),
        ({"padding_mode": "edge", "padding": [(1, -1), 0]}, ValueError, "nor cropped"),
    ],
)
def test_mistakes(keywords, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        jcc.conv(*SQUARE.inputs()[:2], **keywords)
