"""Which axes of a mesh cut which factors of a convolution.

A factor is a size that arrays share: "copies", "batch", a spatial axis, and "groups" or else
"channels" and "features". Two arrays are cut alike along a factor that they share.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ..._model.geometry import Geometry, Role
from ..._model.problem import Problem

Names = tuple[str, ...]
Factors = tuple[str | None, ...]  # Of an array's axes. None for one that must stay whole.
Spec = tuple[Names, ...]  # The mesh's axes that cut each of an array's, the major one first.


def spatial_factor(index: int) -> str:
    return f"spatial{index}"


def factors_of(g: Geometry, role: Role) -> Factors:
    channels, features = ("groups", "groups") if g.groups > 1 else ("channels", "features")
    if role == "w":
        return ("copies", *[None] * g.rank, None if g.groups > 1 else channels, features)
    spatial = map(spatial_factor, range(g.rank))
    return ("copies", "batch", *spatial, channels if role == "x" else features)


def summed_factors(problem: Problem) -> Names:
    a, result = (factors_of(problem.geometry, r) for r in (problem.operands[0], problem.result))
    return tuple(factor for factor in a if factor and factor not in result)


@dataclass(frozen=True)
class Split:
    mesh: Mapping[str, int]
    axes: Mapping[str | None, Names]  # By factor.
    # Axes that cut a summed factor of the operands, and this other factor of the result.
    scattered: Mapping[str | None, Names]

    def count(self, names: Names) -> int:
        return prod(self.mesh[name] for name in names)

    def of(self, factor: str | None) -> Names:
        return self.axes.get(factor, ())

    def operand_spec(self, factors: Factors) -> Spec:
        return tuple(map(self.of, factors))

    def result_spec(self, factors: Factors) -> Spec:
        return tuple(self.of(factor) + self.scattered.get(factor, ()) for factor in factors)


def choose_split(problem: Problem, mesh: Mapping[str, int], specs: Sequence[Spec]) -> Split:
    """`specs` are those that XLA has given the two operands and the result.

    As for XLA's own convolution, a mesh axis cuts the factor on which two of them agree, or else
    the result's, or else a summed one of an operand that is larger than the result.
    """
    g, roles = problem.geometry, (*problem.operands, problem.result)
    cuts = {role: list(zip(factors_of(g, role), spec)) for role, spec in zip(roles, specs)}
    claims = [
        (role, name, factor)
        for role in (problem.result, *sorted(problem.operands, key=g.size, reverse=True))
        for factor, names in cuts[role]
        for name in names
        if factor
    ]
    summed = summed_factors(problem)
    votes = Counter((name, factor) for _, name, factor in claims)
    axes: dict[str | None, Names] = {}
    taken: dict[str, str] = {}
    for role, name, factor in sorted(claims, key=lambda claim: votes[claim[1:]] == 1):
        names = (*axes.get(factor, ()), name)
        alone = votes[name, factor] == 1 and role != problem.result
        worth_a_sum = factor in summed and g.size(role) > g.size(problem.result)
        cuts_a_group = factor == "groups" and g.groups % prod(mesh[n] for n in names)
        if not (name in taken or (alone and not worth_a_sum) or cuts_a_group):
            axes[factor], taken[name] = names, factor

    scattered: dict[str | None, Names] = {}
    for (own, names), size in zip(cuts[problem.result], problem.result_shape):
        further = tuple(name for name in names if taken.get(name) in summed)
        if own and further and size % prod(mesh[n] for n in axes.get(own, ()) + further) == 0:
            scattered[own] = further
    return Split(mesh, axes, scattered)
