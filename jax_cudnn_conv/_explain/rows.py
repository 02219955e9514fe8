"""Walks a traced function and makes a row for each step of each convolution."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import conv_general_dilated_p
from jax.interpreters.partial_eval import dce_jaxpr

from .._api import general
from .._lowering.custom_call import custom_call_p
from .._model.problem import Problem, unsupported
from .._model.steps import Step, Steps, operand_name
from .._primitives.common import GPU_FORMS, OTHER_FORMS, gpu_form
from .._primitives.convolution import conv_p
from .._primitives.pullback import pullback_p
from .._runtime import architecture, native
from .report import Row

_NO_GPU = "not running on an NVIDIA GPU"
_NOT_ROUTED = "calls lax directly; wrap it in accelerate"


def rows_of(jaxpr: Jaxpr, on_gpu: bool, devices: int) -> list[Row]:
    # A jaxpr that several calls share is walked once.
    @cache
    def walk(jaxpr: Jaxpr, devices: int) -> list[Row]:
        rows: list[Row] = []
        for eqn in dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0].eqns:
            if eqn.primitive is custom_call_p:
                rows += _engine_rows(eqn.params["problem"])
            elif eqn.primitive is conv_general_dilated_p:
                rows.append(_stock_row(eqn))
            elif eqn.primitive in GPU_FORMS:
                rows += _primitive_rows(eqn, on_gpu, devices)
            else:
                manual = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ()))
                shards = prod(eqn.params["mesh"].shape[axis] for axis in manual)
                for inner in jaxprs_in_params(eqn.params):
                    rows += walk(inner, devices // shards)
        return rows

    return walk(jaxpr, devices)


def _types(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def _primitive_rows(eqn: JaxprEqn, on_gpu: bool, devices: int) -> list[Row]:
    problem: Problem | None = eqn.params.get("problem")
    reason = None
    if eqn.primitive is conv_p and problem:
        reason = problem.lax_reason or (None if on_gpu else _NO_GPU)
        reason = reason or ("it is empty" if problem.geometry.empty else None)
    elif eqn.primitive is pullback_p:
        reason = unsupported(_types(eqn.invars)[0].dtype, 1) or (None if on_gpu else _NO_GPU)
        reason = 'implementation="xla"' if eqn.params["implementation"] == "xla" else reason
    if reason:
        return [_xla_row(eqn, "xla", reason)]
    form: Callable[..., Any] = partial(OTHER_FORMS[eqn.primitive], **eqn.params)
    if on_gpu:
        form = gpu_form(eqn.primitive, eqn.params, devices, architecture(jax.local_devices()[0]))
    rows = rows_of(jax.make_jaxpr(form)(*_types(eqn.invars)).jaxpr, on_gpu, devices)
    if rows or eqn.primitive is not conv_p:
        return rows
    if problem and problem.op == "wgrad" and problem.geometry.copies > 1:
        return [_xla_row(eqn, "matmul", "faster as a batched matrix product")]
    return [_xla_row(eqn, "xla", "the window meets only padding")]


def _fused(prologue: Steps, epilogue: Steps) -> tuple[str, ...]:
    return (*(f"input_{step.kind}" for step in prologue), *(step.label for step in epilogue))


def _differentiated(steps: Steps, wanted: Collection[str]) -> Steps:
    """An add is no work for a backward pass unless its operand's gradient is wanted."""
    return tuple(s for i, s in enumerate(steps) if not s.adds or operand_name(i) in wanted)


def _xla_row(eqn: JaxprEqn, engine: str, reason: str) -> Row:
    first = _types(eqn.invars)[0]
    if eqn.primitive is pullback_p:
        operation, shapes = "bias_grad", [first.shape]
        fused = _fused((), _differentiated(eqn.params["steps"], eqn.params["wanted"]))
    else:
        problem = eqn.params["problem"]
        operation, shapes = problem.op, [problem.geometry.shape(role) for role in "xwy"]
        fused = _fused(problem.prologue, problem.epilogue)
    unstacked = tuple(shape[shape[0] == 1 :] for shape in shapes)
    return Row(operation, unstacked, first.dtype.name, "xla", engine, fused, reason=reason)


def _stock_row(eqn: JaxprEqn) -> Row:
    lhs, rhs, out = _types([*eqn.invars, *eqn.outvars])
    reason = general.reason_for_lax(lhs, rhs, eqn.params)
    operation = "dgrad" if max(eqn.params["lhs_dilation"], default=1) > 1 else "fprop"
    if not reason and general.is_weight_gradient(lhs, rhs, eqn.params):
        operation = "wgrad"
    shapes = (lhs.shape, rhs.shape, out.shape)
    return Row(operation, shapes, lhs.dtype.name, "xla", "xla", reason=reason or _NOT_ROUTED)


def _engine_rows(problem: str) -> Iterator[Row]:
    # XLA drops a call whose result turns out not to matter, and then there are no steps.
    for step, engine, workspace, microseconds in native().steps(problem):
        p = json.loads(step)
        y = (p["batch"], *p["y_size"], p["features"])
        shapes: tuple[tuple[int, ...], ...] = (y,)
        if p["op"] != "bias_grad":
            w = (*p["window"], p["channels"] // p["groups"], p["features"])
            shapes = ((p["batch"], *p["x_size"], p["channels"]), w, y)
        prologue, epilogue = (tuple(Step(**s) for s in p[key]) for key in ("prologue", "epilogue"))
        if p["op"] in ("bias_grad", "backward"):
            wanted = [role.replace("gradient", "operand") for role, _ in p["outputs"]]
            epilogue = _differentiated(epilogue, wanted)
        yield Row(
            p["op"],
            shapes,
            p["dtype"],
            "cudnn" if engine.startswith("cudnn") else "kernel",
            engine,
            _fused(prologue, epilogue),
            workspace,
            microseconds or None,
        )
