"""Works out in NumPy what equations make from literals alone: numbers, and arrays of indices."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from .equations import CAST, RETYPINGS, dtype_of, is_view, opened, shape_of

_Table = dict[str, Callable[..., Any]]


def _plain(**functions: Callable[..., Any]) -> _Table:
    return {name: lambda *xs, f=f, **_: f(*xs) for name, f in functions.items()}


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    ordered = x.transpose(np.argsort(broadcast_dimensions).astype(int))
    return np.broadcast_to(ordered.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


_ARITHMETIC = _plain(add=np.add, sub=np.subtract, mul=np.multiply, neg=np.negative)
_COUNTS = _ARITHMETIC | _plain(gt=np.greater)
_REALS: _Table = {
    **_COUNTS,
    **_plain(div=np.divide, sqrt=np.sqrt, rsqrt=lambda x: 1 / np.sqrt(x), square=np.square),
    **_plain(pow=np.power, exp=np.exp, log=np.log),
    "integer_pow": lambda x, *, y: x**y,
}
# A result is then cast to its dtype, which truncates a quotient of integers as lax does.
INDEX_OPERATIONS: _Table = {
    **_ARITHMETIC,
    **_plain(div=np.divide, rem=np.fmod, floor=np.floor, sign=np.sign),
    **_plain(lt=np.less, ne=np.not_equal),
    "and": lambda x, y: x & y,
    CAST: lambda x, **_: x,
    **_plain(select_n=lambda which, *cases: np.choose(which.astype(int), cases)),
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
}


def in_numpy(table: _Table, eqn: JaxprEqn, operands: Sequence[Any]) -> np.ndarray:
    with np.errstate(all="ignore"):
        result = table[eqn.primitive.name](*operands, **eqn.params)
        return np.asarray(result).astype(dtype_of(eqn.outvars[0]))


class Fillings:
    """The values that one known real number fills."""

    def __init__(self, eqns: Sequence[JaxprEqn]) -> None:
        self._numbers: dict[Var, np.ndarray] = {}
        for eqn in eqns:
            known = list(takewhile(lambda x: x is not None, map(self._typed, eqn.invars)))
            if known and len(known) == len(eqn.invars):
                self._add(eqn, known)

    def of(self, atom: Any) -> float | None:
        number = self._typed(atom)
        return None if number is None else float(number)

    def _typed(self, atom: Any) -> np.ndarray | None:
        if not isinstance(atom, Literal):
            return self._numbers.get(atom)
        if shape_of(atom) or not _is_real(atom):
            return None
        with np.errstate(over="ignore"):
            return np.asarray(atom.val).astype(dtype_of(atom))

    def _add(self, eqn: JaxprEqn, operands: Sequence[Any]) -> None:
        if len(eqn.outvars) != 1 or not _is_real(result := eqn.outvars[0]):
            return
        name, floating = eqn.primitive.name, _is_floating(eqn.invars[0])
        if is_view(eqn) or name in ("broadcast_in_dim", "tile", *RETYPINGS):
            self._numbers[result] = operands[0]
        elif name == CAST:
            # XLA's last digit may differ from NumPy's, and would decide which integer it is.
            computed = floating and not isinstance(eqn.invars[0], Literal)
            if _is_floating(result) or not computed:
                self._numbers[result] = in_numpy(INDEX_OPERATIONS, eqn, operands)
        elif floating and name in _REALS:
            self._numbers[result] = in_numpy(_REALS, eqn, list(map(np.float64, operands)))
        elif name in _COUNTS:
            self._numbers[result] = in_numpy(_COUNTS, eqn, operands)


def _is_floating(atom: Any) -> bool:
    return jnp.issubdtype(dtype_of(atom), jnp.floating)


def _is_real(atom: Any) -> bool:
    kinds = (jnp.floating, jnp.integer, jnp.bool)
    is_array = isinstance(atom.aval, ShapedArray)
    return is_array and any(jnp.issubdtype(dtype_of(atom), kind) for kind in kinds)


class Held(NamedTuple):
    """The function of a deferred equation that gives an opened jit's constants."""

    arrays: Sequence[Any]

    def __call__(self) -> Sequence[Any]:
        return self.arrays


def host_arrays(jaxpr: Any, eqns: Sequence[JaxprEqn]) -> dict[Var, Any]:
    """The NumPy arrays that it, or a jit that was opened into `eqns`, closes over."""
    arrays = dict(zip(opened(jaxpr).constvars, jaxpr.consts))
    for eqn in eqns:
        if isinstance(held := eqn.params.get("function"), Held):
            arrays.update(zip(eqn.outvars, held.arrays))
    return {var: x for var, x in arrays.items() if not isinstance(x, jax.Array | jax.Ref)}
