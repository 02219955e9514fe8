"""Each device's share of a layer that is sharded by more than its batch, on four CPU devices."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

from ..support.blocks import Block
from ..support.cases import assert_close
from ..support.meshes import mesh_of, run

pytestmark = pytest.mark.usefixtures("cpu_custom_calls")

LINE = Block((2, 16, 8), (3,), 8, activation="silu")
# The mesh's order is ("a", "b"), and neighbours along ("b", "a") are not its own.
ROWS, CHANNELS = P(None, ("b", "a")), P(None, None, ("b", "a"))
SPATIAL = {
    "strided": LINE.but(strides=2, window=(5,), residual="before", input_activation="silu"),
    "halos_from_three_devices": LINE.but(dilation=5, padding="CAUSAL", groups=8),
    "uneven": LINE.but(x=(2, 19, 8), padding="VALID", input_activation="sigmoid", scale="sample"),
    "cropped": LINE.but(padding=((-3, 6),), dtype="float64"),
    "transposed": LINE.but(transposed=True, strides=2, window=(4,), dtype="bfloat16"),
    "shards_between_strides": LINE.but(x=(2, 6, 8), transposed=True, strides=3, residual="after"),
}


def step_on(case, x_spec, w_spec, y_spec):
    """Only a constraint can shard an axis that its devices do not divide."""
    mesh = mesh_of(AxisType.Auto, (2, 2), ("a", "b"))

    def constrained(array, spec):
        return lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def layer(x, w, operands):
        y = case.layer(constrained(x, x_spec), constrained(w, w_spec), operands)
        return constrained(y, y_spec)

    def step(x, w, operands, dy):
        y, pullback = jax.vjp(layer, x, w, operands)
        return y, *pullback(dy)

    return step


def checked(case, *specs):
    inputs = case.inputs()
    with jax.enable_x64(case.dtype == "float64"):
        found = run(step_on(case, *specs), inputs)
    case.compare(found.results, case.expected(*inputs), inputs[3])
    assert {p["op"] for p, _ in found.calls} == {"fprop", "dgrad", "wgrad"}
    return found


@pytest.mark.ampere
@pytest.mark.parametrize("name", SPATIAL)
def test_halos_are_exchanged(name):
    found = checked(SPATIAL[name], ROWS, P(), ROWS)
    # A result that the devices do not divide is gathered to leave the program.
    y, dx, _, of_operands = found.results
    uneven = [r for r in (y, dx, of_operands.get("residual")) if r is not None and r.shape[1] % 4]
    assert [kind for kind, _, _ in found.collectives].count("all-gather") <= len(uneven)
    assert "collective-permute" in found.kinds


def test_two_sharded_axes_exchange_their_corners():
    case, spec = Block((1, 8, 6, 8), (3, 3), 8, strides=(2, 1)), P(None, "a", "b")
    assert checked(case, spec, P(), spec).kinds == {"collective-permute", "all-reduce"}


def test_the_steps_wait_for_the_sum_over_sharded_channels():
    found = checked(LINE.but(residual="before"), CHANNELS, P(None, ("b", "a")), CHANNELS)
    assert "reduce-scatter" in found.kinds
    assert {p["channels"] for p, _ in found.calls} == {2}


def test_channels_that_the_devices_do_not_divide():
    checked(LINE.but(x=(2, 4, 7), features=5), CHANNELS, P(None, ("b", "a")), P())


def test_a_group_is_never_cut():
    found = checked(LINE.but(groups=2), CHANNELS, CHANNELS, CHANNELS)
    assert {(p["channels"], p["groups"]) for p, _ in found.calls} == {(4, 1)}


def test_copies_and_rows_are_sharded_together():
    mesh, sets = mesh_of(AxisType.Explicit, (2, 2), ("a", "b")), [LINE.inputs(i) for i in (0, 1)]
    stacked = jax.tree.map(lambda *each: np.stack(each), *sets)
    data = P("a", None, "b")
    with jax.set_mesh(mesh):
        found = run(jax.vmap(LINE.step), jax.device_put(stacked, (data, P("a"), P("a"), data)))
    assert found.kinds == {"collective-permute", "all-reduce"}
    for i, own in enumerate(sets):
        results = jax.tree.map(partial(np.take, indices=i, axis=0), jax.device_get(found.results))
        LINE.compare(results, LINE.expected(*own), own[3])


@pytest.mark.parametrize("where", ["export", "shard_map"])
def test_lax_runs_where_xla_cannot_call_back(where):
    case, mesh = LINE.but(bias=None), mesh_of(AxisType.Auto, (2, 2), ("a", "b"))
    inputs = case.inputs()
    with jax.set_mesh(mesh):
        x, w = jax.device_put(inputs[:2], (P("a", "b"), P()))
        layer = jax.jit(lambda x, w: case.layer(x, w, {}))
        if where == "export":
            layer = jax.export.export(layer, platforms=["cpu"])(x, w).call
        else:
            layer = jax.shard_map(layer, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
        found = run(layer, (x, w))
    assert_close(found.results, case.expected(*inputs)[0])
    assert (found.kinds, found.calls) == ({"collective-permute"}, [])
