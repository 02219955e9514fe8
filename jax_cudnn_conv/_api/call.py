"""Takes checked arguments from the caller's layout to the primitives' and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._lowering.slicing import MAX_BYTES
from .._model.geometry import Shape
from .._model.problem import Problem
from .._model.steps import Step, operand_name
from .._primitives.layer import layer
from .sharding import OutSharding, on_mesh


@dataclass(frozen=True)
class Layout:
    """An array's axes in the primitives' order, which leaves out the copies."""

    order: tuple[int, ...]
    flipped: bool = False  # Weights whose window runs backwards.
    # For weights stored as those of the opposite direction: (*window, K // groups, C).
    regrouped: bool = False

    @classmethod
    def of_data(cls, spec: Shape) -> "Layout":
        return cls((spec[0], *spec[2:], spec[1]))

    @classmethod
    def of_weights(cls, spec: Shape, *, reversed_direction: bool = False) -> "Layout":
        return cls((*spec[2:], spec[1], spec[0]), reversed_direction, reversed_direction)

    def sizes(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order)

    def shape(self, sizes: Shape) -> Shape:
        return tuple(sizes[position] for position in np.argsort(self.order))

    def enter(self, array: Array, groups: int) -> Array:
        return self._flip(self._regroup(array.transpose(self.order), groups))

    def leave(self, array: Array, groups: int) -> Array:
        return self._regroup(self._flip(array), groups).transpose(np.argsort(self.order))

    def _regroup(self, array: Array, groups: int) -> Array:
        if not self.regrouped:
            return array
        *window, inputs, outputs = array.shape
        split = array.reshape(*window, inputs, groups, outputs // groups)
        return split.swapaxes(-1, -3).reshape(*window, outputs // groups, groups * inputs)

    def _flip(self, array: Array) -> Array:
        return lax.rev(array, range(array.ndim - 2)) if self.flipped else array


@dataclass(frozen=True)
class Call:
    problem: Problem
    layouts: tuple[Layout, Layout, Layout]  # Of the two operands and the result.
    out_sharding: OutSharding = None

    def __post_init__(self) -> None:
        problem, g = self.problem, self.problem.geometry
        if problem.implementation == "cudnn" and problem.lax_reason:
            raise ValueError(
                f'implementation="cudnn" cannot run this: {problem.lax_reason}. '
                "Pass None to run it in lax."
            )
        if problem.lax_reason:
            return
        if any(abs(number) >= 2**31 for a in g.axes for number in (a.stride, a.reach, a.pad_low)):
            raise ValueError(
                f"strides, padding and dilated windows must be below 2^31, got {g.axes}"
            )
        if g.size("w") * problem.dtype.itemsize > MAX_BYTES:
            raise ValueError(
                f"the weights {g.shape('w')[1:]} take 2 GiB or more, which is beyond the limit. "
                'Split the features, or pass implementation="xla".'
            )


# Under jit, an eager call is one dispatch and a repeated layer is traced once.
@partial(jax.jit, static_argnums=0)
def convolution(call: Call, a: Array, b: Array, operands: Sequence[Array | None]) -> Array:
    """`operands` are those of the epilogue's steps, each with the result's axes."""
    problem, g = call.problem, call.problem.geometry
    first, _, last = call.layouts

    def enter(step: Step, operand: Array) -> Array:
        shape = step.operand_shape(problem.result_shape)
        ordered = last.enter(operand.astype(step.dtype), g.groups)
        sizes = (*ordered.shape[: len(shape) - 2], ordered.shape[-1])
        return jnp.broadcast_to(ordered.reshape(sizes), shape[1:]).reshape(shape)

    def run(a: Array, b: Array, *operands: Array | None) -> Array:
        inputs = {
            name: layout.enter(array.astype(problem.dtype_of(role)), g.groups)[None]
            for name, role, layout, array in zip("aw", problem.operands, call.layouts, (a, b))
        }
        for i, (step, operand) in enumerate(zip(problem.epilogue, operands)):
            if operand is not None:
                inputs[operand_name(i)] = enter(step, operand)
        return last.leave(layer(problem, inputs)[0], g.groups)

    shape = last.shape(g.shape(problem.result)[1:])
    follows: list[int | None] = [None] * len(shape)
    if problem.op != "wgrad":
        for result_axis, operand_axis in zip(last.order[:-1], first.order[:-1]):
            follows[result_axis] = operand_axis
    return on_mesh(run, (a, b, *operands), shape, follows, call.out_sharding)
