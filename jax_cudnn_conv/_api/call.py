"""Takes checked arguments from the caller's layout to the primitives' and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from .._lowering.slicing import MAX_BYTES
from .._model.geometry import Shape
from .._model.problem import Problem
from .._model.steps import Extent, Gate, Step, Steps, operand_name
from .._primitives.fed import Recipe, fed_layer
from .._primitives.gated import gated_layer
from .._primitives.junction import layer_before_junction, passing_on
from .._primitives.layer import layer
from .._primitives.moments import convolve_with_moments
from .._primitives.written import with_gradient_written
from .sharding import OutSharding, Spec, explicit_mesh, following, on_mesh, pin, spec_of

_MANY_WEIGHTS = 2**10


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

    def enter_spec(self, spec: Spec, groups: int) -> Spec:
        return self._regroup_spec(self.sizes(spec), groups)

    def leave_spec(self, spec: Spec, groups: int) -> Spec:
        return self.shape(self._regroup_spec(spec, groups))

    def _regroup_spec(self, spec: Spec, groups: int) -> Spec:
        if not self.regrouped:
            return spec
        *window, inputs, outputs = spec
        return (*window, outputs, inputs) if groups == 1 else (*window, None, outputs)

    def _regroup(self, array: Array, groups: int) -> Array:
        if not self.regrouped:
            return array
        *window, inputs, outputs = array.shape
        split = array.reshape(*window, inputs, groups, outputs // groups)
        return split.swapaxes(-1, -3).reshape(*window, outputs // groups, groups * inputs)

    def _flip(self, array: Array) -> Array:
        return lax.rev(array, range(array.ndim - 2)) if self.flipped else array


Layouts = tuple[Layout, Layout, Layout]  # Of the two operands and the result.


@dataclass(frozen=True)
class Call:
    problem: Problem
    layouts: Layouts
    out_sharding: OutSharding = None
    moments: Extent | None = None
    before_junction: bool = False
    recipe_activation: Steps = ()
    gate: Gate | None = None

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
def convolution(
    call: Call, a: Array, b: Array, operands: Sequence[Array | None], recipe: Recipe | None = None
) -> list[Array]:
    """The result, its two moments if they are wanted, and `a` if there is a junction. Those and a
    gate need a mesh without Explicit axes.

    `operands` are those of the epilogue's steps, each with the result's axes.
    """
    problem, g = call.problem, call.problem.geometry
    last = call.layouts[2]

    def enter(step: Step, operand: Array) -> Array:
        shape = step.operand_shape(problem.result_shape)
        ordered = last.enter(operand.astype(step.dtype), g.groups)
        sizes = (*ordered.shape[: len(shape) - 2], ordered.shape[-1])
        return jnp.broadcast_to(ordered.reshape(sizes), shape[1:]).reshape(shape)

    def run(a: Array, b: Array, *operands: Array | None) -> Any:
        inputs = {}
        for i, (name, role, array) in enumerate(zip("aw", problem.operands, (a, b))):
            if role == "w" and array.size >= _MANY_WEIGHTS and not problem.lax_reason:
                array = with_gradient_written(array)
            if problem.parts and name == "a":
                inputs[name] = _enter_parts(call, array)
                continue
            ordered = call.layouts[i].enter(array.astype(problem.dtype_of(role)), g.groups)
            # XLA spreads shardings through reshapes first, and only later through indexing.
            inputs[name] = pin(ordered.reshape(g.shape(role)), mesh, (None, *specs[i]))
        for i, (step, operand) in enumerate(zip(problem.epilogue, operands)):
            if operand is not None:
                inputs[operand_name(i)] = enter(step, operand)
        result, *rest = _results(call, inputs, recipe)
        if problem.junction:
            rest[-1] = call.layouts[0].leave(rest[-1].reshape(rest[-1].shape[1:]), g.groups)
        result = pin(result, mesh, (None, *specs[2]))
        result = last.leave(result.reshape(result.shape[1:]), g.groups)
        return [result, *rest] if rest else result

    mesh = explicit_mesh((a, b, *operands), call.out_sharding)
    specs = _specs(call, mesh, a, b)
    out_sharding = call.out_sharding
    if out_sharding is None:
        out_sharding = PartitionSpec(*last.leave_spec(specs[2], g.groups))
    shape = last.shape(problem.result_shape[1:])
    return jax.tree.leaves(on_mesh(run, (a, b, *operands), shape, (), out_sharding))


def _enter_parts(call: Call, a: Array) -> Array:
    """XLA undoes a concatenation only where nothing stands between it and its slices."""
    problem, layout = call.problem, call.layouts[0]
    parts = lax.split(a, problem.parts, layout.order[-1])
    return jnp.concatenate([layout.enter(x.astype(problem.dtype), 1)[None] for x in parts], -1)


def _results(call: Call, inputs: dict[str, Array], recipe: Recipe | None) -> list[Array]:
    if call.gate:
        return gated_layer(call.problem, call.gate, inputs)
    if recipe:
        return fed_layer(call.problem, call.moments, inputs, recipe, call.recipe_activation)
    if call.problem.junction:
        return passing_on(call.problem, call.moments, inputs)
    if call.moments:
        return convolve_with_moments(call.problem, inputs, call.moments)
    return [(layer_before_junction if call.before_junction else layer)(call.problem, inputs)]


def _specs(call: Call, mesh: AbstractMesh | None, a: Array, b: Array) -> list[Spec]:
    """Of the two operands and the result on Explicit axes, in the primitives' order."""
    problem, g = call.problem, call.problem.geometry
    specs = [
        layout.enter_spec(spec_of(jax.typeof(x).sharding, x.ndim), g.groups)
        for layout, x in zip(call.layouts, (a, b))
    ]
    if call.out_sharding is not None:
        return [*specs, call.layouts[2].enter_spec(spec_of(call.out_sharding, a.ndim), g.groups)]
    # Programs rely on a result's type, so this default stays: its features are whole.
    wanted = [None] * a.ndim if problem.op == "wgrad" else [*specs[0][:-1], None]
    return [*specs, following(mesh, wanted, problem.result_shape[1:])]
