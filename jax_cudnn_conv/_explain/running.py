"""The public function, which runs the program so that its engines are chosen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from .._api.tracing import ARRAYS, trace
from .._runtime import is_nvidia
from .report import Report
from .rows import rows_of


def explain(fn: Callable[..., Any] | Any = ..., /, *args: Any, **kwargs: Any) -> Report:
    """Runs `fn(*args, **kwargs)` once, compiled, and reports each convolution in it.

    The report prints as a table and iterates as rows. It includes the convolutions left to lax,
    with the reason. A `jax.ShapeDtypeStruct` stands for an array of zeros. Other arguments that are
    not arrays are passed through as they are.
    """
    if fn is ...:
        fn = kwargs.pop("fn", None)
    if not callable(fn):
        raise TypeError(f"explain takes a function, got {fn!r}")
    traced = trace(fn, args, kwargs, ARRAYS | jax.ShapeDtypeStruct)
    arrays = list(map(_real, traced.arrays))
    if any(isinstance(value, jax.core.Tracer) for value in [*traced.jaxpr.consts, *arrays]):
        raise TypeError("explain runs the function, so call it outside jit, grad and vmap")
    # The extra result lies on all of the program's devices, even if it has no other.
    program = jax.jit(lambda *arrays: (jaxpr_as_fun(traced.jaxpr)(*arrays), 0), keep_unused=True)
    outputs, marker = jax.block_until_ready(program(*arrays))
    if not any(isinstance(array, jax.ShapeDtypeStruct) for array in traced.arrays):
        traced.finish(outputs)
    devices = marker.sharding.device_set
    # In this form, primitive objects such as `lax.custom_root`'s have become equations.
    jaxpr = program.trace(*arrays).lojax.jaxpr.jaxpr
    return Report(tuple(rows_of(jaxpr, any(map(is_nvidia, devices)), len(devices))))


def _real(array: Any) -> Any:
    if not isinstance(array, jax.ShapeDtypeStruct):
        return array
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise ValueError(f"explain runs the function, so a shape cannot be symbolic, got {array}")
    return jnp.zeros(array.shape, array.dtype, device=array.sharding)
