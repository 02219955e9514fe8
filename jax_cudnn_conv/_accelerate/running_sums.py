"""Has a long sum of layers' results, such as a WaveNet's skips, written out as it goes.

XLA would make it one kernel, and hold every term until the last is there.
"""

from collections.abc import Collection, Iterable
from functools import partial

from jax import Array, lax
from jax.extend.core import JaxprEqn

from .dataflow import Dataflow
from .equations import Changes, bind, defer, shape_of
from .layer import Layer


def cut_running_sums(flow: Dataflow, layers: Iterable[Layer], taken: Collection[int]) -> Changes:
    """Sums of up to three terms are left whole."""
    adds = {
        position
        for layer in layers
        for position in flow.readers[layer.result]
        if position not in flow.claimed and position not in taken
        if _adds_whole_arrays(flow.eqns[position])
    }
    readers = {position: flow.readers[flow.eqns[position].outvars[0]] for position in adds}
    following = {at: min(own) for at, own in readers.items() if len(own) == 1 and own <= adds}
    continued = set(following.values())
    return {
        position: [defer(flow.eqns[position], partial(_written, flow.eqns[position]))]
        for position, then in following.items()
        if then in following or position in continued
    }


def _adds_whole_arrays(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "add" and len(set(map(shape_of, eqn.invars))) == 1


def _written(eqn: JaxprEqn, *terms: Array) -> list[Array]:
    return [lax.optimization_barrier(bind(eqn, *terms))]
