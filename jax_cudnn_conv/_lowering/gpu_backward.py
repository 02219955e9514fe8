"""The backward pass on an NVIDIA GPU as one call."""

from collections.abc import Sequence
from functools import cache, partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from .._model.dtypes import sum_dtype
from .._model.geometry import Role, Shape
from .._model.problem import Problem
from .._model.steps import Derivative
from . import borders, lax_steps, workspace
from .concatenated import backward_of_parts
from .custom_call import custom_call, describe_steps, gradient_role
from .each_copy import for_each_copy
from .fusing import BIAS, has_one_pass_backward
from .gpu_path import convolve, describe
from .lax_steps import Operands
from .rewrites import REWRITES, Rewrite, map_back
from .rewrites.restatement import is_view
from .route import runs_each_copy
from .slicing import Slicing, slice_up


def one_pass_backward(
    problem: Problem,
    named: dict[str, Array],
    bias_dtype: jnp.dtype | None,
    *,
    devices: int,
    rewrites: Sequence[Rewrite] = REWRITES,
) -> dict[str, Array]:
    """The gradients of w, of a if w is given, and of the bias if its dtype is. They may be wider
    than asked for. Empty if apart is better."""
    g, a = problem.geometry, problem.operands[0]
    if g.empty:
        return {}
    if problem.parts:
        each = partial(one_pass_backward, devices=devices)
        return backward_of_parts(problem, named, bias_dtype, each)
    if borders.corrects_borders(problem):
        return _bordered(problem, named, bias_dtype, devices)
    if runs_each_copy(problem.making("w")):
        run = partial(one_pass_backward, bias_dtype=bias_dtype, rewrites=rewrites)
        return for_each_copy(run, problem, named, devices=devices)
    wide_bias = None if bias_dtype is None else sum_dtype(bias_dtype)
    for index, rewrite in enumerate(rewrites):
        for_wgrad = rewrite(problem.making("w"))
        restatement = rewrite(problem.making(a)) if "w" in named else for_wgrad
        if not (restatement or for_wgrad):
            continue
        agreed = restatement and for_wgrad and restatement.geometry == for_wgrad.geometry
        if not (restatement and agreed and (map_bias := restatement.bias_of(problem.result))):
            return {}
        steps_back = problem.prologue or problem.junction
        if steps_back and not is_view(getattr(restatement, a), g.shape(a)):
            return {}  # XLA makes those steps part of the copy.
        maps = {name: getattr(restatement, role) for name, role in _sides(problem).items()}
        maps[BIAS] = map_bias
        inner = problem.with_wide_dw() if restatement.repeats_weights else problem
        gradients = one_pass_backward(
            inner.but(geometry=restatement.geometry),
            {name: maps[name](operand) for name, operand in named.items()},
            wide_bias,
            devices=devices,
            rewrites=rewrites[index + 1 :],
        )
        shapes = {"a": g.shape(a), "w": g.shape("w"), BIAS: _bias_shape(problem)}
        return {name: map_back(maps[name], shapes[name], one) for name, one in gradients.items()}
    slicing = slice_up(problem.making("w"), devices)
    if slicing is None or not has_one_pass_backward(problem, bias_dtype is not None):
        return {}
    if slicing.needs_wide_parts(devices):
        return one_pass_backward(
            problem.with_wide_dw(), named, bias_dtype, devices=devices, rewrites=()
        )
    return _call_backward(
        problem, slicing, named, wide_bias if slicing.of_batch > 1 else bias_dtype
    )


def _bordered(
    problem: Problem, named: dict[str, Array], bias_dtype: jnp.dtype | None, devices: int
) -> dict[str, Array]:
    """The saved value is right at the borders too, so dz and the bias gradient are."""
    if problem.op != "fprop" or not borders.corrects_borders(problem.making("w")):
        return {}
    gradients = one_pass_backward(borders.zero_padded(problem), named, bias_dtype, devices=devices)
    if not gradients:
        return {}

    @cache
    def dz(ends: borders.Ends) -> Array:
        short = {name: ends.cut("y", named[name]) for name in ("dy", "saved") if name in named}
        found = lax_steps.pull_back(
            Derivative(problem.epilogue, ["z"]), problem.saved_at, named | short
        )
        return found["z"].astype(problem.dtype)

    run = partial(convolve, devices=devices)

    def for_dx(ends: borders.Ends) -> tuple[Array, Array, Operands]:
        back = problem.input_gradient(), lax_steps.operands_back(problem, named)
        return dz(ends), named["w"], borders.shortened_operands(ends, *back)

    def for_dw(ends: borders.Ends) -> tuple[Array, Array, Operands]:
        return ends.cut("x", named["a"]), dz(ends), ()

    if "a" in gradients:
        gradients["a"] = borders.with_borders(problem.input_gradient(), gradients["a"], for_dx, run)
    gradients["w"] = borders.with_borders(problem.weight_gradient(), gradients["w"], for_dw, run)
    return gradients


def _sides(problem: Problem) -> dict[str, Role]:
    a, result = problem.operands[0], problem.result
    return {"dy": result, "saved": result, "a": a, "w": "w", "carried": a}


def _bias_shape(problem: Problem) -> Shape:
    return problem.geometry.copies, problem.result_shape[-1]


def _call_backward(
    problem: Problem, slicing: Slicing, named: dict[str, Array], bias_dtype: jnp.dtype | None
) -> dict[str, Array]:
    sides, one_slice = _sides(problem), problem.but(geometry=slicing.geometry)
    roles = {"dy": "y", "saved": "saved", "a": "x", "w": "w", "carried": "carried"}
    inputs = {roles[name]: slicing.cut(sides[name], named[name]) for name in roles if name in named}
    if BIAS in named:
        inputs[BIAS] = slicing.repeat(named[BIAS])
    outputs = {}
    if "w" in named:
        outputs["dx"] = ShapeDtypeStruct(slicing.slice_shape(sides["a"]), problem.dtype)
    outputs["dw"] = ShapeDtypeStruct(slicing.slice_shape("w"), problem.dtype_of("w"))
    if bias_dtype is not None:
        outputs[gradient_role(BIAS)] = ShapeDtypeStruct(_bias_shape(one_slice)[1:], bias_dtype)
    description = describe(slicing, "backward") | {
        "prologue": describe_steps(problem.prologue),
        "epilogue": describe_steps(problem.epilogue),
        "made_by": describe_steps(problem.made_by),
        "transposed": problem.op == "dgrad",
        "saved_at": problem.saved_at,
        "workspace": workspace.for_backward(one_slice),
    }
    joins = {
        "dx": ("a", partial(slicing.join, sides["a"])),
        "dw": ("w", partial(slicing.join, "w")),
        gradient_role(BIAS): (BIAS, partial(map_back, slicing.repeat, _bias_shape(problem))),
    }
    results = custom_call(description, inputs, outputs)
    return {name: join(results[role]) for role, (name, join) in joins.items() if role in results}
