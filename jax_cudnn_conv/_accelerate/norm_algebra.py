"""States what is made from a value x as polynomials, so that any spelling of a layer norm shows.

The symbols are x, its two sums over the channels, inverse roots of those, and operands with a
value for each channel, which go by their index.
"""

from collections.abc import Hashable, Sequence
from heapq import heappop, heappush
from itertools import chain
from math import isfinite, prod
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from .._model.dtypes import sum_dtype
from .._model.norm import Spread
from . import views
from .dataflow import REACH, Dataflow
from .equations import CAST, RETYPINGS, dtype_of, is_broadcast, is_view, shape_of
from .frames import Frame
from .polynomials import ONE, Polynomial, TooLong
from .sources import Source, operand_source
from .views import View

_MAX_VALUES = 2 * REACH
_X, _SUM, _SQUARES = map(Polynomial.of, ("x", "sum", "squares"))
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


class Value(NamedTuple):
    formula: Polynomial
    view: View
    positions: frozenset[int] = frozenset()  # Of all the equations that make it from x.


def _is_of_x(symbol: Hashable) -> bool:
    return not isinstance(symbol, int)


class Algebra:
    """A `Spread` as a symbol stands for its inverse root."""

    def __init__(self, flow: Dataflow, x: Var, frame: Frame) -> None:
        self.flow, self.frame, self._channels = flow, frame, frame.shape[-1]
        self.dtypes = dtype_of(x), sum_dtype(dtype_of(x))
        self.values = {x: Value(_X, frame.view)}
        self.operands: list[Source] = []
        waiting, tried = sorted(flow.readers[x]), set[int]()
        while waiting and len(self.values) < _MAX_VALUES:
            position = heappop(waiting)
            if position in tried or not flow.is_free(position):
                continue
            tried.add(position)
            if value := self._value(position):
                (result,) = flow.eqns[position].outvars
                self.values[result] = value
                for reader in flow.readers[result]:
                    heappush(waiting, reader)

    def as_norm(self, formula: Polynomial) -> tuple[Spread, Polynomial, Polynomial] | None:
        """With the a and b of one that is the normalised x times a, plus b."""
        for spread in (symbol for symbol in formula.symbols if isinstance(symbol, Spread)):
            root = Polynomial.of(spread)
            a, b = (formula.coefficient(key, _is_of_x) for key in (_X * root, ONE))
            centred = _X + Polynomial.of("sum", -spread.centres / self._channels)
            if a.terms and formula.is_close(centred * root * a + b):
                return spread, a, b
        return None

    def _value(self, position: int) -> Value | None:
        eqn = self.flow.eqns[position]
        own = [self.values[a] for a in eqn.invars if isinstance(a, Var) and a in self.values]
        if not own or len(eqn.outvars) != 1 or dtype_of(eqn.outvars[0]) not in self.dtypes:
            return None
        if (view := self._view(eqn, own)) is None:
            return None
        try:
            formula = self._formula(eqn, view)
        except TooLong:
            return None
        positions = frozenset([position]).union(*(value.positions for value in own))
        return Value(formula, view, positions) if formula else None

    def _view(self, eqn: JaxprEqn, own: Sequence[Value]) -> View | None:
        shape, channels = shape_of(eqn.outvars[0]), views.whole(self.frame.shape)[-1]
        given = [value.view for value in own]
        if is_view(eqn):
            return views.forward(given[0], eqn)
        if eqn.primitive.name == "reduce_sum":
            axes = eqn.params["axes"]
            kept = tuple(parts for i, parts in enumerate(given[0]) if i not in axes)
            return kept if sum((given[0][i] for i in axes), ()) == channels else None
        if eqn.primitive.name == "broadcast_in_dim":
            moved = dict(zip(eqn.params["broadcast_dimensions"], given[0]))
            given = [tuple(moved.get(axis, ()) for axis in range(len(shape)))]
        if any(len(view) != len(shape) for view in given):
            return None
        view: View = ()
        for size, *each in zip(shape, *given):
            # An axis along which a statistic is repeated can only be that of the channels.
            parts, *others = set(filter(None, each)) or [channels * (size > 1)]
            if others or prod(part.size for part in parts) != size or set(parts) & {*chain(*view)}:
                return None
            view += (parts,)
        return view

    def _formula(self, eqn: JaxprEqn, view: View) -> Polynomial | None:
        name, atoms = eqn.primitive.name, eqn.invars
        if name == "select_n":  # As jnp.var guards against having no elements.
            which = self._finite(atoms[0])
            return None if which is None else self._input(atoms[1 + int(which)], view)
        inputs = [formula for atom in atoms if (formula := self._input(atom, view))]
        if len(inputs) < len(atoms):
            return None
        a, b = inputs[0], inputs[-1]
        if is_view(eqn) or is_broadcast(eqn) or name in (CAST, *RETYPINGS):
            return a
        match name:
            case "add":
                return a + b
            case "sub":
                return a + -b
            case "neg":
                return -a
            case "mul":
                return a * b
            case "div":
                return (inverse := b.inverse()) and a * inverse
            case "max":
                return self._at_least(a, b) or self._at_least(b, a)
            case "reduce_sum":
                return self._summed(a)
            case "pow":
                return self._power(a, self._finite(atoms[1]))
            case "integer_pow":
                return self._power(a, eqn.params["y"])
        return self._power(a, _POWERS.get(name))

    def _input(self, atom: Any, view: View) -> Polynomial | None:
        if isinstance(atom, Var) and atom in self.values:
            return self.values[atom].formula
        if (constant := self._finite(atom)) is not None:
            return Polynomial.of(factor=constant)
        source = operand_source(self.flow, atom, view, self.frame.shape)
        last = len(self.frame.shape) - 1
        if not source or any(part.axis != last for part in chain(*source.view)):
            return None
        if not any(map(source.is_same, self.operands)):
            self.operands.append(source)
        return Polynomial.of([source.is_same(one) for one in self.operands].index(True))

    def _finite(self, atom: Any) -> float | None:
        constant = self.flow.constant(atom)
        return constant if constant is not None and isfinite(constant) else None

    def _summed(self, formula: Polynomial) -> Polynomial | None:
        sums = {ONE: Polynomial.of(factor=self._channels), _X: _SUM, _X * _X: _SQUARES}
        parts = [formula.coefficient(key, lambda symbol: symbol == "x") for key in sums]
        whole = sum(len(part.terms) for part in parts) == len(formula.terms)
        if not (whole and all(map(_is_of_x, formula.symbols))):
            return None
        return sum((part * total for part, total in zip(parts, sums.values())), Polynomial())

    def _as_root(self, formula: Polynomial) -> tuple[float, Spread, int] | None:
        """The factor, the spread and the power of a positive multiple of a power of one root."""
        for key, factor in formula.terms.items() if len(formula.terms) == 1 else ():
            for symbol, power in key if len(key) == 1 and factor > 0 else ():
                if isinstance(symbol, Spread):
                    return factor, symbol, power
        of_squares, constant = formula.factor_of(_SQUARES), formula.factor_of(ONE)
        rest = Polynomial.of("squares", of_squares) + Polynomial.of(factor=constant)
        for centres in (False, True) if of_squares > 0 and constant >= 0 else ():
            of_mean = Polynomial.of("sum", -centres * of_squares / self._channels, 2)
            if formula.is_close(rest + of_mean):
                factor = of_squares * self._channels
                return factor, Spread(centres, constant / factor), -2
        return None

    def _at_least(self, formula: Polynomial, bound: Polynomial) -> Polynomial | None:
        root, least = self._as_root(formula), bound.factor_of(ONE)
        if not root or bound.symbols:
            return None
        factor, spread, power = root
        if least <= 0:
            return formula
        if spread.epsilon or power > 0:
            return None
        return Polynomial.of(
            Spread(spread.centres, (least / factor) ** (-2 / power), clamps=True), factor, power
        )

    def _power(self, formula: Polynomial, exponent: float | None) -> Polynomial | None:
        if exponent == 2:
            return formula * formula
        if exponent not in (-1, 0.5, -0.5):
            return None
        if root := self._as_root(formula):
            factor, spread, power = root
            whole = power * exponent % 1 == 0
            return Polynomial.of(spread, factor**exponent, int(power * exponent)) if whole else None
        return formula.inverse() if exponent == -1 else None
