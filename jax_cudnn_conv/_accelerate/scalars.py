"""Works out the arithmetic on literals that libraries do for a count of elements."""

import operator
from collections.abc import Callable
from math import isfinite
from typing import Any

from .dataflow import Dataflow
from .equations import CAST, RETYPINGS, dtype_of, is_broadcast

_DEPTH = 5
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "gt": operator.gt,
}


def scalar_of(flow: Dataflow, atom: Any, depth: int = _DEPTH) -> float | None:
    """The one finite number that fills it, if that is known."""
    value, eqn = flow.constant(atom), flow.made_by(atom)
    if value is None and eqn and depth:
        copies = is_broadcast(eqn) or eqn.primitive.name in (CAST, *RETYPINGS)
        if operation := float if copies else _OPERATIONS.get(eqn.primitive.name):
            inputs: list[Any] = [scalar_of(flow, one, depth - 1) for one in eqn.invars]
            value = None if None in inputs else float(dtype_of(atom).type(operation(*inputs)))
    return value if value is not None and isfinite(value) else None
