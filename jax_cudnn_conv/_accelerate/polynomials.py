"""Sums of products of symbols, in which all spellings of one formula come out equal."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import product
from math import isclose

# Symbols with their powers, which may be negative.
Monomial = frozenset[tuple[Hashable, int]]

_MAX_TERMS = 16
_ROUNDING = 1e-6  # A program's constants are float32.


class TooLong(Exception):
    pass


def monomial(powers: Iterable[tuple[Hashable, int]]) -> Monomial:
    total: Counter[Hashable] = Counter()
    for symbol, power in powers:
        total[symbol] += power
    return frozenset(item for item in total.items() if item[1])


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        total: dict[Monomial, float] = {}
        for key, factor in terms:
            total[key] = total.get(key, 0) + factor
        self.terms = {key: factor for key, factor in total.items() if factor}
        if len(self.terms) > _MAX_TERMS:
            raise TooLong

    @classmethod
    def of(cls, symbol: Hashable = None, factor: float = 1, power: int = 1) -> "Polynomial":
        """Without a symbol, the constant."""
        return cls([(monomial([(symbol, power)] * (symbol is not None)), factor)])

    @property
    def symbols(self) -> set[Hashable]:
        return {symbol for key in self.terms for symbol, _ in key}

    def factor_of(self, term: "Polynomial") -> float:
        (key,) = term.terms
        return self.terms.get(key, 0)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        pairs = product(self.terms.items(), other.terms.items())
        return Polynomial((monomial([*a, *b]), f * g) for (a, f), (b, g) in pairs)

    def __neg__(self) -> "Polynomial":
        return self * Polynomial.of(factor=-1)

    def inverse(self) -> "Polynomial | None":
        if len(self.terms) != 1:
            return None
        ((key, factor),) = self.terms.items()
        return Polynomial([(monomial((symbol, -power) for symbol, power in key), 1 / factor)])

    def is_close(self, other: "Polynomial") -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            isclose(factor, other.terms[key], rel_tol=_ROUNDING)
            for key, factor in self.terms.items()
        )

    def coefficient(self, wanted: "Polynomial", among: Callable[[Hashable], bool]) -> "Polynomial":
        """Of the one monomial in `wanted`, where only the symbols `among` count as variables."""
        (key,) = wanted.terms
        return Polynomial(
            (own - key, factor)
            for own, factor in self.terms.items()
            if {item for item in own if among(item[0])} == key
        )


ONE = Polynomial.of()
