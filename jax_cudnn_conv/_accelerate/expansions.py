"""Folds a batch norm into the 1x1 convolution before it, if that widens a large value.

The norm's passes over the wide result become fewer over the narrow input. The layer then stands
where the norm ended, and takes the steps that follow.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import islice, takewhile
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var
from jax.sharding import get_abstract_mesh

from .._api.applied import Applied
from .._api.call import Layout
from .._api.projection import Projection, project
from .._model.kinds import AFFINE
from .._model.steps import MAX_STEPS, Step
from . import views
from .branches import Branches
from .epilogue import take_epilogue
from .equations import Changes, allowing, defer, dtype_of, shape_of, var_like
from .frames import Frame
from .layer import FoundStep, Layer, operands_of
from .links import Links
from .norm_passes import Sums
from .notes import in_name_of
from .placement import run_as_typed
from .sources import Source

# About seven passes move from the result to the input, for a dozen more small kernels.
_MIN_BYTES_GAINED = 2**26
_MIN_WIDENING = 2
_MAX_CHANNELS = 256  # The Gram matrix takes as many products for each element.

Job = Callable[[Projection, Sequence[Applied]], Sequence[Array]]


def fold_norm(tree: Branches, links: Links) -> Changes:
    """Empty if it cannot."""
    layer, flow = links.maker_of(tree.root, tree.frame), tree.flow
    written = [value for value in tree.values if tree.is_read_outside(value)]
    if not (layer and len(written) == 1 and _widens(layer) and flow.is_like_anchor(layer.anchor)):
        return {}
    (result,), start = written, max(layer.positions)
    branch = tree.values[result]
    folded = list(takewhile(_is_affine_by_channel, branch.steps))
    rest = branch.steps[len(folded) :]
    if dtype_of(result) != layer.dtype or len(rest) >= MAX_STEPS or not _sums_follow(tree):
        return {}

    new = partial(var_like, result, dtype=jnp.float32)
    *sizes, features = tree.frame.shape
    channels = layer.lhs_shape[layer.params["dimension_numbers"].lhs_spec[1]]
    x, matrix = new((*sizes, channels), dtype=layer.dtype), new((channels, features))
    projection = [x, matrix, *(new((features,)) for _ in range(3))]
    changes: Changes = {position: [] for position in (*tree.taken, *layer.positions)}

    def put(position: int, run: Any, inputs: Sequence[Any], outputs: Sequence[Var]) -> None:
        changes[position] = [defer(flow.eqns[position], run, invars=inputs, outvars=outputs)]
        flow.add_reader(position, inputs)

    def derive(position: int, job: Job, steps: Sequence[FoundStep], outputs: list[Var]) -> None:
        run = partial(_derive, job, tree.frame, steps, [var.aval for var in outputs])
        put(position, run, [*projection, *operands_of(steps)], outputs)

    links.release(layer)
    w, bias, end = new(shape_of(matrix)), new((features,)), branch.positions[-1]
    put(start, in_name_of(partial(_project, copy(layer)), flow, layer, w), layer.inputs, projection)
    for steps, positions, sums in tree.passes():
        outputs = [flow.eqns[at].outvars[0] for at in positions]
        derive(positions[0], partial(_sums, sums), steps, outputs)
    derive(end, Projection.with_steps, folded, [w, bias])
    flow.claimed.update(tree.taken)

    of_bias = FoundStep("add", operand=Source(bias, views.whole(tree.frame.shape)[-1:]))
    _restate(layer, x, w, tree.frame)
    layer.after, layer.positions = [of_bias, *rest], [end]
    layer.result, layer.result_view = result, branch.view
    take_epilogue(flow, layer)
    flow.claimed.update(layer.positions)
    flow.add_reader(max(layer.positions), layer.inputs)
    *earlier, last = (step.kind for step in layer.after)
    if set(earlier) == {"add"} and last == "relu":
        layer.before_junction = links.takes_derivative(layer.result, Step("relu"))
    return changes


def _widens(layer: Layer) -> bool:
    """float16 lacks the range for the statistics' gradient. In TF32, the kernels would round
    the scaled weights once more than lax does."""
    params, (lhs_spec, _, out_spec) = layer.params, layer.params["dimension_numbers"]
    channels, features = layer.lhs_shape[lhs_spec[1]], layer.shape[out_spec[1]]
    pixels = prod(layer.shape) // features
    pointwise = (
        prod(shape_of(layer.rhs)) == channels * features
        and {*params["window_strides"], *params["lhs_dilation"], *layer.upsampling} == {1}
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and not any(map(any, params["padding"]))
    )
    # Devices would each gain less, and have more to exchange.
    meshes = get_abstract_mesh(), layer.lhs.atom.aval.sharding.mesh
    shared = any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)
    return (
        pointwise
        and not shared
        and not (layer.junction and layer.junction.made_by)
        and layer.dtype == jnp.bfloat16
        and all(_varies_only_along(step, out_spec[1]) for step in layer.after)
        and _MIN_WIDENING * channels <= features
        and channels <= _MAX_CHANNELS
        and pixels * (features - channels) * layer.dtype.itemsize >= _MIN_BYTES_GAINED
    )


def _varies_only_along(step: FoundStep, axis: int) -> bool:
    view = step.operand.view if isinstance(step.operand, Source) else ()
    return all(part.axis == axis for parts in view for part in parts)


def _is_affine_by_channel(step: FoundStep) -> bool:
    """A branch's operands have the frame's axes, and never vary in space."""
    view = step.operand.view if isinstance(step.operand, Source) else ()
    return step.kind in AFFINE and all(part.axis for parts in view for part in parts)


def _sums_follow(tree: Branches) -> bool:
    """With a variance among them, the block was not linear and need not stay transposable."""
    steps = [step for value in tree.sums.values() for step in tree.values[value].steps]
    shifts = [step for step in steps if step.kind != "square"]
    return (
        len(shifts) < len(steps)
        and all(step.kind == "add" and _is_affine_by_channel(step) for step in shifts)
        and not any(sums.by_sample for *_, sums in tree.passes())
    )


def _restate(layer: Layer, x: Var, w: Var, frame: Frame) -> None:
    """As a channel-last layer of x, whose weights are a matrix."""
    rank = len(frame.shape)
    data = (0, rank - 1, *range(1, rank - 1))
    numbers = lax.ConvDimensionNumbers(data, (1, 0, *range(2, rank)), data)
    layer.params = layer.params | {"dimension_numbers": numbers, "out_sharding": None}
    layer.lhs, layer.lhs_shape = Source(x, views.whole(shape_of(x))), shape_of(x)
    layer.rhs, layer.rhs_views, layer.shape, layer.views = w, (), frame.shape, []
    layer.declined = None


def _project(layer: Layer, *inputs: Array) -> list[Array]:
    lhs, rhs, _, adds = layer.arguments(*inputs)
    lhs_spec, rhs_spec, _ = layer.params["dimension_numbers"]
    x, w = Layout.of_data(lhs_spec).enter(lhs, 1), Layout.of_weights(rhs_spec).enter(rhs, 1)
    with allowing(layer.dtype):
        projection = project(x.astype(layer.dtype), w.reshape(w.shape[-2:]))
        return list(projection._replace(offset=projection.with_steps(adds)[1]))


def _derive(
    job: Job, frame: Frame, steps: Sequence[FoundStep], avals: Sequence[Any], *inputs: Array
) -> list[Array]:
    """The inputs are a projection's fields, and the steps' operands."""

    def run(*inputs: Array) -> list[Array]:
        rest = iter(inputs)
        projection = Projection(*islice(rest, len(Projection._fields)))
        applied = [step.applied(rest, frame.shape, projection.w.dtype, wide=True) for step in steps]
        return list(job(projection, applied))

    return run_as_typed(run, inputs, avals)


def _sums(sums: Sums, projection: Projection, steps: Sequence[Applied]) -> list[Array]:
    adds = [step for step in steps if step.kind == "add"]
    total, squares = projection.sums(adds)
    return sums.finish([total, total if steps and steps == adds else squares], projection.x.ndim)
