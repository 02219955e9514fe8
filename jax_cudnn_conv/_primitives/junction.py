"""A layer that passes its input on to that input's other readers.

Their gradient then comes back through the layer, whose dgrad adds it to its own as it writes. If
the input is an activation's result, that activation's derivative is taken there too.
"""

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._model.problem import Problem
from .._model.steps import Derivative, Extent
from .common import keeping_64_bits
from .convolution import convolve, input_names
from .derivatives import saveable, tangents_of
from .moments import convolve_with_moments
from .parts import Named, through_junction


@jax.custom_jvp
def relu_before_junction(z: Array) -> Array:
    """Its derivative is left to the junction, which must be its only reader."""
    return jax.nn.relu(z)


relu_before_junction.defjvp(lambda z, dot: (relu_before_junction(z[0]), dot[0]))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activated(problem: Problem, a: Array) -> Array:
    """The other half of an activation before a junction."""
    return a


@_activated.defjvp
@keeping_64_bits
def _activated_jvp(problem: Problem, primals: Any, given: Any) -> Any:
    a = _activated(problem, *primals)
    return a, through_junction(problem, given[0], {"a": a})


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def layer_before_junction(problem: Problem, inputs: Named) -> Array:
    """Its steps are adds, and then an activation whose derivative is left to the junction."""
    return convolve(problem, inputs)[0]


@partial(layer_before_junction.defjvp, symbolic_zeros=True)
@keeping_64_bits
def _layer_before_junction_jvp(problem: Problem, primals: Any, given: Any) -> Any:
    (inputs,), adds = primals, problem.until(len(problem.epilogue) - 1)
    (y,) = saveable([layer_before_junction(problem, inputs)])
    return y, tangents_of(adds, moving(problem, *given), inputs)[0]


def moving(problem: Problem, given: Named) -> Named:
    return {n: given[n] for n in input_names(problem) if not isinstance(given[n], SymbolicZero)}


def in_a_rule(problem: Problem, inputs: Named) -> Named:
    """The inputs as a JVP rule must use them, for its own derivatives to be right."""
    return {**inputs, "a": _activated(problem, inputs["a"])} if problem.made_by else inputs


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def passing_on(problem: Problem, moments: Extent | None, inputs: Named) -> list[Array]:
    """The result, its `moments` if it has any, and the input."""
    return [*_results(problem, moments, inputs), inputs["a"]]


def _results(problem: Problem, moments: Extent | None, inputs: Named) -> list[Array]:
    alone = problem.but(junction=None)
    return convolve_with_moments(alone, inputs, moments) if moments else convolve(alone, inputs)


@partial(passing_on.defjvp, symbolic_zeros=True)
@keeping_64_bits
def _passing_on_jvp(problem: Problem, moments: Extent | None, primals: Any, given: Any) -> Any:
    inputs, dots = in_a_rule(problem, *primals), moving(problem, *given)
    problem = problem.but(saved_at=Derivative(problem.epilogue, dots).saved_at)
    found = saveable(_results(problem, moments, inputs))
    results = [*(found if moments else found[:1]), inputs["a"]]
    zeros: list[Any] = [SymbolicZero(jax.typeof(one).to_tangent_aval()) for one in results]
    of_result, *of_input = tangents_of(problem, dots, {**inputs, "saved": found[-1]})
    return results, [of_result, *zeros[1:-1], *(of_input or zeros[-1:])]
