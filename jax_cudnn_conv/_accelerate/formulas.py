"""What elementwise equations compute, in a form that is equal for equivalent spellings."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from .constants import Fillings
from .equations import CAST, RETYPINGS, bind, dtype_of, is_view, opened, rule_source
from .inlining import is_plain_jit
from .sources import is_widening

_COMMUTATIVE = ("add", "max", "min")
_POWERS = (-2, -1, 1, 2, 3, 4)
# A formula repeats a shared value at each use, so it can grow exponentially.
_MAX_LENGTH = 8192


class Formula(NamedTuple):
    """A product, whatever the order of its factors. They never cancel, as 0 / 0 does not."""

    coefficient: float = 1.0
    above: tuple[str, ...] = ()
    below: tuple[str, ...] = ()

    @classmethod
    def variable(cls, name: str) -> "Formula":
        return cls(above=(f"${name}",))

    @property
    def constant(self) -> float | None:
        return None if self.above or self.below else self.coefficient

    def __str__(self) -> str:
        return "/".join(["*".join([repr(self.coefficient), *self.above]), *self.below])


class Algebra(NamedTuple):
    """Makes formulas whose constants are rounded to `dtype`."""

    dtype: jnp.dtype
    # A custom rule calls its own function, so inside one the rules are not opened again.
    in_rule: bool = False

    def number(self, value: float) -> Formula:
        with np.errstate(over="ignore"):
            return Formula(float(np.asarray(value).astype(self.dtype)))

    def of_equation(self, eqn: JaxprEqn, operands: Sequence[Formula | None]) -> Formula | None:
        known = [operand for operand in operands if operand]
        if len(known) < len(operands) or len(eqn.outvars) != 1 or eqn.effects:
            return None
        formula = self._arithmetic(eqn, known) or self._call(eqn, known)
        return formula if len(str(formula)) <= _MAX_LENGTH else None

    def of_jaxpr(self, jaxpr: Any, operands: Sequence[Formula]) -> Formula | None:
        """Of its last result."""
        jaxpr = opened(jaxpr)
        fillings = Fillings(jaxpr.eqns)
        known: dict[Var, Formula | None] = dict(zip(jaxpr.invars, operands))

        def read(atom: Any) -> Formula | None:
            if (constant := fillings.of(atom)) is not None:
                return self.number(constant)
            return known.get(atom) if isinstance(atom, Var) else None

        for eqn in jaxpr.eqns:
            formula = self.of_equation(eqn, list(map(read, eqn.invars)))
            known.update(dict.fromkeys(eqn.outvars, formula))
        return read(jaxpr.outvars[-1])

    def _product(self, factors: Sequence[Formula]) -> Formula:
        return self.number(np.prod([factor.coefficient for factor in factors]))._replace(
            above=tuple(sorted(name for factor in factors for name in factor.above)),
            below=tuple(sorted(name for factor in factors for name in factor.below)),
        )

    def _arithmetic(self, eqn: JaxprEqn, operands: Sequence[Formula]) -> Formula | None:
        name = eqn.primitive.name
        if not operands or not jnp.issubdtype(dtype_of(eqn.outvars[0]), jnp.floating):
            return None
        first, last = operands[0], operands[-1]
        uniform = "$" not in str(first)
        if name in RETYPINGS or is_widening(eqn) or (name == CAST and first.constant is not None):
            return first
        if uniform and (name == "broadcast_in_dim" or is_view(eqn)):
            return first
        if name == "mul" and dtype_of(eqn.outvars[0]) == dtype_of(eqn.invars[0]):
            return self._product(operands)
        if name == "neg":
            return first._replace(coefficient=-first.coefficient)
        if name == "div" and last.coefficient:
            return self._product([first, _inverse(last)])
        power = {"square": 2, "integer_pow": eqn.params.get("y"), "pow": last.constant}.get(name)
        if power in _POWERS and first.coefficient:
            return self._product([first if power > 0 else _inverse(first)] * abs(int(power)))
        if name == "sub":
            name, last = "add", last._replace(coefficient=-last.coefficient)
        if name == "add" and first.constant is not None and last.constant is not None:
            return self.number(first.constant + last.constant)
        return _applied(name, sorted([first, last], key=str)) if name in _COMMUTATIVE else None

    def _call(self, eqn: JaxprEqn, operands: Sequence[Formula]) -> Formula | None:
        name = eqn.primitive.name
        if name == "jit":
            return self.of_jaxpr(eqn.params["jaxpr"], operands) if is_plain_jit(eqn) else None
        if name != "custom_jvp_call":
            return _applied(f"{name}{sorted(eqn.params.items())}", operands)
        if self.in_rule:
            return _applied(rule_source(eqn), operands)
        # The derivative is part of the function: `maximum(x, 0)` is not relu, and nor is relu's
        # own body under another rule.
        value = self.of_jaxpr(eqn.params["call_jaxpr"], operands)
        rule = _traced_rule(eqn, tuple(operand.constant for operand in operands))
        if not (value and rule):
            return None
        moving = [operand for operand in operands if operand.constant is None]
        tangents = [Formula.variable(f"tangent{i}") for i in range(len(moving))]
        tangent = self._replace(in_rule=True).of_jaxpr(rule, [*moving, *tangents])
        return _applied(rule_source(eqn), [value, tangent]) if tangent else None


def _inverse(formula: Formula) -> Formula:
    return Formula(1 / formula.coefficient, formula.below, formula.above)


def _applied(function: str, operands: Sequence[Formula]) -> Formula:
    return Formula(above=(f"{function}({', '.join(map(str, operands))})",))


def _traced_rule(eqn: JaxprEqn, constants: tuple[float | None, ...]) -> Any:
    """The jaxpr of a call's tangent, from its operands that are not constant and their tangents."""

    def call(*moving: Any) -> Any:
        rest = iter(moving)
        operands = [
            next(rest) if constant is None else _filled(atom, constant)
            for atom, constant in zip(eqn.invars, constants)
        ]
        return bind(eqn, *operands)[0]

    types = [atom.aval for atom, constant in zip(eqn.invars, constants) if constant is None]
    # A user's rule may raise anything, and the program may never differentiate it.
    with suppress(Exception):
        return jax.make_jaxpr(lambda x, t: jax.jvp(call, x, t)[1])(types, types)
    return None


def _filled(atom: Any, constant: float) -> Any:
    array = jnp.full(atom.aval.shape, constant, atom.aval.dtype)
    varying = tuple(atom.aval.manual_axis_type.varying)
    return jax.lax.pcast(array, varying, to="varying") if varying else array
