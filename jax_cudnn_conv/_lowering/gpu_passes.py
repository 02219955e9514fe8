"""Steps as a pass of their own on an NVIDIA GPU: their derivatives, and sums of their values."""

from collections.abc import Mapping
from functools import partial
from math import prod

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from .._model.dtypes import sum_dtype
from .._model.geometry import Shape
from .._model.steps import SLOPE, TOTAL, Derivative, Extent, Step, Steps, operand_name
from . import workspace
from .custom_call import custom_call, gradient_role
from .matrices import Matrices, describe_by_matrix


def totals(
    steps: Steps,
    wanted: tuple[str, ...],
    extent: Extent,
    named: Mapping[str, Array],
    devices: int,
) -> dict[str, Array]:
    """With dy left out, these are the gradients of a scale by 1 at the end and of an add of 0 at
    the start."""
    dtype = named["saved"].dtype
    first = (Step("add", 0.0, extent, sum_dtype(dtype)),) * (SLOPE in wanted)
    longer = (*first, *steps, Step("scale", 1.0, extent, sum_dtype(dtype)))
    moved = {operand_name(i): operand_name(i + len(first)) for i in range(len(steps))}
    moved |= {"saved": "saved", SLOPE: operand_name(0), TOTAL: operand_name(len(longer) - 1)}
    derivative = Derivative(longer, [moved[name] for name in wanted])
    found = pull_back(derivative, 0, {moved[name]: named[name] for name in named}, dtype, devices)
    return {name: found[moved[name]] for name in wanted}


def pull_back(
    derivative: Derivative,
    saved_at: int | None,
    named: Mapping[str, Array],
    dtype: jnp.dtype,
    devices: int,
) -> dict[str, Array]:
    """The wanted gradients, of which "z" is in `dtype`, from one pass over dy."""
    steps, wanted = derivative.steps, derivative.wanted
    for i in derivative.of_operands:
        centre, scale, shift = map(operand_name, range(i, i + 3))
        if _centres(steps[i : i + 3], dtype) and shift in wanted and scale in named:
            rest = Derivative(steps, [name for name in wanted if name != centre])
            found = pull_back(rest, saved_at, named, dtype, devices)
            return found | {centre: found[shift] * named[scale]}
    return _call(derivative, saved_at, named, dtype, devices)


def _centres(steps: Steps, dtype: jnp.dtype) -> bool:
    """Whether they are (z + c) * a + b, so that c's gradient is a times b's and needs no sum."""
    types = {(step.extent, step.dtype) for step in steps}
    alike = any(types == {(extent, sum_dtype(dtype))} for extent in ("channel", "sample"))
    return alike and [step.kind for step in steps] == ["add", "scale", "add"]


def _call(
    derivative: Derivative,
    saved_at: int | None,
    named: Mapping[str, Array],
    dtype: jnp.dtype,
    devices: int,
) -> dict[str, Array]:
    shape, steps = named["dy" if "dy" in named else "saved"].shape, derivative.steps
    step_of = {operand_name(i): step for i, step in enumerate(steps)}
    used = [step_of[name] for name in (*named, *derivative.wanted) if name in step_of]
    matrices = Matrices(shape, any(step.extent == "sample" for step in used), devices)

    def is_full(name: str) -> bool:
        return name not in step_of or step_of[name].extent == "full"

    def cut(name: str, array: Array) -> Array:
        return matrices.cut(array) if is_full(name) else matrices.spread(array)

    def whole_shape(name: str) -> Shape:
        return step_of[name].operand_shape(shape) if name in step_of else shape

    def output(name: str) -> ShapeDtypeStruct:
        own = step_of[name].dtype if name in step_of else dtype
        parts = matrices.slices * prod(matrices.shape(is_full(name))) > prod(whole_shape(name))
        wide = parts or (own is not None and own.itemsize < dtype.itemsize)
        return ShapeDtypeStruct(matrices.shape(is_full(name)), sum_dtype(dtype) if wide else own)

    inputs = {
        "y" if name == "dy" else name: cut(name, x.astype(jnp.promote_types(x.dtype, dtype)))
        for name, x in named.items()
    }
    sums = sum(not is_full(name) for name in derivative.wanted)
    description = {
        "op": "bias_grad",
        "dtype": dtype.name,
        "batch": matrices.count,
        "y_size": [matrices.rows],
        "features": matrices.features,
        "epilogue": describe_by_matrix(steps),
        "saved_at": saved_at if "saved" in named else None,
        "workspace": sums
        * workspace.for_sums(matrices.count, matrices.rows, matrices.features, dtype.itemsize),
    }
    outputs = {"dz" if n == "z" else gradient_role(n): output(n) for n in derivative.wanted}
    results = custom_call(description, inputs, outputs).values()
    return {
        name: matrices.join(partial(cut, name), whole_shape(name), result)
        for name, result in zip(derivative.wanted, results)
    }
