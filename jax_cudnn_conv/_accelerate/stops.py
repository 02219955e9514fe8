"""Says why a layer's fusion ends where it does. It only describes what the matchers decided."""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from .._model.dtypes import sum_dtype
from .._model.kinds import AFFINE
from .._model.steps import MAX_STEPS
from .dataflow import REACH, Dataflow
from .equations import (
    CAST,
    RETYPINGS,
    WITH_RULES,
    contents_of,
    dtype_of,
    is_elementwise,
    is_primitive_object,
    is_reduction,
    is_view,
    rule_source,
    shape_of,
)
from .layer import Layer
from .places import best_line, lines_of
from .templates import known_rule_sources


class Stop(NamedTuple):
    cause: str
    advice: str | None = None


# What hides the steps behind it, by the name of its primitive.
_BARRIERS = {
    "name": "checkpoint_name",
    "optimization_barrier": "optimization_barrier",
    "sharding_constraint": "with_sharding_constraint",
    "stop_gradient": "stop_gradient",
}


def stop_after(flow: Dataflow, layer: Layer) -> Stop | None:
    """None if what follows is no step at all, such as another layer or the function's end."""
    readers = _readers(flow, layer.result)
    free = [flow.eqns[position] for position in readers if position not in flow.claimed]
    steps = [eqn for eqn in free if _is_like_a_step(eqn)]
    if not steps:
        pooling = [eqn for eqn in free if eqn.primitive.name.startswith("reduce_window")]
        return Stop(f"The pooling{_at(pooling[0])} takes a pass of its own.") if pooling else None
    first = steps[0]
    if len(readers) > 1 and "jvp(" in str(first.source_info.name_stack):
        return Stop(
            "The backward pass reads its result, because the gradient is taken inside accelerate.",
            "Put grad outside: jax.grad(jcc.accelerate(loss)).",
        )
    if reductions := list(filter(is_reduction, free)):
        return Stop(
            f"XLA takes statistics of its result{_at(reductions[0])}. This package takes over only "
            "sums across all positions, for a norm or a gate, and layer and RMS norms over up to "
            "1024 channels that fill whole vectors of 16 bytes."
        )
    if layer.declined:
        return Stop(f"The {layer.declined.kind} after it is left to XLA's next kernel, at no cost.")
    if len(layer.after) == MAX_STEPS:
        return Stop(
            f"It has the {MAX_STEPS} steps that a layer can take.",
            "Combine the scales and biases before applying them.",
        )
    if len(readers) == 1 or _are_one_expression(flow, readers):
        return _not_a_step(flow, layer, steps)
    if layer.after and layer.after[-1].kind not in AFFINE:
        return None  # A block's result, which a skip connection reads too.
    other = next(p for p in readers if p == len(flow.eqns) or flow.eqns[p] is not first)
    also = "is returned" if other == len(flow.eqns) else f"goes to {_named(flow.eqns[other])}"
    return Stop(
        f"Its result goes to {_named(first)} and also {also}.",
        "If only the value after that step is used, the step can be fused.",
    )


def _not_a_step(flow: Dataflow, layer: Layer, eqns: list[JaxprEqn]) -> Stop:
    eqn = eqns[0]
    name = eqn.primitive.name
    if name in _BARRIERS:
        return Stop(f"{_BARRIERS[name]}{_at(eqn)} ends the match.", "Move it after the last step.")
    if contents_of(eqn).rule_sources - known_rule_sources():
        return Stop(
            f"{_named(eqn)} has a derivative rule of its own.",
            "If it is an activation of jax.nn, call that one.",
        )
    if name == "jit":
        return Stop(
            f"{_named(eqn)} is a jit with shardings, donation or effects.", "Remove that jit."
        )
    if name == "select_n":
        return Stop(f"A where{_at(eqn)}, as in dropout or a mask, is no step that can be fused.")
    if len(eqns) > 1:
        return Stop(f"The expression that begins with {_named(eqn)} is no known activation.")
    dtype = dtype_of(eqn.outvars[0])
    if jnp.issubdtype(dtype, jnp.floating) and dtype not in (layer.dtype, sum_dtype(layer.dtype)):
        return Stop(f"{_named(eqn)} is in {dtype}.", f"Keep it in {layer.dtype}.")
    if name in ("add", "mul") and len(set(map(id, eqn.invars))) == 2:
        shapes = " and ".join(str(shape_of(atom)) for atom in eqn.invars)
        return Stop(
            f"{_named(eqn)}, of {shapes}, is no bias, scale or residual. The first two are the "
            "same at every position, and a residual has the result's shape and layout."
        )
    if name in ("sub", "div"):
        return Stop(
            f"{_named(eqn)} is no step that can be fused.",
            "Write it as an addition to the layer's result, or as a scale of it.",
        )
    return Stop(f"{_named(eqn)} is no step that can be fused.")


def _readers(flow: Dataflow, value: Var) -> list[int]:
    """Behind any views and casts."""
    found, waiting = set[int](), [value]
    while waiting:
        for position in flow.readers[waiting.pop()]:
            eqn = None if position in flow.claimed else flow.eqns[position]
            if eqn and (is_view(eqn) or eqn.primitive.name in (CAST, *RETYPINGS)):
                waiting.append(eqn.outvars[0])
            else:
                found.add(position)
    return sorted(found)


def _is_like_a_step(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if is_elementwise(eqn) or name in _BARRIERS:
        return True
    wraps = name in ("jit", *WITH_RULES) or any(map(is_primitive_object, eqn.params.values()))
    keeps_shape = any(v.aval == atom.aval for v in eqn.outvars[:1] for atom in eqn.invars)
    return wraps and keeps_shape and not contents_of(eqn).convolves


def _are_one_expression(flow: Dataflow, readers: Collection[int]) -> bool:
    """Whether elementwise work joins them in one value."""
    waiting = set(readers)
    for _ in range(REACH):
        position = min(waiting)
        if position in flow.claimed or not is_elementwise(flow.eqns[position]):
            return False
        waiting.remove(position)
        if not waiting:
            return True
        waiting |= flow.readers[flow.eqns[position].outvars[0]]
    return False


def _named(eqn: JaxprEqn) -> str:
    name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
    if name in WITH_RULES:
        name = rule_source(eqn).partition(" at ")[0]
    elif any(map(is_primitive_object, eqn.params.values())):
        name = "a function"
    return f"{name}{_at(eqn)}"


def _at(eqn: JaxprEqn) -> str:
    line = best_line(lines_of(eqn))
    return f" at {line}" if line else ""
