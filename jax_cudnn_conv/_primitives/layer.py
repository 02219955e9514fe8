"""A convolution with its steps, as a `jax.custom_vjp` that forward mode can use too."""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._lowering.fusing import recomputes_saved
from .._model.kinds import AFFINE
from .._model.problem import Problem
from .._model.steps import Derivative
from .common import Names, keeping_64_bits
from .convolution import convolve, input_names
from .derivatives import backward, saveable
from .parts import Named, residuals


def layer(problem: Problem, inputs: Named) -> Array:
    """`inputs` go by `input_names`."""
    if not problem.prologue and all(step.kind in AFFINE for step in problem.epilogue):
        # As the bare primitive it can be transposed, like lax's.
        return convolve(problem, inputs)[0]
    return _fused(problem, inputs)


def _saving(problem: Problem, wanted: Names) -> tuple[Problem, bool]:
    """The problem with its saved value chosen, and whether that is computed again instead."""
    problem = problem.but(saved_at=Derivative(problem.epilogue, wanted).saved_at)
    return (
        (problem.but(saved_at=0), True) if recomputes_saved(problem, wanted) else (problem, False)
    )


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_vjp(problem: Problem, wanted: Names, inputs: Named) -> Array:
    return convolve(problem, inputs)[0]


def _forward(problem: Problem, wanted: Names, inputs: Named) -> tuple[Array, Named]:
    saving, again = _saving(problem, wanted)
    results = saveable(convolve(problem if again else saving, inputs))
    known = {**inputs, **({} if again else {"saved": results[-1]})}
    return results[0], residuals(saving, wanted, known)


def _backward(problem: Problem, wanted: Names, kept: Named, dy: Array) -> tuple[Any, ...]:
    gradients = backward(_saving(problem, wanted)[0], wanted, dy, kept)
    return ({name: gradients.get(name) for name in input_names(problem)},)


_with_vjp.defvjp(keeping_64_bits(_forward), keeping_64_bits(_backward))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(problem: Problem, inputs: Named) -> Array:
    return _with_vjp(problem, input_names(problem), inputs)


@partial(_fused.defjvp, symbolic_zeros=True)
@keeping_64_bits
def _fused_jvp(problem: Problem, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The pullback's transpose. Reverse mode transposes it back, and so runs `_backward`."""
    (inputs,), (given,) = primals, tangents
    dots = {n: given[n] for n in input_names(problem) if not isinstance(given[n], SymbolicZero)}
    y, pullback = jax.vjp(
        lambda moving: _with_vjp(problem, tuple(dots), inputs | moving),
        {name: inputs[name] for name in dots},
    )
    return y, jax.linear_transpose(pullback, y)((dots,))[0]
