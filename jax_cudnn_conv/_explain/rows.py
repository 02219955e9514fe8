"""Walks a traced function and makes a row for each step of each convolution."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import conv_general_dilated_p
from jax.interpreters.partial_eval import dce_jaxpr

from .._api import general
from .._lowering.custom_call import custom_call_p
from .._lowering.real_forms import has_real_form
from .._model.architectures import architecture_of
from .._model.geometry import ceil_div
from .._model.problem import Problem, unsupported
from .._primitives.common import GPU_FORMS, OTHER_FORMS, gpu_form
from .._primitives.convolution import conv_p
from .._primitives.pullback import pullback_p
from .._primitives.sharded import LEFT_TO_XLA, Forms, key_of
from .._primitives.standalone import totals_p
from . import floors
from .calls import MOMENTS, differentiated, labels
from .cards import Card
from .names import Place
from .row import Row

_NO_GPU = "not running on an NVIDIA GPU"
_NOT_ROUTED = "calls lax directly; wrap it in accelerate"
_AFTER_STATISTICS = "A norm or gate waits for these sums, so another pass or layer applies it."


class Target(NamedTuple):
    card: Card | None
    call_rows: Callable[[str, int], Iterator[Row]]  # Of a custom call, given how often it runs.
    sharded: Forms | None = None


def rows_of(jaxpr: Jaxpr, target: Target, devices: int) -> list[tuple[Row, Place]]:
    # A jaxpr that several calls share is walked once.
    @cache
    def walk(jaxpr: Jaxpr, devices: int) -> list[tuple[Row, Place]]:
        found: list[tuple[Row, Place]] = []
        for eqn in dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0].eqns:
            found += [(row, place.within(eqn)) for row, place in inside(eqn, devices)]
        return found

    def inside(eqn: JaxprEqn, devices: int) -> list[tuple[Row, Place]]:
        if eqn.primitive is custom_call_p:
            runs = ceil_div(_types(eqn.invars)[0].shape[0], devices)
            return [(row, Place()) for row in target.call_rows(eqn.params["problem"], runs)]
        if eqn.primitive is conv_general_dilated_p:
            return [(_stock_row(eqn, target.card, devices), Place())]
        if eqn.primitive in GPU_FORMS:
            rows = _primitive_rows(eqn, target, devices)
            return [(row, Place()) for row in _with_floors(rows, eqn, target.card, devices)]
        manual = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ()))
        shards = prod(eqn.params["mesh"].shape[axis] for axis in manual)
        turns = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        return [
            (replace(row, runs=row.runs * turns), place)
            for inner in jaxprs_in_params(eqn.params)
            for row, place in walk(inner, devices // shards)
        ]

    return walk(jaxpr, devices)


def _types(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def _primitive_rows(eqn: JaxprEqn, target: Target, devices: int) -> list[Row]:
    problem: Problem | None = eqn.params.get("problem")
    reason, no_gpu = None, None if target.card else _NO_GPU
    types: Sequence[Any] = _types(eqn.invars)
    sharded = devices > 1 and (target.sharded or {}).get(key_of(eqn.primitive, eqn.params, types))
    if target.card:
        architecture = architecture_of(target.card.capability)
        problem = problem and problem.but(architecture=architecture)
        if not architecture.runs_kernels:
            no_gpu = f"sm_{architecture.capability} is older than this package's kernels"
    if eqn.primitive is conv_p and problem:
        reason = None if has_real_form(problem) else problem.lax_reason
        reason = reason or no_gpu or ("it is empty" if problem.geometry.empty else None)
    elif eqn.primitive is pullback_p:
        reason = unsupported(_types(eqn.invars)[0].dtype, 1) or no_gpu
        reason = 'implementation="xla"' if eqn.params["implementation"] == "xla" else reason
        reason = reason or (LEFT_TO_XLA if sharded else None)
    elif eqn.primitive is totals_p:
        reason = no_gpu or (LEFT_TO_XLA if sharded else None)
    if reason:
        return [_xla_row(eqn, "xla", reason)]
    form: Callable[..., Any] = partial(OTHER_FORMS[eqn.primitive], **eqn.params)
    if sharded:
        form, types, devices = sharded
    elif target.card:
        form = gpu_form(eqn.primitive, eqn.params, devices, architecture)
    lowered = jax.make_jaxpr(form)(*types).jaxpr
    rows = [row for row, _ in rows_of(lowered, target, devices)]
    if eqn.primitive is totals_p:
        return [_as_statistics(row, eqn) for row in rows]
    if eqn.primitive is not conv_p or not problem:
        return rows
    if rows:
        return [_with_steps_left_out(rows[0], problem), *rows[1:]]
    if problem.op == "wgrad" and problem.geometry.copies > 1:
        return [_xla_row(eqn, "matmul", "faster as a batched matrix product")]
    return [_xla_row(eqn, "xla", "the window meets only padding")]


def _with_steps_left_out(row: Row, problem: Problem) -> Row:
    left = Counter(labels(problem.prologue, problem.epilogue)) - Counter(row.fused)
    if not left:
        return row
    return replace(row, stopped=f"For this shape and engine, XLA runs {'+'.join(left.elements())}.")


def _as_statistics(row: Row, eqn: JaxprEqn) -> Row:
    """They run in the kernel of "bias_grad", with made-up steps that would mean nothing here."""
    steps = labels((), eqn.params["steps"])
    sums = MOMENTS if steps == ("square",) else (*steps, "sum")
    return replace(row, operation="statistics", fused=sums, stopped=_AFTER_STATISTICS)


def _with_floors(rows: list[Row], eqn: JaxprEqn, card: Card | None, devices: int) -> list[Row]:
    """The rows that a primitive's own calls gave share its floor."""
    if not (card and card.rates):
        return rows
    runs: Counter[str] = Counter()
    for row in rows:
        if row.runs and row.floor is None:
            runs[row.operation] += row.runs * devices
    each = {op: floors.of_primitive(card.rates, eqn, op, runs) / n for op, n in runs.items()}
    return [
        replace(row, floor=each[row.operation]) if row.runs and row.floor is None else row
        for row in rows
    ]


def _xla_row(eqn: JaxprEqn, engine: str, reason: str) -> Row:
    first = _types(eqn.invars)[0]
    if eqn.primitive in (pullback_p, totals_p):
        operation, shapes = "bias_grad", [first.shape]
        fused = labels((), differentiated(eqn.params["steps"], eqn.params["wanted"]))
    else:
        problem = eqn.params["problem"]
        operation, shapes = problem.op, [problem.geometry.shape(role) for role in "xwy"]
        fused = labels(problem.prologue, problem.epilogue)
    unstacked = tuple(shape[shape[0] == 1 :] for shape in shapes)
    row = Row(operation, unstacked, first.dtype.name, "xla", engine, fused, reason=reason)
    return _as_statistics(row, eqn) if eqn.primitive is totals_p else row


def _stock_row(eqn: JaxprEqn, card: Card | None, devices: int) -> Row:
    lhs, rhs, out = _types([*eqn.invars, *eqn.outvars])
    reason = general.reason_for_lax(lhs, rhs, eqn.params)
    operation = "dgrad" if max(eqn.params["lhs_dilation"], default=1) > 1 else "fprop"
    if not reason and general.is_weight_gradient(lhs, rhs, eqn.params):
        operation = "wgrad"
    shapes = (lhs.shape, rhs.shape, out.shape)
    floor = floors.of_lax(card.rates, eqn) / devices if card and card.rates else None
    reason = reason or _NOT_ROUTED
    return Row(operation, shapes, lhs.dtype.name, "xla", "xla", reason=reason, floor=floor)
