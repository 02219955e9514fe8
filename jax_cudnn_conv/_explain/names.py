"""Gives each row its name and its note, from the equations that it lies in."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params

from .._accelerate.modes import Note
from .._accelerate.notes import SCOPE
from .._accelerate.places import PACKAGE, Line, best_line, lines_of
from .row import Row


class Place(NamedTuple):
    scopes: tuple[str, ...] = ()  # From the outermost.
    lines: tuple[Line, ...] = ()  # From the innermost.
    backward: bool = False

    def within(self, eqn: JaxprEqn) -> "Place":
        stack = [(type(part).__name__, part.name) for part in eqn.source_info.name_stack.stack]
        # A jit of ours is traced once, so its inside remembers only the first layer that used it.
        inner = Place(backward=self.backward) if _is_our_jit(eqn) else self
        return Place(
            (*(name for kind, name in stack if kind == "Scope"), *inner.scopes),
            (*inner.lines, *lines_of(eqn)),
            inner.backward or ("Transform", "transpose") in stack,
        )


def _is_our_jit(eqn: JaxprEqn) -> bool:
    files = (jaxpr.debug_info.func_filename or "" for jaxpr in jaxprs_in_params(eqn.params))
    return any(Path(file).parent == PACKAGE / "_api" for file in files)


def named(row: Row, place: Place, notes: Mapping[str, Note]) -> Row:
    note = next((notes[scope] for scope in reversed(place.scopes) if scope in notes), Note())
    path = "/".join(scope for scope in place.scopes if not scope.startswith(SCOPE))
    source = best_line(place.lines)
    stopped = " ".join(filter(None, (note.stopped, row.stopped)))
    # The backward pass has the steps of the forward one, so it is said once.
    told = bool(stopped and row.runs and not place.backward)
    return replace(
        row,
        fused=("upsample",) * (note.upsamples and not place.backward) + row.fused,
        layer=note.weights or path or source,
        source=source,
        stopped=stopped if told else None,
        advice=note.advice if told else None,
    )
