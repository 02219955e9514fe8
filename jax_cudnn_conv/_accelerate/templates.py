"""The formulas of the table's activations, which are traced from the functions in its rows."""

from collections.abc import Callable
from functools import cache, lru_cache
from math import pi, sqrt
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._model.kinds import ACTIVATIONS
from .equations import contents
from .formulas import Algebra, Formula

INPUT = Formula.variable("input")
OPERAND = Formula.variable("operand")
# The formulas are kept for the process, so they must not depend on the first caller's mesh.
_NO_MESH = jax.sharding.AbstractMesh((), ())

# Identities that a formula does not see. Each has the row's derivative, at a kink too.
_OTHER_SPELLINGS: list[tuple[str, Callable[..., Array]]] = [
    ("sigmoid", lambda z: 1 / (1 + jnp.exp(-z))),
    ("silu", lambda z: z / (1 + jnp.exp(-z))),
    # In float32, this root's last digit is not that of the row's.
    ("gelu", lambda z: z * (1 + jnp.tanh(jnp.sqrt(2 / pi) * (z + 0.044715 * z**3))) / 2),
    ("gelu", lambda z: z * (1 + jnp.tanh(sqrt(2 / pi) * z * (1 + 0.044715 * z * z))) / 2),
    ("gelu_exact", lambda z: z * (1 + lax.erf(z * sqrt(0.5))) / 2),
    ("softplus", lambda z: jnp.log1p(jnp.exp(z))),
    ("softplus", lambda z: jnp.log(1 + jnp.exp(z))),
    ("mish", lambda z: z * jnp.tanh(jnp.log1p(jnp.exp(z)))),
    ("mish", lambda z: z * jnp.tanh(jnp.log(1 + jnp.exp(z)))),
    ("leaky_relu", lambda z, slope: jnp.where(z < 0, slope * z, z)),
    ("prelu", lambda z, slope: jnp.where(z < 0, slope * z, z)),
    ("strict_leaky_relu", lambda z, slope: jnp.where(z <= 0, slope * z, z)),
    ("elu", lambda z, alpha: jnp.where(z > 0, z, alpha * jnp.expm1(z))),
    ("elu", lambda z, alpha: jnp.where(z > 0, z, alpha * (jnp.exp(z) - 1))),
]


def has_parameter(kind: str) -> bool:
    return bool(ACTIVATIONS[kind].constant or ACTIVATIONS[kind].operand_gradient)


@cache
def _traced(dtype: jnp.dtype) -> list[tuple[str, Any]]:
    z, parameter = jax.ShapeDtypeStruct((2,), dtype), jax.ShapeDtypeStruct((), dtype)
    rows = [(kind, row.function) for kind, row in ACTIVATIONS.items()]
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return [
            (kind, jax.make_jaxpr(function)(*(z, parameter)[: 1 + has_parameter(kind)]))
            for kind, function in rows + _OTHER_SPELLINGS
        ]


@cache
def known_rule_sources() -> frozenset[str]:
    """Of the functions with custom rules that the activations are made of."""
    traced = _traced(jnp.dtype(jnp.float32))
    return frozenset().union(*(contents(jaxpr).rule_sources for _, jaxpr in traced))


@lru_cache(maxsize=256)
def kinds_by_formula(dtype: jnp.dtype, parameter: Formula | None) -> dict[Formula | None, str]:
    """The activations of INPUT that take no parameter, or else those that take this one."""
    operands = [INPUT, parameter] if parameter else [INPUT]
    fitting = [row for row in _traced(dtype) if has_parameter(row[0]) == bool(parameter)]
    # Where two kinds have one formula, the last stays: a constant needs no operand.
    fitting.sort(key=lambda row: bool(ACTIVATIONS[row[0]].constant) != (parameter == OPERAND))
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        found = {Algebra(dtype).of_jaxpr(jaxpr, operands): kind for kind, jaxpr in fitting}
    found.pop(None, None)
    return found
