"""What the primitives become on an NVIDIA GPU: rewrites in plain JAX around custom calls."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax
from jax import Array

from .._model.activations import widen
from .._model.geometry import Role, Shape
from .._model.problem import Problem
from . import epilogue, workspace
from .custom_call import custom_call
from .halving import convolve_halves
from .kernel_rules import has_one_pass_backward
from .rewrites import REWRITES, Rewrite, map_back, run_restated
from .rewrites.per_example import as_matrix_products
from .slicing import Slicing, share, slice_up


def convolve(
    problem: Problem,
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    devices: int,
    rewrites: Sequence[Rewrite] = REWRITES,
) -> list[Array]:
    if problem.geometry.empty:
        return epilogue.convolve_nothing(problem, bias)
    if (products := as_matrix_products(problem, a, b)) is not None:
        return [products]
    for index, rewrite in enumerate(rewrites):
        if restatement := rewrite(problem):
            rest = partial(convolve, devices=devices, rewrites=rewrites[index + 1 :])
            return run_restated(problem, restatement, a, b, bias, rest)
    slicing = slice_up(problem, devices)
    if slicing is None:
        return convolve_halves(problem, a, b, bias, partial(convolve, devices=devices))

    operands = [slicing.cut(role, operand) for role, operand in zip(problem.operands, (a, b))]
    if bias is not None:
        operands.append(slicing.repeat(bias))
    description = _describe(slicing, problem.op) | {
        "bias": bias is not None,
        "keep_preactivation": problem.keep_preactivation,
        "workspace": workspace.for_convolution(problem.but(geometry=slicing.geometry)),
    }
    shapes = [_slice_shape(slicing, problem.result)] * (1 + problem.keep_preactivation)
    return [
        _join(slicing, problem.result, result)
        for result in custom_call(description, operands, shapes)
    ]


def one_pass_backward(
    problem: Problem,
    operands: dict[str, Array],
    sums: bool,
    *,
    devices: int,
    rewrites: Sequence[Rewrite] = REWRITES,
) -> list[Array] | None:
    """The gradients of a, w and, if `sums`, the bias, from one call; None if apart is better."""
    g, a = problem.geometry, problem.operands[0]
    if g.empty:
        return None
    for index, rewrite in enumerate(rewrites):
        restatement, for_wgrad = rewrite(problem.making(a)), rewrite(problem.making("w"))
        if not (restatement or for_wgrad):
            continue
        agreed = restatement and for_wgrad and restatement.geometry == for_wgrad.geometry
        if not (restatement and agreed and (map_bias := restatement.bias_of(problem.result))):
            return None
        maps = {name: getattr(restatement, role) for name, role in _backward_roles(problem).items()}
        maps["bias"] = map_bias
        gradients = one_pass_backward(
            problem.but(geometry=restatement.geometry),
            {name: maps[name](operand) for name, operand in operands.items()},
            sums,
            devices=devices,
            rewrites=rewrites[index + 1 :],
        )
        shapes = {"a": g.shape(a), "w": g.shape("w"), "bias": _bias_shape(problem)}
        return gradients and [
            map_back(maps[name], shapes[name], one) for name, one in zip(shapes, gradients)
        ]
    slicing = slice_up(problem.making("w"), devices)
    if slicing is None or not has_one_pass_backward(problem, sums):
        return None
    return _call_backward(problem, slicing, operands, sums)


def _backward_roles(problem: Problem) -> dict[str, Role]:
    return {"dy": problem.result, "saved": problem.result, "a": problem.operands[0], "w": "w"}


def _bias_shape(problem: Problem) -> Shape:
    return problem.geometry.copies, problem.geometry.shape(problem.result)[-1]


def _call_backward(
    problem: Problem, slicing: Slicing, operands: dict[str, Array], sums: bool
) -> list[Array]:
    roles, one_slice = _backward_roles(problem), problem.but(geometry=slicing.geometry)
    inputs = [slicing.cut(role, operands[name]) for name, role in roles.items() if name in operands]
    if "bias" in operands:
        inputs.append(slicing.repeat(operands["bias"]))
    description = _describe(slicing, "backward") | {
        "activation": problem.activation,
        "transposed": problem.op == "dgrad",
        "bias": "bias" in operands,
        "bias_grad": sums,
        "recompute": problem.activation != "identity" and "saved" not in operands,
        "workspace": workspace.for_backward(one_slice),
    }
    shapes = [_slice_shape(slicing, roles["a"]), _slice_shape(slicing, "w")]
    da, dw, *dbias = custom_call(description, inputs, shapes + [_bias_shape(one_slice)[1:]] * sums)
    return [
        _join(slicing, roles["a"], da),
        _join(slicing, "w", dw),
        *(map_back(slicing.repeat, _bias_shape(problem), part) for part in dbias),
    ]


def activation_backward(
    dy: Array, saved: Array | None = None, *, activation: str, sums: bool, devices: int
) -> list[Array]:
    copies, batch, *spatial, features = dy.shape
    if dy.size == 0:
        return epilogue.activation_backward(dy, saved, activation=activation, sums=sums)
    of_copies, of_batch = share(copies, batch, devices)
    matrices, rows = copies // of_copies, batch // of_batch * prod(spatial)

    def cut(array: Array) -> Array:
        parts = array.reshape(of_copies * matrices, of_batch, rows, features).swapaxes(0, 1)
        return parts.reshape(of_copies * of_batch, matrices, rows, features)

    description = {
        "op": "bias_grad",
        "batch": matrices,
        "y_size": [rows],
        "features": features,
        "activation": activation,
        "bias_grad": sums,
        "workspace": workspace.for_bias_grad(matrices, rows, features, dy.dtype.itemsize) * sums,
    }
    operands = [cut(array) for array in (dy, saved) if array is not None]
    shapes = [operands[0].shape[1:]] * (saved is not None) + [(matrices, features)] * sums
    results = custom_call(description, operands, shapes)
    if saved is not None:
        results[0] = map_back(cut, dy.shape, results[0])
    if sums:
        parts = widen(results[-1]).reshape(of_batch, copies, features)
        results[-1] = parts.sum(0).astype(dy.dtype)
    return results


def _slice_shape(slicing: Slicing, role: Role) -> Shape:
    whole = jax.ShapeDtypeStruct(slicing.problem.geometry.shape(role), slicing.problem.dtype)
    return jax.eval_shape(partial(slicing.cut, role), whole).shape[1:]


def _join(slicing: Slicing, role: Role, slices: Array) -> Array:
    return map_back(partial(slicing.cut, role), slicing.problem.geometry.shape(role), slices)


def _describe(slicing: Slicing, op: str) -> dict[str, Any]:
    problem, g = slicing.problem, slicing.geometry
    stacked = g.groups > problem.geometry.groups
    return {
        "op": op,
        "batch": g.copies * g.batch,
        "copies": g.copies > 1 and g.copies,
        "channels": g.channels,
        "features": g.features,
        "groups": g.groups,
        "x_size": [axis.x for axis in g.axes],
        "y_size": [axis.y for axis in g.axes],
        "window": [axis.window for axis in g.axes],
        "strides": [axis.stride for axis in g.axes],
        "dilation": [axis.dilation for axis in g.axes],
        "pad_low": [axis.pad_low for axis in g.axes],
        "activation": problem.activation,
        "taps_major": slicing.taps_major,
        "isolated_groups": stacked or g.isolated_groups or (g.depthwise and g.groups > 1),
        "tf32": problem.tensor_cores and problem.dtype.itemsize == 4,
        "kernels": problem.implementation is None,
        "autotune": problem.options.autotune,
        "deterministic": bool(problem.options.deterministic),
        "engine": problem.options.engine(op),
    }
