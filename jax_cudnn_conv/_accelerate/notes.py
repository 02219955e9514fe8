"""Keeps what the matcher knows of each layer for `explain`.

A named scope refers to the note, since JAX carries those through every transformation.
"""

from collections.abc import Callable
from itertools import count
from math import prod
from typing import Any

import jax
from jax.extend.core import Var

from .capture import Captured
from .dataflow import REACH, Dataflow
from .layer import Layer
from .modes import Note, mode
from .stops import stop_after

SCOPE = "jax_cudnn_conv_note_"
_numbers = count()


def name_arguments(traced: Captured, args: Any, kwargs: Any) -> None:
    """By their paths in the arguments, where a path has more than indices."""
    if mode.value.notes is None:
        return
    paths = {
        id(leaf): path
        for argument in (*args, *kwargs.values())
        for path, leaf in jax.tree.leaves_with_path(argument)
    }
    for var, array in zip(traced.jaxpr.jaxpr.invars, traced.arrays):
        keys = [jax.tree_util.keystr((key,), simple=True) for key in paths.get(id(array), ())]
        if not all(key.isdigit() for key in keys):
            mode.value.names[var] = "/".join(keys)


def in_name_of(
    run: Callable[..., Any], flow: Dataflow, layer: Layer, new_weights: Var
) -> Callable[..., Any]:
    """For work that prepares a layer's new weights, which keep the name of the old."""
    notes, names = mode.value.notes, mode.value.names
    if notes is None or not (name := names.get(_origin(flow, layer.rhs))):
        return run
    scope = f"{SCOPE}{next(_numbers)}"
    notes[scope], names[new_weights] = Note(name), name
    return jax.named_scope(scope)(run)


def noted(run: Callable[..., Any], flow: Dataflow, layer: Layer) -> Callable[..., Any]:
    notes, names = mode.value.notes, mode.value.names
    if notes is None:
        return run

    # By the time that it runs, the later layers have taken their equations.
    def run_in_scope(*inputs: Any) -> Any:
        scope = f"{SCOPE}{next(_numbers)}"
        cause, advice = stop_after(flow, layer) or (None, None)
        upsamples = prod(layer.upsampling) > 1
        notes[scope] = Note(names.get(_origin(flow, layer.rhs)), cause, advice, upsamples)
        with jax.named_scope(scope):
            return run(*inputs)

    return run_in_scope


def _origin(flow: Dataflow, atom: Any) -> Var | None:
    """Weights that are cast, normalised or scaled are still the largest operand."""
    for _ in range(REACH):
        eqn = flow.made_by(atom)
        if not (eqn and eqn.invars):
            break
        atom = max(eqn.invars, key=lambda one: prod(getattr(one.aval, "shape", ())))
    return atom if isinstance(atom, Var) else None
