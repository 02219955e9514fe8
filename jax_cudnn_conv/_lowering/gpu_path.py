"""What a convolution becomes on an NVIDIA GPU: rewrites in plain JAX around a custom call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax import Array, ShapeDtypeStruct, lax

from .._model.dtypes import sum_dtype
from .._model.problem import Problem
from .._model.steps import Extent, Step, operand_name
from . import lax_steps, workspace
from .borders import convolve_bordered, corrects_borders
from .concatenated import convolve_parts
from .custom_call import custom_call, describe_steps
from .each_copy import for_each_copy
from .fusing import fuses_steps_back, reads_by_line, takes_prologue, writes_wide_result
from .halving import convolve_halves
from .lax_steps import Operands
from .rewrites import REWRITES, Convolve, Rewrite, run_restated, run_until
from .rewrites.per_example import matrix_products, uses_matrix_products
from .route import route, runs_each_copy
from .slicing import Slicing, slice_up


def convolve(
    problem: Problem,
    a: Array,
    b: Array,
    operands: Operands,
    *,
    devices: int,
    rewrites: Sequence[Rewrite] = REWRITES,
) -> list[Array]:
    """a and b are in the problem's dtype, and its result is no narrower."""
    if problem.geometry.empty:
        return lax_steps.convolve_nothing(problem, operands)
    if problem.parts:
        return convolve_parts(problem, a, b, operands, partial(convolve, devices=devices))
    if corrects_borders(problem):
        return convolve_bordered(problem, a, b, operands, partial(convolve, devices=devices))
    if uses_matrix_products(problem):
        return [matrix_products(*lax_steps.apply_prologue(problem, a, b))]
    if runs_each_copy(problem):
        run = partial(convolve, rewrites=rewrites)
        return for_each_copy(run, problem, a, b, operands, devices=devices)
    for index, rewrite in enumerate(rewrites):
        if restatement := rewrite(problem):
            rest = partial(convolve, devices=devices, rewrites=rewrites[index + 1 :])
            return run_restated(problem, restatement, a, b, operands, rest)

    as_stated = partial(convolve, devices=devices, rewrites=())
    if not takes_prologue(problem):
        problem, a, b = lax_steps.apply_prologue(problem, a, b)
    if any(step.pulls_back for step in problem.epilogue) and not fuses_steps_back(problem):
        return run_until(0, problem, a, b, operands, as_stated)
    if problem.wide and not writes_wide_result(problem):
        return _in_tf32(problem, a, b, operands, as_stated)
    slicing = slice_up(problem, devices)
    if slicing is None:
        return convolve_halves(problem, a, b, operands, partial(convolve, devices=devices))
    if problem.op == "wgrad" and slicing.needs_wide_parts(devices):
        return [as_stated(problem.with_wide_dw(), a, b, operands)[0].astype(problem.result_dtype)]
    if _is_bare_product(problem):
        g = problem.geometry
        swapped = problem.but(geometry=g.but(channels=g.features, features=g.channels))
        return [call(replace(slicing, problem=swapped), b, a, operands)[0].swapaxes(-1, -2)]
    return call(slicing, a, b, operands)


def _is_bare_product(problem: Problem) -> bool:
    """Whether a wgrad's sides may trade places, so that cuDNN writes dw as JAX stores it."""
    g = problem.geometry
    plain = problem.op == "wgrad" and g.copies == 1 and not problem.options.engines
    return plain and g.is_product and not route(problem).ours


def _in_tf32(
    problem: Problem, a: Array, b: Array, operands: Operands, run: Convolve
) -> list[Array]:
    """TF32 holds every 16-bit value, so the products are the same."""
    dtype = problem.result_dtype
    widened = problem.but(dtype=dtype, stored=(), precision=lax.Precision.DEFAULT)
    return run(widened, a.astype(dtype), b.astype(dtype), operands)


def call(slicing: Slicing, a: Array, b: Array, operands: Operands) -> list[Array]:
    """The result, and then the saved value."""
    results = custom_call(*stated_call(slicing, a, b, operands))
    return [slicing.join(slicing.problem.result, slices) for slices in results.values()]


def stated_call(
    slicing: Slicing, a: Array, b: Array, operands: Operands, moments: Extent | None = None
) -> tuple[dict[str, Any], dict[str, Array], dict[str, ShapeDtypeStruct]]:
    """The arguments of `custom_call`. The operands of the epilogue come before any of the
    prologue."""
    problem, one_slice = slicing.problem, slicing.problem.but(geometry=slicing.geometry)
    inputs: dict[str, Array] = {r: slicing.cut(r, x) for r, x in zip(problem.operands, (a, b))}
    by_line, epilogue = not moments and reads_by_line(problem), list(problem.epilogue)
    for i, (step, operand) in enumerate(zip(problem.epilogue + problem.prologue, operands)):
        if operand is not None:
            if by_line and step.by_line:
                lines = lax.index_in_dim(operand, 0, -2, keepdims=False)
                operand, epilogue[i] = lax.collapse(lines, 1, -1), replace(step, extent="sample")
            operand = _as_read(step, operand, problem)
            by_channel = step.extent == "channel"
            side = problem.result if i < len(problem.epilogue) else problem.prologue_of
            cut = slicing.repeat if by_channel else partial(slicing.cut, side)
            inputs[operand_name(i)] = cut(operand)
    result = ShapeDtypeStruct(slicing.slice_shape(problem.result), problem.result_dtype)
    description = describe(slicing, problem.op) | {
        "prologue": describe_steps(problem.prologue),
        "prologue_of": problem.prologue_of if problem.prologue else None,
        "epilogue": describe_steps(tuple(epilogue)),
        "by_line": by_line,
        "saved_at": problem.saved_at if problem.keeps else None,
        "moments": moments,
        "workspace": workspace.for_convolution(one_slice, moments),
    }
    outputs = dict.fromkeys([problem.result, "saved"][: 1 + problem.keeps], result)
    if moments:
        _, *shape = Step("add", extent=moments).operand_shape(one_slice.result_shape)
        outputs["moments"] = ShapeDtypeStruct((2, *shape), sum_dtype(problem.dtype))
    return description, inputs, outputs


def _as_read(step: Step, operand: Array, problem: Problem) -> Array:
    """No buffer of a call is narrower than its data, and cuDNN's precompiled engines take no wider
    one."""
    narrower = operand.dtype.itemsize < problem.dtype.itemsize
    for_cudnn = step.rounded and not route(problem).ours
    return operand.astype(problem.dtype) if narrower or for_cudnn else operand


def describe(slicing: Slicing, op: str) -> dict[str, Any]:
    problem, g = slicing.problem, slicing.geometry
    stacked = g.groups > problem.geometry.groups
    return {
        "op": op,
        "dtype": problem.dtype.name,
        "batch": g.copies * g.batch,
        "copies": g.copies > 1 and g.copies,
        "channels": g.channels,
        "features": g.features,
        "groups": g.groups,
        "x_size": [axis.x for axis in g.axes],
        "y_size": [axis.y for axis in g.axes],
        "window": [axis.window for axis in g.axes],
        "strides": [axis.stride for axis in g.axes],
        "dilation": [axis.dilation for axis in g.axes],
        "pad_low": [axis.pad_low for axis in g.axes],
        "taps_major": route(problem).ours,
        "isolated_groups": stacked or g.keeps_groups_apart,
        "tf32": problem.tensor_cores and problem.dtype.itemsize == 4,
        "families": route(problem).families,
        "autotune": problem.options.autotune,
        "deterministic": bool(problem.options.deterministic),
        "engine": problem.options.engine(op),
    }
