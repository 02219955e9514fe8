"""The activation's derivative and the bias gradient, in one pass over dy."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from .._lowering import epilogue, gpu_path
from .._model.problem import GPU_DTYPES
from . import common


def activation_backward(
    dy: Array, saved: Array | None, activation: str, sums: bool, implementation: str | None
) -> tuple[Array, Array | None]:
    """dz, and the bias gradient if `sums`. `saved` is None for the identity."""
    if saved is None and not sums:
        return dy, None
    operands = [dy] if saved is None else [dy, saved]
    results = bias_grad_p.bind(
        *operands, activation=activation, sums=sums, implementation=implementation
    )
    return dy if saved is None else results[0], results[-1] if sums else None


def _in_lax(*operands: Array, implementation: str | None, **params: Any) -> list[Array]:
    return epilogue.activation_backward(*operands, **params)


def _on_gpu(
    *operands: Array, implementation: str | None, devices: int, **params: Any
) -> list[Array]:
    if implementation == "xla" or operands[0].dtype.name not in GPU_DTYPES:
        return epilogue.activation_backward(*operands, **params)
    return gpu_path.activation_backward(*operands, devices=devices, **params)


def _elsewhere(*operands: Array, implementation: str | None, **params: Any) -> list[Array]:
    if implementation == "cudnn":
        raise ValueError(common.NEEDS_GPU)
    return epilogue.activation_backward(*operands, **params)


bias_grad_p = common.new_primitive("bias_grad", on_gpu=_on_gpu, elsewhere=_elsewhere)


@bias_grad_p.def_abstract_eval
def _abstract_eval(dy: ShapedArray, *saved: ShapedArray, sums: bool, **_: Any) -> list[ShapedArray]:
    shapes = [dy.shape] * len(saved) + [(dy.shape[0], dy.shape[-1])] * sums
    return [common.shaped(dy, shape) for shape in shapes]


def _transpose(
    cotangents: Sequence[Any], dy: Any, *saved: Array, activation: str, sums: bool, **_: Any
) -> list[Any]:
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    total: Any = cotangents[0] if saved else 0
    if sums:
        total += jnp.broadcast_to(epilogue.per_channel(cotangents[-1], dy.aval), dy.aval.shape)
    if not saved:
        return [total]
    return [*epilogue.activation_backward(total, *saved, activation=activation, sums=False), None]


def _batch(size: int, operands: Sequence[Array], axes: common.Axes, **params: Any) -> list[Array]:
    stacked = [common.into_copies(size, operand, axis) for operand, axis in zip(operands, axes)]
    copies = operands[0].shape[1 if axes[0] == 0 else 0]
    return [common.out_of_copies(size, copies, r) for r in bias_grad_p.bind(*stacked, **params)]


def _drop_unused(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    if used[-1]:
        return eqn
    return eqn.replace(outvars=eqn.outvars[:1], params=eqn.params | {"sums": False})


ad.primitive_jvps[bias_grad_p] = partial(common.jvp_through, _in_lax)
ad.primitive_transposes[bias_grad_p] = _transpose
common.define_batching(bias_grad_p, _batch)
common.define_pruning(bias_grad_p, _drop_unused)
