"""Who makes and who reads each variable of a jaxpr, and what elementwise equations compute."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

# A formula over one variable, as nested tuples that compare equal when they compute the same.
Formula = Hashable
INPUT: Formula = "input"

_COMMUTATIVE = ("add", "mul")
# These change only how a value is typed inside `shard_map`.
_CASTS = ("pvary", "pcast")


class Dataflow:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns: Sequence[JaxprEqn] = jaxpr.eqns
        self.maker: dict[Var, int] = {}
        # By position. A result of the jaxpr counts as read after its last equation.
        self.readers: dict[Var, set[int]] = defaultdict(set)
        # Equations that are part of a layer already. The jaxpr's results are never free to take.
        self.claimed = {len(self.eqns)}
        for position, eqn in enumerate(self.eqns):
            self.maker.update(dict.fromkeys(eqn.outvars, position))
        for position, atoms in enumerate([*(eqn.invars for eqn in self.eqns), jaxpr.outvars]):
            for atom in atoms:
                if isinstance(atom, Var):
                    self.readers[atom].add(position)

    def only_reader(self, var: Var) -> int | None:
        position, *others = self.readers[var] or [len(self.eqns)]
        return None if others or position in self.claimed else position

    def made_by(self, atom: Any) -> JaxprEqn | None:
        position = self.maker.get(atom) if isinstance(atom, Var) else None
        return None if position is None else self.eqns[position]

    def formula(self, atom: Any, known: dict[Var, Formula]) -> Formula | None:
        """Of a constant, or of a variable in `known`."""
        if isinstance(atom, Literal):
            return float(atom.val) if np.ndim(atom.val) == 0 and np.isrealobj(atom.val) else None
        maker = self.made_by(atom)
        if atom not in known and maker and maker.primitive.name in _CASTS:
            return self.formula(maker.invars[0], {})
        return known.get(atom)


def formula_of(eqn: JaxprEqn, operands: Sequence[Formula | None]) -> Formula | None:
    """Of an equation's one result, looking inside `jit`."""
    name = eqn.primitive.name
    if None in operands or len(eqn.outvars) != 1 or eqn.effects:
        return None
    if name == "jit":
        return formula_of_jaxpr(eqn.params["jaxpr"].jaxpr, operands)
    if name == "custom_jvp_call":
        # The source names the rule: `maximum(x, 0)` is not relu, whose gradient at 0 differs.
        inner = eqn.params["call_jaxpr"].jaxpr
        return name, inner.debug_info.func_src_info, formula_of_jaxpr(inner, operands)
    if name in _CASTS or (name == "convert_element_type" and operands[0] == 0):
        return operands[0]
    if name in _COMMUTATIVE:
        operands = sorted(operands, key=repr)
    return name, tuple(sorted(eqn.params.items())), *operands


def formula_of_jaxpr(jaxpr: Jaxpr, operands: Sequence[Formula | None]) -> Formula | None:
    flow, known = Dataflow(jaxpr), dict(zip(jaxpr.invars, operands))
    for eqn in jaxpr.eqns:
        formula = formula_of(eqn, [flow.formula(atom, known) for atom in eqn.invars])
        if formula is None:
            return None
        known[eqn.outvars[0]] = formula
    return flow.formula(jaxpr.outvars[0], known)
