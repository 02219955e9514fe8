"""Names, floors, counts and totals, and the plan for a named card."""

import json
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import jax_cudnn_conv as jcc
from jax_cudnn_conv._explain import calls, running
from jax_cudnn_conv._explain.cards import CARDS, card_named, card_of

from ..accelerate.test_accelerate import KEY, W, X, conv
from ..support import norms
from ..support.cards import as_if_on


def types(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


LARGE = types((128, 56, 56, 64), (3, 3, 64, 64))
LARGE_FLOPS = 2 * 128 * 56 * 56 * 9 * 64 * 64


def test_layers_are_named_by_their_weights_in_both_passes():
    def loss(model, x):
        for block in model["blocks"]:
            x = jnp.tanh(conv(x, block["w"] * 2))
        return x.sum()

    model = {"blocks": [{"w": W}, {"w": W + 1}]}
    report = jcc.plan("H100", jax.jit(jax.grad(jcc.accelerate(loss))), model, X)
    for operation in ("fprop", "wgrad"):
        names = {row.layer for row in report if row.operation == operation}
        assert names == {"blocks/0/w", "blocks/1/w"}


@pytest.mark.parametrize("route", [jcc.accelerate, lambda fn: fn], ids=["routed", "lax"])
def test_or_else_by_their_scopes(route):
    model = nn.Sequential([nn.Conv(8, (3, 3)), jnp.tanh, nn.Conv(8, (3, 3))])
    variables = jax.tree.map(jnp.zeros_like, jax.eval_shape(model.init, KEY, X))
    report = jcc.plan("H100", route(lambda x: model.apply(variables, x)), X)
    assert [row.layer for row in report] == ["Sequential/layers_0", "Sequential/layers_2"]
    assert all(row.source.startswith("test_report.py:") for row in report)


def test_or_else_by_their_lines_which_fold():
    def twice(x, w):
        x = jcc.conv(x, w)
        return jcc.conv(x, w)

    report, line = jcc.plan("H100", twice, X, W), twice.__code__.co_firstlineno
    assert [row.layer for row in report] == [f"test_report.py:{line + i}" for i in (1, 2)]
    _, folded, blank, *_ = str(report).splitlines()
    assert folded.split()[:6] == [report[0].layer, "and", "1", "more", "2", "fprop"] and not blank


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("/tmp/ipykernel_7/140207.py", "block (line 2 of its cell)"),
        ("/env/site-packages/zoo/layers.py", "zoo/layers.py:2"),
    ],
)
def test_a_line_in_a_notebook_or_a_library(file, source):
    names = {"conv": jcc.conv}
    exec(compile("def block(x, w):\n    return conv(x, w)", file, "exec"), names)
    assert jcc.plan("H100", names["block"], X, W)[0].source == source


def test_a_name_stays_text():
    name = "<img src=x>\n\x1b[2J$a$"
    report = jcc.plan("H100", jcc.accelerate(lambda p: conv(X, p[name])), {name: W})
    assert report[0].layer == name
    assert r"<img src=x>\n\x1b[2J$a$" in str(report).splitlines()[1]
    assert "<img" not in report._repr_html_() and "&lt;img" in report._repr_html_()


def test_the_plan_follows_the_card():
    (hopper,), (ampere,) = (jcc.plan(card, jcc.conv, *LARGE) for card in ("H100", "A100"))
    assert (hopper.engine, hopper.implementation, hopper.time) == ("hopper", "kernel", None)
    assert (ampere.engine, ampere.implementation) == ("cudnn", "cudnn")
    # The fold has more products than the layer, whose own make the floor.
    assert ampere.shapes[1] != LARGE[1].shape
    assert ampere.floor == pytest.approx(LARGE_FLOPS / 312e6)
    assert jcc.plan("sm_80", jcc.conv, *LARGE).floor is None


@pytest.mark.parametrize("local", [80, 90])
@pytest.mark.parametrize(("card", "reader"), [("H100", "backward"), ("A100", "bias_grad")])
def test_and_not_the_local_one_in_what_it_fuses(local, card, reader):
    def loss(x, w):
        return conv(jax.nn.elu(conv(jnp.sin(x), w) + x), -w).sum()

    with as_if_on(local):
        report = jcc.plan(card, jax.grad(jcc.accelerate(loss), (0, 1)), *LARGE)
    _, backward = (row for row in report if any("elu" in step for step in row.fused))
    assert backward.operation == reader


def test_a_layer_that_an_older_card_leaves_to_lax_says_so():
    (row,) = jcc.plan("Tesla T4", jcc.conv, *LARGE, activation="relu")
    assert (row.reason, row.stopped) == ("cuDNN has no fast bfloat16 engines on sm_75", None)


@pytest.mark.parametrize(
    ("card", "centred", "fused", "sums"),
    [
        ("H100", False, ("sum", "sum_of_squares"), []),
        ("H100", True, ("sum", "sum_of_squares"), [("bias", "square", "sum")]),
        ("A100", False, (), [("sum", "sum_of_squares")]),
    ],
)
def test_a_norm_s_statistics_are_fused_or_rows_that_read_x_once(card, centred, fused, sums):
    args = (*LARGE, *types((64,), (64,)))
    first, *rest = jcc.plan(card, jcc.accelerate(norms.block), *args, centred=centred)
    assert (first.operation, first.fused, first.stopped) == ("fprop", fused, None)
    assert [(row.operation, row.fused) for row in rest] == [("statistics", one) for one in sums]
    for row in rest:
        rate = 3.35e6 if card == "H100" else 2.039e6
        assert row.floor == pytest.approx(2 * LARGE[0].size / rate, rel=1e-3)
        assert row.layer.startswith("norms.py:") and "another pass" in row.stopped


def test_statistics_are_listed_without_a_gpu_too():
    with jax.default_device(jax.devices("cpu")[0]):
        _, row = jcc.explain(jcc.accelerate(norms.block), *norms.block_inputs())
    assert (row.operation, row.reason) == ("statistics", "not running on an NVIDIA GPU")


def test_upsampling_and_pooling():
    def fn(x, w):
        y = conv(x.repeat(2, 1).repeat(2, 2), w)
        return nn.max_pool(y, (2, 2), (2, 2))

    (row,) = jcc.plan("H100", jcc.accelerate(fn), *LARGE)
    assert row.fused == ("upsample",)
    assert "pooling at test_report.py:" in row.stopped


@pytest.mark.parametrize("route", [jcc.accelerate, lambda fn: fn], ids=["routed", "lax"])
def test_a_floor_counts_only_the_bytes_that_are_read(route):
    def strided(x, w):
        return lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    report = jcc.plan("H100", route(strided), *types((8, 64, 64, 64), (1, 1, 64, 64)))
    assert report.floor == pytest.approx(2 * (2 * 8 * 32 * 32 * 64 + 64 * 64) / 3.35e6)


def test_the_floor_of_float32_follows_the_precision():
    x, w = (jax.ShapeDtypeStruct(t.shape, "float32") for t in LARGE)
    for precision, rate in (("default", 156e6), ("highest", 19.5e6)):
        report = jcc.plan("A100", jcc.conv, x, w, precision=precision)
        assert report.floor == pytest.approx(LARGE_FLOPS / rate)
        assert "Runs in float32: 1." in str(report)


def test_totals_count_a_scan_s_turns_and_one_device_s_share():
    def deep(x, w):
        return lax.scan(lambda x, _: (jcc.conv(x, w), None), x, length=5)[0]

    report = jcc.plan("A100", deep, *LARGE)
    assert (report[0].runs, report.floor) == (5, pytest.approx(5 * LARGE_FLOPS / 312e6))
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "batch")
    x = LARGE[0].update(sharding=NamedSharding(mesh, PartitionSpec("batch")))
    assert jcc.plan("A100", deep, x, LARGE[1]).floor == pytest.approx(report.floor / mesh.size)


@pytest.mark.parametrize(
    ("steps", "runs", "time"),
    [
        ([("backward", "hopper:a"), ("dgrad", "cudnn:b")], [1, 0], 10),
        ([("dgrad", "cudnn:a"), ("wgrad", "split"), ("wgrad", "cudnn:b")], [1, 1, 0], 20),
    ],
)
def test_a_plan_inside_another_is_timed_once(monkeypatch, steps, runs, time):
    """The tuner's findings are made up, as it lists them."""

    def found(problem):
        return [(json.dumps(json.loads(problem) | {"op": op}), name, 0, 10.0) for op, name in steps]

    monkeypatch.setattr(calls, "native", lambda: SimpleNamespace(steps=found))
    monkeypatch.setattr(running, "planned_rows", calls.tuned_rows)
    report = jcc.plan(
        "H100", jax.grad(lambda *args: jcc.conv_bias_sigmoid(*args, None).sum(), (0, 1)), *LARGE
    )
    report = type(report)(report[len(steps) :], report.card)
    assert ([row.runs for row in report], report.time) == (runs, time)
    assert f"{time}.0 us, {time / report.floor:.2f}x their floor" in str(report)


@pytest.mark.ampere
@pytest.mark.gpu
def test_a_tuned_step_has_its_card_its_times_and_its_lines():
    device = jax.devices()[0]
    step = jax.grad(jcc.accelerate(lambda x, w: jnp.tanh(conv(x, w)).sum()), (0, 1))
    report = jcc.explain(step, *LARGE)
    assert report.card.name == device.device_kind and report.time > 0
    assert {row.source.partition(":")[0] for row in report} == {"test_accelerate.py"}


@pytest.mark.parametrize(
    ("card", "spellings"),
    [
        ("H100 SXM 80GB", ["h100", " H-100 ", "NVIDIA H100 80GB HBM3", "h100_sxm5"]),
        ("H100 PCIe 80GB", ["NVIDIA H100 PCIe", "h100-80gb-pcie"]),
        ("A100 SXM 40GB", ["NVIDIA A100-SXM4-40GB", "a100 40 GB"]),
        ("A100 PCIe 80GB", ["NVIDIA A100 80GB PCIe"]),
        ("A10 24GB", ["a10"]),
        ("RTX 4090 24GB", ["NVIDIA GeForce RTX 4090", "rtx4090", "4090"]),
        ("sm_90", ["SM90", "sm-90", "9.0", "sm_90a", "compute_90"]),
        ("sm_120", ["12.0", "120"]),
    ],
)
def test_a_card_s_name_in_any_spelling(card, spellings):
    assert {card_named(name).name for name in spellings} == {card}


def test_each_card_s_own_name_finds_it():
    assert tuple(card_named(card.name) for card in CARDS) == CARDS


@pytest.mark.parametrize("name", ["P100", "sm_61", "RTX 4090 Laptop GPU", "H100 40GB", "L40", ""])
def test_another_card_is_not_taken_for_a_known_one(name):
    with pytest.raises(ValueError, match=r"not a known card\. Name one of T4"):
        jcc.plan(name, conv, X, W)
    assert card_of(name, "8.9") == (name, 89, None)


def test_plan_takes_the_card_first():
    with pytest.raises(TypeError, match="the card is a name"):
        jcc.plan(conv, X, W)
