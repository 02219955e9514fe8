"""The public functions. `explain` runs the program, so that its engines are chosen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._accelerate.capture import Captured
from .._accelerate.modes import Mode, mode
from .._api.tracing import ARRAYS
from .._model.architectures import architecture_of
from .._primitives.sharded import recording
from .._runtime import architecture, is_nvidia
from .calls import planned_rows, tuned_rows
from .cards import card_named, card_of
from .names import named
from .report import Report
from .row import Row
from .rows import Target, rows_of


def explain(fn: Callable[..., Any] | Any = ..., /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fn(*args, **kwargs)` once, compiled, and reports each convolution in it.

    For each, the report has its name, what was fused, what stopped the fusion and what to change,
    its time and its floor. It includes the convolutions left to lax, with the reason. It prints as
    a table that ends with totals, and iterates as rows. A `jax.ShapeDtypeStruct` stands for an
    array of zeros. Other arguments that are not arrays are passed through as they are.
    """
    if fn is ...:
        fn = kwargs.pop("fn", None)
    with mode(Mode(notes={})), recording() as sharded:
        traced, program = _trace("explain", fn, args, kwargs)
        arrays = list(map(_real, traced.inputs))
        if any(isinstance(value, jax.core.Tracer) for value in arrays):
            raise TypeError("explain runs the function, so call it outside jit, grad and vmap")
        outputs, marker = jax.block_until_ready(program(*arrays))
        if not any(isinstance(array, jax.ShapeDtypeStruct) for array in traced.arrays):
            traced.finish(outputs)
        devices = marker.sharding.device_set
        gpu = next(filter(is_nvidia, devices), None)
        card = gpu and card_of(gpu.device_kind, str(architecture(gpu).capability))
        target = Target(card, tuned_rows, sharded)
        return Report(_rows(program, arrays, target, len(devices)), card)


def plan(card: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The report of `explain` for a named GPU, from shapes alone. It needs no GPU and runs nothing.

    Rows have no time, and their engine is the family that the route prefers.

    Args:
        card: a name such as "H100", "a100-80gb" or "NVIDIA GeForce RTX 4090", or a compute
            capability such as "sm_86", which gives no floors.
        fn: called as `fn(*args, **kwargs)`. A `jax.ShapeDtypeStruct` may stand for any array.
    """
    named_card = card_named(card)
    target = Target(named_card, planned_rows)
    with mode(Mode(notes={}, architecture=architecture_of(named_card.capability))):
        traced, program = _trace("plan", fn, args, kwargs)
        shardings = [getattr(x, "sharding", None) for x in traced.inputs]
        devices = max((each.num_devices for each in shardings if each), default=1)
        return Report(_rows(program, traced.inputs, target, devices), named_card, planned=True)


def _trace(caller: str, fn: Any, args: Any, kwargs: Any) -> tuple[Captured, Any]:
    if not callable(fn):
        raise TypeError(f"{caller} takes a function, got {fn!r}")
    for leaf in jax.tree.leaves((args, kwargs)):
        shape = leaf.shape if isinstance(leaf, jax.ShapeDtypeStruct) else ()
        if any(map(jax.export.is_symbolic_dim, shape)):
            raise ValueError(f"for {caller}, a shape cannot be symbolic, got {leaf}")
    traced = Captured(fn, args, kwargs, ARRAYS | jax.ShapeDtypeStruct)
    return traced, jax.jit(traced.evaluate, keep_unused=True)


def _rows(program: Any, arrays: list[Any], target: Target, devices: int) -> tuple[Row, ...]:
    # In this form, primitive objects such as `lax.custom_root`'s have become equations.
    jaxpr = program.trace(*arrays).lojax.jaxpr.jaxpr
    notes = mode.value.notes
    return tuple(named(row, place, notes) for row, place in rows_of(jaxpr, target, devices))


def _real(array: Any) -> Any:
    if not isinstance(array, jax.ShapeDtypeStruct):
        return array
    return jnp.zeros(array.shape, array.dtype, device=array.sharding)
