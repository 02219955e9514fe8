"""Fusion as data: the steps before and after a convolution, and what their derivatives read.

Value 0 of a list is its input, and value i + 1 is what step i makes of value i.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from .geometry import Shape
from .kinds import AFFINE, KINDS, Kind

# An operand is (copies, channels), (copies, batch, channels), or shaped as the values are.
Extent = Literal["channel", "sample", "full"]

MAX_STEPS = 6  # In a list; cuda/problem/problem.h has a role for each.


@dataclass(frozen=True)
class Step:
    kind: str
    constant: float = 0.0
    extent: Extent | None = None
    dtype: jnp.dtype | None = None  # Of the operand, and of its gradient.
    # The step multiplies by its kind's derivative at the operand: a prologue's, inside dgrad.
    pulls_back: bool = False
    at_output: bool = False  # That operand is the kind's result, not its input.
    # The user's program rounds the float32 operand to the data's dtype, so a call may as well.
    rounded: bool = False
    # The full operand is the same all along the last spatial axis, so a call may read less of it.
    by_line: bool = False

    @property
    def row(self) -> Kind:
        return KINDS[self.kind]

    @property
    def adds(self) -> bool:
        return self.kind == "add"

    @property
    def reads(self) -> str | None:
        return "output" if self.row.keeps_sign and self.constant > 0 else self.row.reads

    @property
    def label(self) -> str:
        if self.adds:
            return "residual" if self.extent == "full" and not self.by_line else "bias"
        return f"input_{self.kind}" if self.pulls_back else self.kind

    def apply(self, z: Array, operand: Array | None = None) -> Array:
        if self.pulls_back:
            assert operand is not None
            value = operand if self.at_output else Step(self.kind, self.constant).apply(operand)
            return self.gradient(z, operand, value, None)
        if self.row.constant:
            return self.row.function(z, self.constant)
        return self.row.function(z) if operand is None else self.row.function(z, operand)

    def gradient(self, dy: Array, z: Any, y: Any, operand: Array | None) -> Array:
        value = y if self.reads == "output" else z
        return self.row.gradient(dy, value, self.constant if operand is None else operand)

    def operand_shape(self, values: Shape) -> Shape:
        leading = {"channel": 1, "sample": 2, "full": len(values) - 1}[self.extent or "full"]
        return (*values[:leading], values[-1])


Steps = tuple[Step, ...]
# The product of two halves of the channels. Each has at most one step first, with no operand.
Gate = tuple[Steps, Steps]

# Names for sums over positions: of a list's output, and of its derivative by the list's input.
TOTAL, SLOPE = "total", "slope"


def operand_name(index: int) -> str:
    return f"operand{index}"


def operand_names(steps: Steps) -> tuple[str, ...]:
    return tuple(operand_name(i) for i, step in enumerate(steps) if step.extent)


@dataclass(frozen=True)
class Derivative:
    """Of a list's output. `wanted` names operands; any other name stands for the list's input."""

    steps: Steps
    wanted: Collection[str]

    @property
    def of_operands(self) -> list[int]:
        return [i for i in range(len(self.steps)) if operand_name(i) in self.wanted]

    @property
    def crossed(self) -> range:
        """The steps whose own input the gradient reaches."""
        of_input = len(self.of_operands) < len(self.wanted)
        first = 0 if of_input else min(self.of_operands, default=len(self.steps)) + 1
        return range(first, len(self.steps))

    @property
    def values_read(self) -> set[int]:
        steps = self.steps
        for_inputs = {i + (steps[i].reads == "output") for i in self.crossed if steps[i].reads}
        return for_inputs | {i for i in self.of_operands if not steps[i].adds}

    @property
    def saved_at(self) -> int | None:
        """The one value to keep from the forward pass. The later ones are computed from it."""
        return min(self.values_read, default=None)

    def operands_read(self, saved_at: int | None) -> tuple[str, ...]:
        replayed = range(saved_at or 0, max(self.values_read, default=0))
        nonlinear = (i for i in self.of_operands if self.steps[i].kind not in AFFINE)
        used = {*self.crossed, *nonlinear}
        return tuple(
            operand_name(i)
            for i, step in enumerate(self.steps)
            if step.extent and (i in replayed or (i in used and not step.adds))
        )

    def is_dy(self, index: int) -> bool:
        """Whether this operand's gradient is the output's own."""
        return self.steps[index].extent == "full" and only_adds(self.steps[index:])


def only_adds(steps: Steps) -> bool:
    return all(step.adds for step in steps)
