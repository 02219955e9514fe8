"""Follows a value through all its readers that are steps, views or casts, as far as their sums."""

from collections.abc import Collection, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from .._api.passes import shortened_kinds
from .._model.dtypes import sum_dtype
from .._model.kinds import AFFINE
from .._model.steps import MAX_STEPS
from . import views
from .activations import activation_after
from .dataflow import REACH, Dataflow
from .equations import AFFINE_KINDS, CAST, dtype_of, is_placed_alike, is_view, shape_of
from .frames import Frame
from .layer import FoundStep
from .norm_passes import Sum, Sums
from .sources import Source, is_widening, operand_source
from .totals import SUMS, total_from
from .views import View

_MAX_VALUES = 2 * REACH


class Branch(NamedTuple):
    """How a value is made from the root."""

    view: View
    steps: tuple[FoundStep, ...] = ()
    parents: tuple[Var, ...] = ()
    positions: Sequence[int] = ()  # Of the equations that make it from its parents.

    @property
    def kinds(self) -> list[str]:
        return [step.kind for step in self.steps]


class Branches:
    """Those that start at `root`. The readers of a value in `ends` are not followed."""

    def __init__(self, flow: Dataflow, root: Var, frame: Frame, ends: Collection[Var]) -> None:
        self.flow, self.root, self.frame, self.ends = flow, root, frame, ends
        self.values = {root: Branch(frame.view)}
        self.sums: dict[int, Var] = {}  # By position: what each sum over all of space reads.
        self._totals: dict[int, Sum] = {}
        self.taken: set[int] = set()
        self._waiting: list[int] = []
        self._follow(root)
        while self._waiting and len(self.values) < _MAX_VALUES:
            position = heappop(self._waiting)
            if position not in self.taken and flow.is_free(position):
                self._take(position)

    def frame_of(self, value: Var) -> Frame:
        return self.frame._replace(view=self.values[value].view)

    def is_read_outside(self, value: Var) -> bool:
        return not self.flow.readers[value] <= self.taken

    def ancestors(self, values: Collection[Var]) -> set[Var]:
        found = set(values)
        for value, branch in reversed(self.values.items()):
            found.update(branch.parents if value in found else ())
        return found

    def better_ends(self) -> Iterator[Var]:
        """A value that is written out anyway is read from there, and is written in its narrowest
        form. An add after an activation starts the next norm."""
        parents = {parent for branch in self.values.values() for parent in branch.parents}
        parents.update(self.sums.values())
        for value, branch in self.values.items():
            if not (branch.steps and self.is_read_outside(value)):
                continue
            eqn, kinds = self.flow.eqns[branch.positions[-1]], shortened_kinds(branch.kinds)
            late_add = kinds[-1] == "add" and not set(kinds[-2:]) <= set(AFFINE)
            if is_view(eqn) or is_widening(eqn) or late_add or "square" in kinds:
                yield from branch.parents
            elif value in parents:
                yield value

    def passes(self) -> Iterator[tuple[Sequence[FoundStep], list[int], Sums]]:
        """The reductions with their positions, by their steps. Those of x and x * x go together."""
        groups: list[tuple[Sequence[FoundStep], list[int]]] = []
        for position in sorted(self.sums):
            steps: Sequence[FoundStep] = self.values[self.sums[position]].steps
            steps = () if _are_same(steps, [FoundStep("square")]) else steps
            group = next((own for known, own in groups if _are_same(known, steps)), None)
            if group is None:
                groups.append((steps, group := []))
            group.append(position)
        for steps, positions in groups:
            yield steps, positions, Sums(tuple(self._totals[at] for at in positions))

    def _follow(self, value: Var) -> None:
        if value in self.ends:
            return
        branch = self.values[value]
        # One that comes before any step is best left to whatever makes the root.
        found = branch.steps and activation_after(self.flow, value, branch.view, self.frame.shape)
        if found and self._is_small(found.step.operand):
            self._add(found.result, (value,), found.positions, branch.view, found.step)
        else:
            for position in self.flow.readers[value]:
                heappush(self._waiting, position)

    def _add(
        self,
        value: Var,
        parents: tuple[Var, ...],
        positions: Sequence[int],
        view: View | None,
        step: FoundStep | None = None,
    ) -> None:
        earlier, dtype = self.values[parents[0]], dtype_of(self.root)
        if view is None or dtype_of(value) not in (dtype, sum_dtype(dtype)):
            return
        branch = Branch(view, (*earlier.steps, *filter(None, [step])), parents, positions)
        if step and ("square" in earlier.kinds or not is_placed_alike(value, parents[0])):
            return
        # A sum takes one more step.
        if len(shortened_kinds(branch.kinds)) < MAX_STEPS and not self.flow.is_tangent(value):
            self.values[value] = branch
            self.taken.update(positions)
            self._follow(value)

    def _take(self, position: int) -> None:
        eqn = self.flow.eqns[position]
        own = [atom for atom in eqn.invars if isinstance(atom, Var) and atom in self.values]
        if any(value in self.ends for value in own):
            return
        name, branch = eqn.primitive.name, self.values[own[0]]
        if name in SUMS:
            if found := total_from(self.flow, position, self.frame_of(own[0]), bool(branch.steps)):
                total, positions = found
                self.sums[positions[-1]], self._totals[positions[-1]] = own[0], total
                self.taken.update(positions)
        elif is_view(eqn):
            self._add(eqn.outvars[0], (own[0],), [position], views.forward(branch.view, eqn))
        elif name in (CAST, "copy"):
            self._add(eqn.outvars[0], (own[0],), [position], branch.view)
        elif step := self._square(eqn, own) or self._affine(eqn, own):
            self._add(eqn.outvars[0], tuple(own), [position], branch.view, step)

    def _square(self, eqn: JaxprEqn, own: Sequence[Var]) -> FoundStep | None:
        name, first, last = eqn.primitive.name, self.values[own[0]], self.values[own[-1]]
        alike = first.view == last.view and _are_same(first.steps, last.steps)
        squares = (
            name == "square"
            or (name == "integer_pow" and eqn.params["y"] == 2)
            or (name == "pow" and self.flow.constant(eqn.invars[1]) == 2)
            or (name == "mul" and len(own) == 2 and alike)
        )
        return FoundStep("square") if squares and set(first.kinds) <= {"add"} else None

    def _affine(self, eqn: JaxprEqn, own: Sequence[Var]) -> FoundStep | None:
        name, value = eqn.primitive.name, own[0]
        if name not in AFFINE_KINDS or len(own) > 1 or shape_of(eqn.outvars[0]) != shape_of(value):
            return None
        if name in ("sub", "div") and eqn.invars[0] is not value:
            return None
        other: Any = eqn.invars[eqn.invars[0] is value]
        operand: Source | float | None = self.flow.constant(other)
        if operand is None:
            operand = operand_source(self.flow, other, self.values[value].view, self.frame.shape)
        if operand is None or not self._is_small(operand):
            return None
        return FoundStep(AFFINE_KINDS[name], 0.0, operand, undone=name in ("sub", "div"))

    def _is_small(self, operand: Source | float | None) -> bool:
        view = operand.view if isinstance(operand, Source) else ()
        return not any(self.frame.is_spatial(part) for parts in view for part in parts)


def _are_same(first: Sequence[FoundStep], second: Sequence[FoundStep]) -> bool:
    return len(first) == len(second) and all(a.is_same(b) for a, b in zip(first, second))
