"""`explain` reports what each device ran. Four CPU devices stand in for GPUs."""

import jax
import pytest
from jax import P
from jax.sharding import AxisType

import jax_cudnn_conv as jcc
from jax_cudnn_conv._explain import calls, cards, running

from ..support import stand_in
from ..support.cases import Case
from ..support.meshes import mesh_of, place


@pytest.mark.usefixtures("cpu_custom_calls")
def test_rows_have_a_shard_with_its_halos(monkeypatch):
    monkeypatch.setattr(running, "is_nvidia", lambda _: True)
    monkeypatch.setattr(running, "card_of", lambda *_: cards.card_named("H100"))
    monkeypatch.setattr(running, "tuned_rows", calls.planned_rows)
    monkeypatch.setattr(type(jax.devices("cpu")[0]), "compute_capability", "9.0", raising=False)
    case, rows = Case((2, 16, 8), (3,), 8), P(None, "data")
    inputs = place(mesh_of(AxisType.Auto), case.inputs(), (rows, P(), P(), rows))
    stand_in.calls.clear()
    fprop, steps, dgrad, wgrad = jcc.explain(case.step, *inputs)
    assert (steps.implementation, steps.reason) == ("xla", "more than the batch may be sharded")
    assert (fprop.fused, fprop.shapes[0], fprop.runs) == (("bias", "sigmoid"), (2, 6, 8), 1)
    ran = {(p["op"], (p["batch"], *p["x_size"], p["channels"])) for p, _ in stand_in.calls}
    assert {(row.operation, row.shapes[0]) for row in (fprop, dgrad, wgrad)} == ran
