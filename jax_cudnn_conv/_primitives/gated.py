"""A layer whose steps only add, and then the product of two halves of its channels.

The gate's input is written only for a backward pass, in which XLA takes the gate's derivative.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from .._lowering import gpu_extras
from .._lowering.lax_steps import gated, operands_in, values
from .._model.dtypes import widen
from .._model.problem import Problem
from .._model.steps import Gate
from . import batching, common
from .convolution import convolve, input_names
from .derivatives import saveable, tangents_of
from .junction import in_a_rule, moving
from .parts import Named


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def gated_layer(problem: Problem, gate: Gate, inputs: Named) -> list[Array]:
    """The product, and then the input if the problem has a junction."""
    return [*_bind(problem, gate, inputs, keeps=False), *[inputs["a"]] * bool(problem.junction)]


@partial(gated_layer.defjvp, symbolic_zeros=True)
@common.keeping_64_bits
def _gated_layer_jvp(problem: Problem, gate: Gate, primals: Any, given: Any) -> Any:
    inputs = in_a_rule(problem, *primals)
    product, z = saveable(_bind(problem, gate, inputs, keeps=True))
    of_z, *of_input = tangents_of(problem, moving(problem, *given), inputs)
    of_product = jax.checkpoint(partial(_tangent, gate), prevent_cse=False)(z, of_z)
    passed_on = [inputs["a"]] * bool(problem.junction)
    zeros = [SymbolicZero(jax.typeof(a).to_tangent_aval()) for a in passed_on]
    return [product, *passed_on], [of_product, *(of_input or zeros)]


def _tangent(gate: Gate, z: Array, of_z: Array) -> Array:
    """Without the barrier, XLA writes out an activation that the two halves of dz both need."""

    def factor(i: int, half: Array) -> Array:
        return values(gate[i], half)[-1]

    dots, terms = jnp.split(widen(of_z), 2, -1), []
    for i, own in enumerate((z, lax.optimization_barrier(z))):
        halves = jnp.split(widen(own), 2, -1)
        _, moved = jax.jvp(partial(factor, i), (halves[i],), (dots[i],))
        terms.append(moved * factor(1 - i, halves[1 - i]))
    return (terms[0] + terms[1]).astype(z.dtype)


def _bind(problem: Problem, gate: Gate, named: Named, *, keeps: bool) -> list[Array]:
    inputs = (named[name] for name in input_names(problem))
    alone = problem.but(junction=None)
    return common.checkable(gated_p.bind(*inputs, problem=alone, gate=gate, keeps=keeps))


def _in_parts(*inputs: Array, problem: Problem, gate: Gate, keeps: bool) -> list[Array]:
    (z,) = convolve(problem, dict(zip(input_names(problem), inputs)))
    return [gated(gate, z), *[z] * keeps]


def _on_gpu(*inputs: Array, problem: Problem, gate: Gate, keeps: bool, devices: int) -> list[Array]:
    named = dict(zip(input_names(problem), inputs))
    a, w = (named[name].astype(problem.dtype) for name in ("a", "w"))
    operands = operands_in(problem.epilogue, named)
    found = gpu_extras.with_gate(problem, a, w, operands, gate, keeps=keeps, devices=devices)
    return found or _in_parts(*inputs, problem=problem, gate=gate, keeps=keeps)


gated_p = common.new_primitive("gated", on_gpu=_on_gpu, elsewhere=_in_parts)


@gated_p.def_abstract_eval
def _types(a: ShapedArray, *_: Any, problem: Problem, gate: Gate, keeps: bool) -> list[ShapedArray]:
    *pixels, channels = problem.result_shape
    widths = (channels // 2, *[channels] * keeps)
    return [common.shaped(a, (*pixels, width), problem.dtype) for width in widths]


def _batch(
    size: int, inputs: Sequence[Array], axes: common.Axes, problem: Problem, **params: Any
) -> list[Array]:
    if axes[1] is not None:
        return jax.vmap(partial(_in_parts, problem=problem, **params), tuple(axes))(*inputs)
    return batching.as_samples(gated_p, size, input_names(problem), inputs, axes, problem, **params)


def _drop_unused(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    if used[-1]:
        return eqn
    return eqn.replace(outvars=eqn.outvars[:1], params=eqn.params | {"keeps": False})


common.define_derivatives(
    gated_p, partial(common.jvp_through, _in_parts), partial(common.transpose_through, _in_parts)
)
common.define_batching(gated_p, _batch)
common.define_pruning(gated_p, _drop_unused)
