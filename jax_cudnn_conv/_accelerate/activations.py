"""Finds the equations that make up an activation, from its input or from its result."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from .._model.geometry import Shape
from .._model.kinds import ACTIVATIONS, can_fuse
from .dataflow import REACH, Dataflow
from .equations import AFFINE_KINDS, CAST, allowing, contents_of, dtype_of, is_elementwise, shape_of
from .formulas import Algebra, Formula
from .layer import FoundStep
from .sources import Source, operand_source
from .templates import INPUT, OPERAND, kinds_by_formula, known_rule_sources
from .views import View

# How many equations may lie between an operand and its use, as in `1 / (alpha + epsilon)`.
_OPERAND_DEPTH = 3


class Activation(NamedTuple):
    step: FoundStep
    input: Var
    result: Var
    positions: Sequence[int]


def activation_after(
    flow: Dataflow, value: Var, view: View | None, shape: Shape
) -> Activation | None:
    """The longest that takes all of the value's readers. `view` leads from `shape` to the value."""
    if _goes_to_a_step(flow, value):
        return None
    waiting = set(flow.readers[value])
    taken: list[int] = []
    ends = []
    while waiting and len(taken) < REACH and _can_take(flow, position := min(waiting)):
        waiting.remove(position)
        taken.append(position)
        if not waiting:
            ends.append(len(taken))
        waiting |= flow.readers[flow.eqns[position].outvars[0]]
    found = (_Region(flow, value, taken[:end], view, shape).activation() for end in ends[::-1])
    return next(filter(None, found), None)


def _goes_to_a_step(flow: Dataflow, value: Var) -> bool:
    """Whether it only meets an array in an add or a scale. No activation starts so, and a run of
    those would be searched once from each of them."""
    position = flow.only_reader(value)
    if position is None or flow.eqns[position].primitive.name not in AFFINE_KINDS:
        return False
    others = (atom for atom in flow.eqns[position].invars if atom is not value)
    return any(flow.constant(atom) is None for atom in others)


def activation_before(flow: Dataflow, result: Var) -> Activation | None:
    """The longest that makes `result`, takes no operand, and has no other value that is read."""
    waiting = {result}
    taken: list[int] = []
    found = None
    while waiting and len(taken) < REACH:
        latest = max(waiting, key=lambda var: flow.maker.get(var, -1))
        position = flow.maker.get(latest)
        if position is None or not _can_take(flow, position):
            break
        if taken and not flow.readers[latest] <= set(taken):
            break
        taken.insert(0, position)
        waiting.remove(latest)
        waiting.update(
            atom
            for atom in flow.eqns[position].invars
            if isinstance(atom, Var) and flow.constant(atom) is None
        )
        if len(waiting) == 1 and (value := next(iter(waiting))).aval == result.aval:
            longer = _Region(flow, value, tuple(taken), None, ()).activation()
            found = longer if longer and longer.step.operand is None else found
    return found


def _can_take(flow: Dataflow, position: int) -> bool:
    return flow.is_free(position) and _may_be_part(flow.eqns[position])


def _may_be_part(eqn: JaxprEqn) -> bool:
    return is_elementwise(eqn) and contents_of(eqn).rule_sources <= known_rule_sources()


class _Region:
    """Elementwise equations that make one value from another, and from values at their side."""

    def __init__(
        self, flow: Dataflow, value: Var, positions: Sequence[int], view: View | None, shape: Shape
    ) -> None:
        self.flow, self.value, self.positions = flow, value, positions
        self.view, self.shape = view, shape
        self.eqns = [flow.eqns[position] for position in positions]
        self.result = self.eqns[-1].outvars[0]
        self.algebra = Algebra(dtype_of(self.result))

    def activation(self) -> Activation | None:
        if shape_of(self.result) != shape_of(self.value) or self.eqns[-1].primitive.name == CAST:
            return None
        if not jnp.issubdtype(self.algebra.dtype, jnp.floating):
            return None
        with allowing(self.algebra.dtype):
            step = next(self._steps(), None)
        return step and Activation(step, self.value, self.result, self.positions)

    def _steps(self) -> Iterator[FoundStep]:
        """Tries each value at the side as the activation's parameter."""
        dtype = self.algebra.dtype
        own = {self.value, *(eqn.outvars[0] for eqn in self.eqns)}
        sides = [a for e in self.eqns for a in e.invars if not (isinstance(a, Var) and a in own)]
        constants = list(map(self.flow.constant, sides))
        if formula := self._formula(None):
            if kind := kinds_by_formula(dtype, None).get(formula):
                yield FoundStep(kind)
            # A factor of 1 need not be written.
            for constant in dict.fromkeys([*(c for c in constants if c is not None), 1.0]):
                kind = kinds_by_formula(dtype, self.algebra.number(constant)).get(formula)
                if kind and not ACTIVATIONS[kind].constant:
                    yield FoundStep(kind, operand=constant)
                elif kind and can_fuse(kind, constant):
                    yield FoundStep(kind, constant)
        for atom in (atom for atom, constant in zip(sides, constants) if constant is None):
            source = operand_source(self.flow, atom, self.view, self.shape)
            kind = kinds_by_formula(dtype, OPERAND).get(self._formula(source)) if source else None
            if kind and not ACTIVATIONS[kind].constant:
                yield FoundStep(kind, operand=source)

    def _formula(self, operand: Source | None) -> Formula | None:
        known: dict[Var, Formula | None] = {self.value: INPUT}
        for eqn in self.eqns:
            operands = [
                known[atom]
                if isinstance(atom, Var) and atom in known
                else self._side(atom, self.view, operand, _OPERAND_DEPTH)
                for atom in eqn.invars
            ]
            known[eqn.outvars[0]] = self.algebra.of_equation(eqn, operands)
            if not known[eqn.outvars[0]]:
                return None
        return known[self.result]

    def _side(
        self, atom: Any, view: View | None, operand: Source | None, depth: int
    ) -> Formula | None:
        if (constant := self.flow.constant(atom)) is not None:
            return self.algebra.number(constant)
        source = operand and operand_source(self.flow, atom, view, self.shape)
        if not (operand and source):
            return None
        if source.is_same(operand):
            return OPERAND
        eqn = self.flow.made_by(source.atom)
        if not (depth and eqn and _may_be_part(eqn)):
            return None
        operands = [self._side(other, source.view, operand, depth - 1) for other in eqn.invars]
        return self.algebra.of_equation(eqn, operands)
