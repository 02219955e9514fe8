"""activation(conv(a, w) + bias) as a `jax.custom_vjp` that forward mode can use too."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._lowering.kernel_rules import recomputes_preactivation
from .._model.activations import ACTIVATIONS
from .._model.problem import Problem
from . import backward, convolve, residuals
from .derivatives import INPUTS, Names, convolve_saveably


def layer(problem: Problem, a: Array, b: Array, bias: Array | None) -> Array:
    if bias is None and problem.activation == "identity":
        # As the bare primitive it can be transposed, like lax's.
        return convolve(problem, a, b)[0]
    return _fused(problem, a, b, bias)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_vjp(problem: Problem, wanted: Names, a: Array, w: Array, bias: Array | None) -> Array:
    return convolve(problem, a, w, bias)[0]


def _forward(
    problem: Problem, wanted: Names, a: Array, w: Array, bias: Array | None
) -> tuple[Array, dict[str, Array]]:
    recompute = recomputes_preactivation(problem) and wanted[:2] == ("a", "w")
    keep = ACTIVATIONS[problem.activation].saves_preactivation and not recompute
    results = convolve_saveably(problem.but(keep_preactivation=keep), a, w, bias)
    known = {"a": a, "w": w, "bias": bias} | ({} if recompute else {"saved": results[-1]})
    return results[0], residuals(problem, wanted, known)


def _backward(
    problem: Problem, wanted: Names, kept: dict[str, Array], dy: Array
) -> tuple[Any, ...]:
    gradients = backward(problem, wanted, dy, kept)
    return tuple(gradients.get(name) for name in INPUTS)


_with_vjp.defvjp(_forward, _backward)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(problem: Problem, a: Array, w: Array, bias: Array | None) -> Array:
    return _with_vjp(problem, INPUTS[: 2 if bias is None else 3], a, w, bias)


@partial(_fused.defjvp, symbolic_zeros=True)
def _fused_jvp(problem: Problem, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The pullback's transpose. Reverse mode transposes it back, and so runs `_backward`."""
    inputs = dict(zip(INPUTS, primals))
    dots = {
        name: dot
        for name, dot in zip(INPUTS, tangents)
        if dot is not None and not isinstance(dot, SymbolicZero)
    }
    y, pullback = jax.vjp(
        lambda moving: _with_vjp(problem, tuple(dots), *(inputs | moving).values()),
        {name: inputs[name] for name in dots},
    )
    return y, jax.linear_transpose(pullback, y)((dots,))[0]
