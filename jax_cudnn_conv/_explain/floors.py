"""The least time that a card could take: the longer of the arithmetic and the memory traffic."""

from collections.abc import Collection, Iterable, Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from .._model.problem import Problem
from .._primitives.fed import fed_p
from .._primitives.standalone import totals_p
from .cards import Rates

_CONVOLUTIONS = {"fprop": 1, "dgrad": 1, "wgrad": 1, "backward": 2}


def of_primitive(rates: Rates, eqn: JaxprEqn, operation: str, operations: Collection[str]) -> float:
    """Of one of the `operations` that it runs as, for the layer as it was before any rewrite."""
    problem = eqn.params.get("problem")
    moved = _bytes([*eqn.invars, *eqn.outvars])
    if eqn.primitive is totals_p:
        moved -= _bytes(eqn.invars[1:2])  # The widened x only carries tangents.
    elif eqn.primitive is fed_p:
        moved -= _bytes(eqn.invars[:1])  # The input is read in one of its two forms.
    if not isinstance(problem, Problem):
        return _microseconds(rates, moved)
    g = problem.geometry
    if len(operations) > 1:
        elements = g.size("x") + g.size("w") + g.size("y")
        elements = g.size(problem.result) if operation == "bias_grad" else elements
        moved = elements * problem.dtype.itemsize
    if operation in ("fprop", "wgrad"):
        unread = _skipped((axis.window, axis.stride) for axis in g.axes)
        moved -= unread * g.size("x") * problem.dtype.itemsize
    flops = _CONVOLUTIONS.get(operation, 0) * 2 * g.size("y") * g.taps * g.group_channels
    return _microseconds(rates, moved, flops, problem.dtype, problem.precision)


def of_lax(rates: Rates, eqn: JaxprEqn) -> float:
    rhs: Any = eqn.invars[1].aval
    out: Any = eqn.outvars[0].aval
    spec = eqn.params["dimension_numbers"].rhs_spec
    features = rhs.shape[spec[0]]
    # The zeros that a dilation puts between the input's elements are no work.
    flops = 2 * out.size * rhs.size / max(features, 1) / prod(eqn.params["lhs_dilation"])
    precision = eqn.params["precision"]
    exact = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    unread = _skipped(zip((rhs.shape[axis] for axis in spec[2:]), eqn.params["window_strides"]))
    moved = _bytes([*eqn.invars, *eqn.outvars]) - unread * _bytes(eqn.invars[:1])
    return _microseconds(rates, moved, flops, rhs.dtype, lax.Precision.HIGHEST if exact else None)


def _skipped(windows_and_strides: Iterable[tuple[int, int]]) -> float:
    """The part of the input that strides longer than the window never read."""
    return 1 - prod(min(1, window / stride) for window, stride in windows_and_strides)


def _bytes(atoms: Sequence[Any]) -> float:
    return sum(atom.aval.size * atom.aval.dtype.itemsize for atom in atoms)


def _microseconds(
    rates: Rates, moved: float, flops: float = 0, dtype: Any = jnp.bfloat16, precision: Any = None
) -> float:
    rate = rates.sixteen_bit
    if dtype == jnp.float32:
        rate = rates.float32 if precision == lax.Precision.HIGHEST else rates.tf32
    elif dtype == jnp.float64:
        rate = rates.float64
    return max(moved / rates.memory, flops / rate) / 1e6
