"""The backward pass on an NVIDIA GPU: as one call, or as a pass over dy for the steps alone."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from .._model.dtypes import sum_dtype
from .._model.geometry import Role, Shape
from .._model.problem import Problem
from .._model.steps import Derivative, Step, operand_name
from . import workspace
from .custom_call import custom_call, describe_steps, gradient_role
from .each_copy import for_each_copy
from .gpu_path import describe
from .rewrites import REWRITES, Rewrite, map_back
from .route import BIAS, has_one_pass_backward, runs_each_copy
from .slicing import Slicing, share, slice_up


def one_pass_backward(
    problem: Problem,
    named: dict[str, Array],
    bias_dtype: jnp.dtype | None,
    *,
    devices: int,
    rewrites: Sequence[Rewrite] = REWRITES,
) -> list[Array] | None:
    """The gradients of a, w and, given its dtype, the bias. They may be wider than asked for.
    None if apart is better."""
    g, a = problem.geometry, problem.operands[0]
    if g.empty:
        return None
    if runs_each_copy(problem.making("w")):
        run = partial(one_pass_backward, bias_dtype=bias_dtype, rewrites=rewrites)
        return for_each_copy(run, problem, named, devices=devices)
    wide_bias = None if bias_dtype is None else sum_dtype(bias_dtype)
    for index, rewrite in enumerate(rewrites):
        restatement, for_wgrad = rewrite(problem.making(a)), rewrite(problem.making("w"))
        if not (restatement or for_wgrad):
            continue
        agreed = restatement and for_wgrad and restatement.geometry == for_wgrad.geometry
        if not (restatement and agreed and (map_bias := restatement.bias_of(problem.result))):
            return None
        maps = {name: getattr(restatement, role) for name, role in _sides(problem).items()}
        maps[BIAS] = map_bias
        inner = problem.with_wide_dw() if restatement.repeats_weights else problem
        gradients = one_pass_backward(
            inner.but(geometry=restatement.geometry),
            {name: maps[name](operand) for name, operand in named.items()},
            wide_bias,
            devices=devices,
            rewrites=rewrites[index + 1 :],
        )
        shapes = {"a": g.shape(a), "w": g.shape("w"), BIAS: _bias_shape(problem)}
        return gradients and [
            map_back(maps[name], shapes[name], one) for name, one in zip(shapes, gradients)
        ]
    slicing = slice_up(problem.making("w"), devices)
    if slicing is None or not has_one_pass_backward(problem, bias_dtype is not None):
        return None
    if slicing.needs_wide_parts(devices):
        return one_pass_backward(
            problem.with_wide_dw(), named, bias_dtype, devices=devices, rewrites=()
        )
    return _call_backward(
        problem, slicing, named, wide_bias if slicing.of_batch > 1 else bias_dtype
    )


def _sides(problem: Problem) -> dict[str, Role]:
    return {"dy": problem.result, "saved": problem.result, "a": problem.operands[0], "w": "w"}


def _bias_shape(problem: Problem) -> Shape:
    return problem.geometry.copies, problem.result_shape[-1]


def _call_backward(
    problem: Problem, slicing: Slicing, named: dict[str, Array], bias_dtype: jnp.dtype | None
) -> list[Array]:
    sides, one_slice = _sides(problem), problem.but(geometry=slicing.geometry)
    roles = {"dy": "y", "saved": "saved", "a": "x", "w": "w"}
    inputs = {roles[name]: slicing.cut(sides[name], named[name]) for name in roles if name in named}
    if BIAS in named:
        inputs[BIAS] = slicing.repeat(named[BIAS])
    outputs = {
        "dx": ShapeDtypeStruct(slicing.slice_shape(sides["a"]), problem.dtype),
        "dw": ShapeDtypeStruct(slicing.slice_shape("w"), problem.dtype_of("w")),
    }
    if bias_dtype is not None:
        outputs[gradient_role(BIAS)] = ShapeDtypeStruct(_bias_shape(one_slice)[1:], bias_dtype)
    description = describe(slicing, "backward") | {
        "epilogue": describe_steps(problem.epilogue),
        "transposed": problem.op == "dgrad",
        "saved_at": problem.saved_at,
        "workspace": workspace.for_backward(one_slice),
    }
    da, dw, *dbias = custom_call(description, inputs, outputs).values()
    return [
        slicing.join(sides["a"], da),
        slicing.join("w", dw),
        *(map_back(slicing.repeat, _bias_shape(problem), part) for part in dbias),
    ]


class _Matrices:
    """dy as slices of (matrices, rows, features), with a row of each small operand for a matrix."""

    def __init__(self, shape: Shape, by_sample: bool, devices: int) -> None:
        self._copies, batch, *spatial, self.features = shape
        self._of_copies, self._of_batch = share(self._copies, batch, devices)
        self._runs = batch if by_sample else self._of_batch  # Of one copy's batch.
        self.count = self._copies // self._of_copies * self._runs // self._of_batch
        self.rows = batch // self._runs * prod(spatial)

    def shape(self, full: bool) -> Shape:
        return (self.count, *[self.rows] * full, self.features)

    def cut(self, array: Array) -> Array:
        return self._slices(array, self.shape(True))

    def spread(self, operand: Array) -> Array:
        rows = operand.reshape(self._copies, -1, self.features)
        whole = jnp.broadcast_to(rows, (self._copies, self._runs, self.features))
        return self._slices(whole, self.shape(False))

    def _slices(self, array: Array, shape: Shape) -> Array:
        parts = array.reshape(self._copies, self._of_batch, -1, self.features).swapaxes(0, 1)
        return parts.reshape(self._of_copies * self._of_batch, *shape)


def pull_back(
    derivative: Derivative,
    saved_at: int | None,
    named: Mapping[str, Array],
    dtype: jnp.dtype,
    devices: int,
) -> dict[str, Array]:
    """The wanted gradients, of which "z" is in `dtype`, from one pass over dy."""
    shape, steps = named["dy"].shape, derivative.steps
    step_of = {operand_name(i): step for i, step in enumerate(steps)}
    used = [step_of[name] for name in (*named, *derivative.wanted) if name in step_of]
    matrices = _Matrices(shape, any(step.extent == "sample" for step in used), devices)

    def is_full(name: str) -> bool:
        return name not in step_of or step_of[name].extent == "full"

    def cut(name: str, array: Array) -> Array:
        return matrices.cut(array) if is_full(name) else matrices.spread(array)

    def whole_shape(name: str) -> Shape:
        return step_of[name].operand_shape(shape) if name in step_of else shape

    def output(name: str) -> ShapeDtypeStruct:
        own = step_of[name].dtype if name in step_of else dtype
        parts = len(inputs["y"]) * prod(matrices.shape(is_full(name))) > prod(whole_shape(name))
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
        "epilogue": describe_steps(tuple(map(_by_matrix, steps))),
        "saved_at": saved_at if "saved" in named else None,
        "workspace": sums
        * workspace.for_sums(matrices.count, matrices.rows, matrices.features, dtype.itemsize),
    }
    outputs = {"dz" if n == "z" else gradient_role(n): output(n) for n in derivative.wanted}
    results = custom_call(description, inputs, outputs).values()
    return {
        name: map_back(partial(cut, name), whole_shape(name), result)
        for name, result in zip(derivative.wanted, results)
    }


def _by_matrix(step: Step) -> Step:
    return Step(step.kind, step.constant, "sample") if step.extent == "channel" else step
