"""The rows of a custom call: what the tuner chose, or what the route offers it."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from .._lowering.custom_call import NORM_OPS
from .._model.steps import Step, Steps, operand_name
from .._runtime import native
from .row import Row

MOMENTS = ("sum", "sum_of_squares")
# The others run these, or are a last resort.
_OWN_FAMILIES = ("stencil", "banded", "hopper", "cudnn")


def tuned_rows(problem: str, runs: int) -> Iterator[Row]:
    # XLA drops a call whose result turns out not to matter, and then there are no steps.
    steps = [(json.loads(step), *rest) for step, *rest in native().steps(problem)]
    operations = [step[0]["op"] for step in steps]
    # An engine is listed before the plans that it runs, unless it does no more than run them.
    in_parts = operations[:1] != [json.loads(problem)["op"]]
    for i, (p, engine, workspace, microseconds) in enumerate(steps):
        own = i == 0 or (in_parts and operations[i] != operations[i - 1])
        yield _row(p, engine, workspace, microseconds or None, runs if own else 0)


def planned_rows(problem: str, runs: int) -> Iterator[Row]:
    p = json.loads(problem)
    families = (family for family in p.get("families", ()) if family in _OWN_FAMILIES)
    own = "norm" if p["op"] in NORM_OPS else "pointwise"
    yield _row(p, p.get("engine") or next(families, own), p["workspace"], None, runs)


def labels(prologue: Steps, epilogue: Steps) -> tuple[str, ...]:
    return (*(f"input_{step.kind}" for step in prologue), *(step.label for step in epilogue))


def differentiated(steps: Steps, wanted: Collection[str]) -> Steps:
    """An add is no work for a backward pass unless its operand's gradient is wanted."""
    return tuple(s for i, s in enumerate(steps) if not s.adds or operand_name(i) in wanted)


def _row(p: dict[str, Any], engine: str, workspace: int, time: float | None, runs: int) -> Row:
    y = (p["batch"], *p["y_size"], p["features"])
    shapes: tuple[tuple[int, ...], ...] = (y,)
    if p["op"] not in ("bias_grad", *NORM_OPS):
        w = (*p["window"], p["channels"] // p["groups"], p["features"])
        shapes = ((p["batch"], *p["x_size"], p["channels"]), w, y)
    prologue, epilogue = (tuple(Step(**s) for s in p.get(k, ())) for k in ("prologue", "epilogue"))
    if p["op"] in ("bias_grad", "backward", "norm_backward"):
        wanted = [role.replace("gradient", "operand") for role, _ in p["outputs"]]
        epilogue = differentiated(epilogue, wanted)
    implementation = "cudnn" if engine.startswith("cudnn") else "kernel"
    fused = (
        labels(prologue, epilogue) + MOMENTS * ("moments" in p) + ("gate",) * bool(p.get("gate"))
    )
    fused += ("residual",) * any(role == "carried" for role, _ in p["inputs"])
    fused += labels(tuple(Step(**step) for step in p.get("made_by", ())), ())
    op = "wgrad" if p["outputs"][0][0] == "dw" else p["op"]  # A backward call with no dx.
    return Row(op, shapes, p["dtype"], implementation, engine, fused, workspace, time, runs=runs)
