"""Finds max and average pooling among the convolutions."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn

from .._model.dtypes import GPU_DTYPES
from .._primitives.pooling import Windows, max_pool, sum_pool
from .dataflow import Dataflow
from .equations import Changes, defer, dtype_of, shape_of
from .frames import Frames
from .placement import run_as_typed

# Each tap is written out, and each window that a position lies in.
_MAX_TAPS = 27
_POOLS = {"reduce_window_max": max_pool, "reduce_window_sum": sum_pool}


def replace_pools(flow: Dataflow, frames: Frames) -> Changes:
    changes: Changes = {}
    for position, eqn in enumerate(flow.eqns):
        pool = _POOLS.get(eqn.primitive.name) if position not in flow.claimed else None
        if pool and eqn.outvars[0] in frames and (windows := _windows(eqn)):
            run = partial(_run, partial(pool, windows), eqn.outvars[0].aval)
            changes[position] = [defer(eqn, run)]
    return changes


def _windows(eqn: JaxprEqn) -> Windows | None:
    params = eqn.params
    x: Any = eqn.invars[0]
    sizes, strides = params["window_dimensions"], params["window_strides"]
    plain = set(params["base_dilation"]) == set(params["window_dilation"]) == {1}
    padded = all(0 <= n < size for pair, size in zip(params["padding"], sizes) for n in pair)
    few = 1 < prod(sizes) <= _MAX_TAPS and all(n <= 2 * s for n, s in zip(sizes, strides))
    whole = not any(axes and size > 1 for axes, size in zip(x.aval.sharding.spec, sizes))
    usable = dtype_of(x).name in GPU_DTYPES and 0 not in shape_of(x)
    if not (plain and padded and few and whole and usable):
        return None
    return Windows(tuple(sizes), tuple(strides), tuple(map(tuple, params["padding"])))


def _run(pool: Callable[[Array], Array], aval: Any, x: Array) -> list[Array]:
    return run_as_typed(lambda x: [pool(x)], [x], [aval])
