"""What a call is to fuse, and the typed problem that it makes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._lowering.concatenated import with_parts
from .._lowering.fusing import may_normalise_on_load
from .._lowering.lax_steps import gated
from .._model.dtypes import is_quantised, sum_dtype
from .._model.geometry import Shape
from .._model.kinds import AFFINE
from .._model.problem import Junction, Problem
from .._model.steps import Extent, Gate, Step, Steps, only_adds
from .._primitives.fed import Recipe
from . import shuffling
from .applied import Applied
from .call import Call, Layout, Layouts, convolution
from .sharding import OutSharding, explicit_mesh

_CHANNEL_FIRST_FLOAT64 = "channel-first float64 is faster in lax"


class Fusion(NamedTuple):
    before: Sequence[Applied] = ()  # Without operands.
    after: Sequence[Applied] = ()  # At most MAX_STEPS, as is `before`.
    dtype: jnp.dtype | None = None  # Of the result, if not the data's.
    moments: Extent | None = None  # The steps then only add, and the result has the data's dtype.
    junction: Junction | None = None
    # The steps are adds and then an activation, whose derivative the next layer's junction takes.
    before_junction: bool = False
    # The input is these steps of this array. Here all axes are channel-last.
    made_from: tuple[Array, Sequence[Applied]] | None = None
    parts: Shape = ()  # The input is a concatenation of arrays with so many channels.
    rows: Shape = ()  # The result is shuffled by these factors; see shuffling.py.
    gate: Gate | None = None  # Last of all, on real floats. It goes with no moments or rows.


def run_fused(
    bare: Problem,
    layouts: Layouts,
    out_sharding: OutSharding,
    a: Array,
    b: Array,
    fusion: Fusion,
) -> list[Array]:
    """The results of `convolution`. Operands are rounded to `bare.dtype`. Float32 weights of 16-bit
    data get a float32 dw."""
    if fusion.rows:
        return [_run_shuffled(bare, layouts, out_sharding, a, b, fusion)]
    wanted = fusion.dtype or bare.dtype
    if is_quantised(bare.dtype, wanted):
        call = Call(bare.storing(bare.result, wanted), layouts, out_sharding)
        return [reduce(lambda y, step: step(y), fusion.after, convolution(call, a, b, ())[0])]
    result = jnp.dtype(jnp.promote_types(bare.dtype, wanted))
    problem = bare if result == sum_dtype(bare.dtype) else bare.but(dtype=result)
    problem = problem.storing(problem.result, result)
    if problem.op != "wgrad" and b.dtype == sum_dtype(problem.dtype):
        problem = problem.storing("w", b.dtype)
    problem = problem.but(
        prologue=tuple(Step(one.kind, one.constant) for one in fusion.before),
        prologue_of=problem.operands[0],
        junction=fusion.junction,
        epilogue=tuple(_step(one, layouts[2], problem) for one in fusion.after),
    )
    if _loses_to_lax(problem, layouts[0]):
        problem = problem.but(implementation="xla", declined=_CHANNEL_FIRST_FLOAT64)
    operands = [one.operand for one in fusion.after]
    recipe: Recipe | None = None
    activation: Steps = ()
    typed_apart = explicit_mesh((a, b, *operands), out_sharding)
    alone = not (fusion.junction or typed_apart)
    fuses_gate = only_adds(problem.epilogue) and wanted == problem.dtype and not typed_apart
    gate = fusion.gate if fuses_gate else None
    if alone:
        problem = with_parts(problem, fusion.parts)
    if fusion.made_from and alone and may_normalise_on_load(problem):
        recipe, activation = _recipe(problem, *fusion.made_from)
    links = fusion.moments, fusion.before_junction, activation, gate
    y, *rest = convolution(Call(problem, layouts, out_sharding, *links), a, b, operands, recipe)
    if fusion.gate and not gate:
        y = gated(fusion.gate, y, layouts[2].order[-1])
    return [y.astype(wanted), *rest]


def _run_shuffled(
    bare: Problem, layouts: Layouts, out_sharding: OutSharding, a: Array, b: Array, fusion: Fusion
) -> Array:
    rows, plain = fusion.rows, fusion._replace(rows=())
    operands = [step.operand for step in fusion.after]
    typed_apart = explicit_mesh((a, b, *operands), out_sharding)
    if typed_apart or not shuffling.can_fold(bare, fusion.after, rows):
        (y,) = run_fused(bare, layouts, out_sharding, a, b, plain)
        return shuffling.shuffled(y, layouts[2], rows)
    bare, layouts, a, b, after = shuffling.folded(bare, layouts, a, b, fusion.after, rows)
    return run_fused(bare, layouts, out_sharding, a, b, plain._replace(after=after))[0]


def _recipe(problem: Problem, x: Array, steps: Sequence[Applied]) -> tuple[Recipe | None, Steps]:
    """If the steps are adds and scales, and then at most one that has no operand."""
    affine = list(takewhile(lambda step: step.kind in AFFINE, steps))
    rest = steps[len(affine) :]
    fits = len(rest) <= 1 and all(step.operand is None for step in rest)
    if not fits or (x.shape, x.dtype) != (problem.geometry.shape("x")[1:], problem.dtype):
        return None, ()
    scale, shift = (jnp.full_like(x[:, *[slice(1)] * (x.ndim - 2)], n, jnp.float32) for n in (1, 0))
    for step in affine:
        scale, shift = step(scale) if step.kind == "scale" else scale, step(shift)
    rows = (one.reshape(1, len(x), -1) for one in (scale, shift))
    return Recipe(x[None], *rows), tuple(Step(step.kind, step.constant) for step in rest)


def _loses_to_lax(problem: Problem, data: Layout) -> bool:
    """cuDNN's float64 engines are channel-first, so our call would transpose such data twice."""
    return problem.dtype == jnp.float64 and data.order[-1] == 1 and not problem.steered


def _step(applied: Applied, layout: Layout, problem: Problem) -> Step:
    if applied.operand is None:
        return Step(applied.kind, applied.constant)
    data, line = problem.dtype, problem.result_shape[-2]
    dtype = data if applied.operand.dtype == data else sum_dtype(data)
    sizes = layout.sizes(applied.operand.shape)
    step = Step(applied.kind, extent=_extent(sizes), dtype=dtype, rounded=applied.rounded)
    return replace(step, by_line=step.extent == "full" and sizes[-2] == 1 < line)


def _extent(sizes: Shape) -> Extent:
    batch, *spatial, _ = sizes
    return "full" if set(spatial) != {1} else "channel" if batch == 1 else "sample"
