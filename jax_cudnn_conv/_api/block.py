"""Turns the public convolutions' arguments into steps, and fuses as many of them as it can."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._model.geometry import Geometry, Shape
from .._model.kinds import AFFINE
from .._model.options import current_options
from .._model.problem import Op, Problem
from .._model.steps import Gate, Step
from . import arguments as check
from . import shuffling, statistics, step_arguments, upsampling
from .applied import Applied
from .call import Layout, Layouts
from .fusion import Fusion, run_fused
from .sharding import OutSharding, check_out_sharding
from .step_arguments import ActivationLike, Function, GateLike


def run_block(
    op: Op,
    geometry: Geometry,
    layouts: Layouts,
    x: Array,
    w: Array,
    *,
    bias: ArrayLike | None,
    activation: ActivationLike,
    scale: ArrayLike | None,
    residual: ArrayLike | None,
    residual_after_activation: bool,
    input_scale: ArrayLike | None,
    input_shift: ArrayLike | None,
    input_activation: ActivationLike,
    dtype: DTypeLike | None,
    preferred_element_type: DTypeLike | None,
    precision: lax.PrecisionLike,
    out_sharding: OutSharding,
    implementation: str | None,
    repeats: Shape = (),
    parts: Shape = (),
    blocks: Shape = (),
    gate: GateLike = None,
) -> Array:
    """`geometry` is that of x with its pixels repeated this often on each spatial axis. x may
    be a concatenation of `parts` with so many channels. `blocks` are those of depth-to-space."""
    data = jnp.result_type(x, w) if dtype is None else check.floating_dtype("dtype", dtype)
    settings = check.precision(precision), check.implementation(implementation), current_options()
    problem = Problem(op, geometry, data, *settings)
    layout, shape = layouts[2], layouts[2].shape(problem.result_shape[1:])
    large_shape = shuffling.shuffled_shape(shape, layout, blocks) if blocks else shape

    affine = _affine({"input_scale": input_scale, "input_shift": input_shift}, layouts[0], x.shape)
    before = step_arguments.activation("input_activation", input_activation, layouts[0], x.shape)
    after: list[Function] = [*_affine({"scale": scale, "bias": bias}, layout, shape)]
    nonlinear = step_arguments.activation("activation", activation, layout, shape)
    skip: list[Function] = []
    if residual is not None:
        added = step_arguments.residual(residual, large_shape)
        added = shuffling.unshuffled(added, layout, blocks) if blocks else added
        skip.append(Applied("add", operand=added))
    late = check.flag("residual_after_activation", residual_after_activation)
    after += nonlinear + skip if late else skip + nonlinear
    halves = step_arguments.gate(gate, layout, large_shape)

    operands = [s.operand for s in after if isinstance(s, Applied) and s.operand is not None]
    promoted = jnp.result_type(data, *operands) if dtype is None else data
    result_dtype = check.result_dtype(preferred_element_type, data, promoted)
    if dtype is not None and any(map(jnp.iscomplexobj, (x, w, *operands))):
        raise TypeError(f"dtype={data.name} would drop the imaginary part of a complex argument")

    made_from, joined = None, x
    if affine:
        fusable = _fusable(before, x.dtype)
        if len(fusable) == len(before):
            made_from = _channel_last(x, [*affine, *fusable], layouts[0])
        x = statistics.normalised(x, layouts[0], [*affine, *fusable], problem.implementation)
        before = before[len(fusable) :]
    prologue = [step for step in _fusable(before, data) if step.operand is None]
    for function in before[len(prologue) :]:
        x = function(x)
    if repeats and upsampling.can_fold(geometry.axes, repeats) and not problem.lax_reason:
        geometry, layouts, x, w = upsampling.folded(geometry, layouts, x, w, repeats)
        problem = problem.but(op="dgrad", geometry=geometry)
    else:
        x = upsampling.repeated(x, layouts[0], repeats)
    fused = _fusable(after, result_dtype)
    fusion = Fusion(prologue, fused, result_dtype, made_from=made_from, parts=parts * (x is joined))
    if blocks and len(fused) == len(after):
        fusion = fusion._replace(rows=(*blocks[:-1], 1))
        blocks = (*[1] * (len(blocks) - 1), blocks[-1])
    if halves and not blocks and len(fused) == len(after):
        fusion = fusion._replace(gate=_fusable_gate(halves, result_dtype))
    (y,) = run_fused(problem, layouts, check_out_sharding(out_sharding), x, w, fusion)
    for function in after[len(fused) :]:
        y = function(y)
    y = shuffling.shuffled(y, layout, blocks) if blocks else y
    if fusion.gate or not halves:
        return y
    first, second = (
        functions[0](half) if functions else half
        for functions, half in zip(halves, jnp.split(y, 2, layout.order[-1]))
    )
    return first * second


def _fusable_gate(halves: Sequence[Sequence[Function]], dtype: jnp.dtype) -> Gate | None:
    first, second = (
        tuple(Step(one.kind, one.constant) for one in _fusable(half, dtype) if one.operand is None)
        for half in halves
    )
    whole = len(first) + len(second) == sum(map(len, halves))
    return (first, second) if whole and jnp.issubdtype(dtype, jnp.floating) else None


def _channel_last(
    x: Array, steps: Sequence[Applied], layout: Layout
) -> tuple[Array, list[Applied]]:
    return layout.enter(x, 1), [
        step if step.operand is None else replace(step, operand=layout.enter(step.operand, 1))
        for step in steps
    ]


def _affine(given: Mapping[str, ArrayLike | None], layout: Layout, shape: Shape) -> list[Applied]:
    """`given` holds a scale and then a shift."""
    return [
        Applied(kind, operand=step_arguments.by_channel(name, value, layout, shape))
        for kind, (name, value) in zip(("scale", "add"), given.items())
        if value is not None
    ]


def _fusable(functions: Sequence[Function], dtype: jnp.dtype) -> list[Applied]:
    """As many of the first as a kernel can take."""
    real, steps = jnp.issubdtype(dtype, jnp.floating), []
    for function in functions:
        if not (isinstance(function, Applied) and (real or function.kind in AFFINE)):
            break
        steps.append(function)
    return steps
