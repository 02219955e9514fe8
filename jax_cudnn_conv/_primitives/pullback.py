"""The steps' derivatives and their operands' gradients, in one pass over dy.

Operands are named by the parameter `names`. "z" is the gradient of the steps' input.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from .._lowering import gpu_passes, lax_steps
from .._model.dtypes import GPU_DTYPES
from .._model.steps import Derivative, Steps, only_adds, operand_name
from . import batching, common
from .common import Names


def pull_back(
    derivative: Derivative,
    saved_at: int | None,
    named: Mapping[str, Array],
    dtype: jnp.dtype,
    implementation: str | None,
) -> dict[str, Array]:
    """The wanted gradients, with that of "z" in `dtype`. Equal ones are computed once."""
    steps, dy = derivative.steps, named["dy"]
    source = {name: name for name in derivative.wanted}
    for i in derivative.of_operands:
        # A line's gradient is summed further, and must not be written in float32 for that.
        rounded_alike = steps[i].dtype == dtype or steps[i].by_line
        if derivative.is_dy(i):
            source[operand_name(i)] = "dy"
        elif steps[i].extent == "full" and rounded_alike and only_adds(steps[: i + 1]):
            source[operand_name(i)] = "z"
    if (
        "z" in source
        and only_adds(steps)
        and (dy.dtype == dtype or {*source.values()} <= {"z", "dy"})
    ):
        source["z"] = "dy"
    wanted = tuple(dict.fromkeys(name for name in source.values() if name != "dy"))
    found = {"dy": dy}
    if wanted:
        names = _names_read(Derivative(steps, wanted), saved_at)
        results = pullback_p.bind(
            *(named[name] for name in names),
            steps=steps,
            saved_at=saved_at,
            names=names,
            wanted=wanted,
            dtype=dtype,
            implementation=implementation,
        )
        found |= zip(wanted, results)
    dtypes = _dtypes(steps, dtype)
    return {name: found[source[name]].astype(dtypes[name]) for name in source}


def _names_read(derivative: Derivative, saved_at: int | None) -> Names:
    saved = ["saved"] if derivative.values_read else []
    return ("dy", *saved, *derivative.operands_read(saved_at))


def _dtypes(steps: Steps, dtype: jnp.dtype) -> dict[str, Any]:
    return {"z": dtype} | {operand_name(i): step.dtype for i, step in enumerate(steps)}


def _run(
    form: Any,
    *operands: Array,
    steps: Steps,
    saved_at: int | None,
    names: Names,
    wanted: Names,
    dtype: jnp.dtype,
    **_: Any,
) -> list[Array]:
    gradients = form(Derivative(steps, wanted), saved_at, dict(zip(names, operands)))
    return [gradients[name].astype(_dtypes(steps, dtype)[name]) for name in wanted]


_in_lax = partial(_run, lax_steps.pull_back)


def _on_gpu(*operands: Array, devices: int, **params: Any) -> list[Array]:
    dtype = params["dtype"]
    if params["implementation"] == "xla" or dtype.name not in GPU_DTYPES or operands[0].size == 0:
        return _in_lax(*operands, **params)
    return _run(partial(gpu_passes.pull_back, dtype=dtype, devices=devices), *operands, **params)


def _elsewhere(*operands: Array, **params: Any) -> list[Array]:
    if params["implementation"] == "cudnn":
        raise ValueError(common.NEEDS_GPU)
    return _in_lax(*operands, **params)


pullback_p = common.new_primitive("bias_grad", on_gpu=_on_gpu, elsewhere=_elsewhere)


@pullback_p.def_abstract_eval
def _abstract_eval(
    dy: ShapedArray, *_: Any, steps: Steps, wanted: Names, dtype: jnp.dtype, **__: Any
) -> list[ShapedArray]:
    shapes = {operand_name(i): step.operand_shape(dy.shape) for i, step in enumerate(steps)}
    dtypes = _dtypes(steps, dtype)
    return [common.shaped(dy, shapes.get(name, dy.shape), dtypes[name]) for name in wanted]


def _transpose(
    cotangents: Sequence[Any],
    dy: Any,
    *kept: Array,
    steps: Steps,
    saved_at: int | None,
    names: Names,
    wanted: Names,
    **_: Any,
) -> list[Any]:
    dots = {name: dot for name, dot in zip(wanted, cotangents) if not common.is_zero(dot)}
    if not dots:
        return [None] * len(names)
    total = lax_steps.push_forward(steps, saved_at, dict(zip(names[1:], kept)), dots, dy.aval.shape)
    return [total.astype(dy.aval.dtype)] + [None] * len(kept)


def _drop_unused(used: Sequence[bool], eqn: JaxprEqn) -> JaxprEqn:
    wanted = tuple(name for name, use in zip(eqn.params["wanted"], used) if use)
    names = _names_read(Derivative(eqn.params["steps"], wanted), eqn.params["saved_at"])
    return common.with_only(eqn, used, names, wanted)


common.define_derivatives(pullback_p, partial(common.jvp_through, _in_lax), _transpose)
common.define_batching(pullback_p, partial(batching.as_copies, pullback_p))
common.define_pruning(pullback_p, _drop_unused)
