"""A layer's two derivatives written out in parts: convolutions, and the steps around them."""

from collections.abc import Collection, Mapping
from typing import Any

from jax import Array, lax

from .._lowering import lax_steps
from .._model.dtypes import widen
from .._model.problem import Problem
from .._model.steps import Derivative, operand_name
from .convolution import convolve, make
from .pullback import pull_back

Named = Mapping[str, Array]


def residuals(
    problem: Problem, wanted: Collection[str], known: Mapping[str, Any]
) -> dict[str, Any]:
    """What the derivatives for the `wanted` inputs need of those that are `known`.

    Without "saved", the convolution is run again, and `problem.saved_at` is 0.
    """
    derivative = Derivative(problem.epilogue, wanted)
    again = bool(derivative.values_read) and "saved" not in known
    reads_input = bool(problem.prologue or problem.made_by)
    needed = {
        "saved": bool(derivative.values_read) and not again,
        "a": again or "w" in wanted or ("a" in wanted and reads_input),
        "w": again or "a" in wanted,
    }
    names = [*filter(needed.get, needed), *derivative.operands_read(problem.saved_at)]
    return {name: known[name] for name in names}


def _with_saved(problem: Problem, wanted: Collection[str], named: Named) -> Named:
    if "saved" in named or not Derivative(problem.epilogue, wanted).values_read:
        return named
    return {**named, "saved": convolve(problem.until(0), named)[0]}


def _through_prologue(problem: Problem, dot: Array, a: Array) -> Array:
    """Its derivative is a factor at each position, so this serves both directions."""
    named = {"saved": a}
    return lax_steps.push_forward(problem.prologue, 0, named, {"z": dot}, a.shape).astype(a.dtype)


def through_junction(problem: Problem, dot: Array, named: Named) -> Array:
    """In either direction."""
    if not problem.made_by:
        return dot
    return lax_steps.push_forward(
        problem.made_by, 1, {"saved": named["a"]}, {"z": dot}, dot.shape
    ).astype(dot.dtype)


def joined(problem: Problem, da: Array, named: Named) -> Array:
    """Written out, or XLA would compute it again for each of its readers."""
    total = da + named["carried"] if problem.carries else da
    return lax.optimization_barrier(through_junction(problem, total, named))


def _activated(problem: Problem, a: Array) -> Array:
    return lax_steps.values(problem.prologue, a)[-1].astype(a.dtype) if problem.prologue else a


def through_epilogue(problem: Problem, wanted: Collection[str], named: Named) -> dict[str, Array]:
    """The gradients of the steps' operands and, as "z", that of the product."""
    of_steps = tuple(dict.fromkeys("z" if name in ("a", "w") else name for name in wanted))
    return pull_back(
        Derivative(problem.epilogue, of_steps),
        problem.saved_at,
        _with_saved(problem, wanted, named),
        problem.for_gradients().dtype,
        problem.implementation,
    )


def through_product(
    problem: Problem, wanted: Collection[str], dz: Any, named: Named, *, fused: bool
) -> dict[str, Array]:
    """If `fused`, the prologue and the junction go into dgrad and wgrad, which can then only be
    lowered."""
    linear, (a, _), gradients = problem.for_gradients(), problem.operands, {}
    fused = fused and linear.dtype == problem.dtype and bool(problem.prologue or problem.junction)
    if "a" in wanted and fused:
        operands = {
            operand_name(i): x for i, x in enumerate(lax_steps.operands_back(linear, named))
        }
        (da,) = convolve(linear.input_gradient(), operands | {"a": dz, "w": named["w"]})
        gradients["a"] = lax.optimization_barrier(da) if problem.junction else da
    elif "a" in wanted:
        da = make(linear, a, {problem.result: dz, "w": named["w"]})
        da = _through_prologue(problem, da, named["a"]) if problem.prologue else da
        gradients["a"] = joined(problem, da, named) if problem.junction else da
    if "w" in wanted and fused:
        sides = {problem.result: dz, a: named["a"]}
        gradients["w"] = convolve(linear.weight_gradient(), {"a": sides["x"], "w": sides["y"]})[0]
    elif "w" in wanted:
        gradients["w"] = make(linear, "w", {problem.result: dz, a: _activated(problem, named["a"])})
    return gradients


def tangent(problem: Problem, dots: Named, named: Named) -> Array:
    a, _ = problem.operands
    terms = []
    if "a" in dots:
        dot = _through_prologue(problem, dots["a"], named["a"]) if problem.prologue else dots["a"]
        terms.append(make(problem, problem.result, {a: dot, "w": named["w"]}))
    if "w" in dots:
        operands = {a: _activated(problem, named["a"]), "w": dots["w"]}
        terms.append(make(problem, problem.result, operands))
    of_steps = {name: dot for name, dot in dots.items() if name not in ("a", "w")}
    if terms:
        of_steps["z"] = sum(map(widen, terms[1:]), widen(terms[0]))
    kept = _with_saved(problem, dots, named)
    total = lax_steps.push_forward(
        problem.epilogue, problem.saved_at, kept, of_steps, problem.result_shape
    )
    return total.astype(problem.result_dtype)
