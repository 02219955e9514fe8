"""Traces an array that a layer reads back to where it is stored."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from .._model.dtypes import sum_dtype
from .._model.geometry import Shape
from . import views
from .dataflow import REACH, Dataflow
from .equations import CAST, RETYPINGS, dtype_of, is_broadcast, is_view, shape_of
from .views import View


class Source(NamedTuple):
    atom: Any
    view: View
    rounded: bool = False  # The program reads it through a cast to 16 bits.

    def is_same(self, other: "Source") -> bool:
        return self.atom is other.atom and self.view == other.view

    def can_be_arranged(self, shape: Shape) -> bool:
        """On a mesh with Explicit axes, JAX refuses many reshapes that split or merge axes."""
        return not any(self.atom.aval.sharding.spec) or all(
            len(parts) <= 1 and all(part.size == shape[part.axis] for part in parts)
            for parts in self.view
        )

    def before(self, eqn: JaxprEqn, shape: Shape) -> "Source | None":
        """Through the view or broadcast that made it. `shape` has the convolution's axes."""
        view = views.backward(self.view, eqn)
        earlier = None if view is None else self._replace(atom=eqn.invars[0], view=view)
        return earlier if earlier and earlier.can_be_arranged(shape) else None


def is_narrowing(eqn: JaxprEqn) -> bool:
    """Whether it casts float32 to 16 bits."""
    return eqn.primitive.name == CAST and _widens(eqn.outvars[0], eqn.invars[0])


def is_widening(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == CAST and _widens(eqn.invars[0], eqn.outvars[0])


def _widens(narrow: Any, wide: Any) -> bool:
    dtype = dtype_of(narrow)
    return dtype in (jnp.bfloat16, jnp.float16) and dtype_of(wide) == sum_dtype(dtype)


def source_of(flow: Dataflow, source: Source, shape: Shape, *, casts: bool = True) -> Source:
    """Looks through views, broadcasts and at most one cast, since two may round on purpose."""
    for _ in range(REACH):
        eqn, earlier = flow.free_maker(source.atom), None
        if eqn is None:
            break
        if is_view(eqn) or is_broadcast(eqn):
            earlier = source.before(eqn, shape)
        elif eqn.primitive.name in RETYPINGS:
            earlier = source._replace(atom=eqn.invars[0])
        elif casts and (is_narrowing(eqn) or is_widening(eqn)):
            earlier, casts = Source(eqn.invars[0], source.view, is_narrowing(eqn)), False
        if earlier is None:
            break
        source = earlier
    return source


def operand_source(
    flow: Dataflow, atom: Any, view: View | None, shape: Shape, *, casts: bool = True
) -> Source | None:
    """Of an operand of an elementwise equation whose result has `view`."""
    own = views.of_operand(view, shape_of(atom))
    source = None if own is None else source_of(flow, Source(atom, own), shape, casts=casts)
    return source if source and source.can_be_arranged(shape) else None
