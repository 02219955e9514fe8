"""A convolution with the moments or the gate of its result, as one call on an NVIDIA GPU."""

from functools import partial
from typing import NamedTuple

from jax import Array, ShapeDtypeStruct, lax

from .._model.problem import Problem
from .._model.steps import Extent, Gate, Step
from . import gpu_path, workspace
from .borders import corrects_borders
from .concatenated import last_part
from .custom_call import custom_call, describe_steps
from .fusing import gates_as_it_writes, sums_as_it_writes, takes_prologue
from .lax_steps import Operands, apply_prologue
from .rewrites import REWRITES
from .rewrites.restatement import is_view, restate
from .route import families_with_gate
from .slicing import Slicing, slice_up

_IDENTITY = Step("scale", 1.0)


class _OneCall(NamedTuple):
    slicing: Slicing
    a: Array
    w: Array
    operands: Operands


def with_moments(
    problem: Problem, a: Array, w: Array, operands: Operands, extent: Extent, *, devices: int
) -> list[Array] | None:
    """The result, its sums and those of its squares. None if a pass of their own is better."""
    call = _as_one_call(problem, a, w, operands, devices)
    if not (call and sums_as_it_writes(call.slicing.problem, extent)):
        return None
    y, *sums = call_with_moments(*call, extent)
    return [y.reshape(problem.result_shape), *sums]


def call_with_moments(
    slicing: Slicing, a: Array, w: Array, operands: Operands, extent: Extent
) -> list[Array]:
    y, parts = custom_call(*gpu_path.stated_call(slicing, a, w, operands, extent)).values()
    sums = parts.sum(0) if extent == "channel" else lax.collapse(parts.swapaxes(0, 1), 1, 3)
    return [slicing.join(slicing.problem.result, y), *sums[:, None]]


def with_gate(
    problem: Problem,
    a: Array,
    w: Array,
    operands: Operands,
    gate: Gate,
    *,
    keeps: bool,
    devices: int,
) -> list[Array] | None:
    """The gate's product, and its input if it `keeps` that. None if XLA's pass is better."""
    call = _as_one_call(problem, a, w, operands, devices)
    if not (call and gates_as_it_writes(stated := call.slicing.problem)):
        return None
    fields, inputs, outputs = gpu_path.stated_call(*call)
    fields["gate"] = describe_steps(tuple(steps[0] if steps else _IDENTITY for steps in gate))
    fields["families"] = families_with_gate(stated)
    if not keeps:
        # In case the gate is faster apart.
        one_slice = stated.but(geometry=call.slicing.geometry)
        fields["workspace"] += workspace.room_for(one_slice, stated.result)
    *pixels, channels = outputs[stated.result].shape
    product = {"gated": ShapeDtypeStruct((*pixels, channels // 2), stated.dtype)}
    results = custom_call(fields, inputs, product | outputs if keeps else product)
    return [slices.reshape(*problem.result_shape[:-1], -1) for slices in results.values()]


def _as_one_call(
    problem: Problem, a: Array, w: Array, operands: Operands, devices: int
) -> _OneCall | None:
    """If the rewrites leave each sample and channel of the result where it is."""
    if problem.lax_reason or problem.geometry.empty or corrects_borders(problem):
        return None
    if problem.parts:
        run = partial(gpu_path.convolve, devices=devices)
        problem, a, w, operands = last_part(problem, a, w, operands, run)
    for rewrite in REWRITES:
        if not (restatement := rewrite(problem)):
            continue
        before, after = problem.result_shape, restatement.geometry.shape(problem.result)
        kept = (*before[:2], before[-1]) == (*after[:2], after[-1])
        if not (kept and is_view(getattr(restatement, problem.result), before)):
            return None
        problem, a, w, operands = restate(problem, restatement, a, w, operands)
    if not takes_prologue(problem):
        problem, a, w = apply_prologue(problem, a, w)
    slicing = slice_up(problem, devices)
    return _OneCall(slicing, a, w, operands) if slicing else None
