"""What runs in place of a norm's equations.

Each pass is a jit whose description names no variable, so a repeated norm is traced and
differentiated once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._api import passes
from .._api.fusion import Applied
from .._model.dtypes import widen
from .._model.geometry import Shape
from .._model.steps import Steps
from .._primitives.junction import relu_before_junction
from .._primitives.standalone import through_steps
from . import views
from .equations import allowing
from .frames import Frame
from .layer import FoundStep
from .placement import run_as_typed
from .sources import Source


@dataclass(frozen=True)
class Written:
    """The steps' result."""

    view: views.View
    dtype: jnp.dtype

    def __call__(self, data: passes.Data, applied: Sequence[Applied]) -> list[Array]:
        return [views.restore(passes.through_steps(data, applied, self.dtype), self.view)]


class Sum(NamedTuple):
    view: views.View
    axes: Shape
    dtype: jnp.dtype
    after_steps: bool  # In a pass that has none, it is of the squares.


@dataclass(frozen=True)
class Sums:
    sums: tuple[Sum, ...]

    @property
    def by_sample(self) -> bool:
        return any(
            part.axis == 0 and axis not in one.axes
            for one in self.sums
            for axis, parts in enumerate(one.view)
            for part in parts
        )

    def __call__(self, data: passes.Data, applied: Sequence[Applied], *known: Array) -> list[Array]:
        if applied or not (known or any(one.after_steps for one in self.sums)):
            found = [passes.total(data, applied, self.by_sample)] * 2
        else:
            found = passes.moments(data, self.by_sample, known)
        return self.finish(found, data.x.ndim)

    def finish(self, found: Sequence[Array], rank: int) -> list[Array]:
        """From the totals over space of a frame's values, without the steps and after them."""
        left = {rank - 1, *[0] * (len(found[0]) > 1)}

        def finish(one: Sum) -> Array:
            view = tuple(tuple(part for part in parts if part.axis in left) for parts in one.view)
            return views.restore(found[one.after_steps], view).sum(one.axes).astype(one.dtype)

        return list(map(finish, self.sums))


Job = Written | Sums


def widened(x: Array) -> list[Array]:
    with allowing(x.dtype):
        return [widen(jnp.asarray(x))]


def run_pass(
    job: Job, frame: Frame, steps: Sequence[FoundStep], avals: Sequence[Any], *inputs: Array
) -> list[Array]:
    """The inputs are x, x widened, and the steps' operands or x's known moments."""
    return run_as_typed(partial(_pass, job, frame, tuple(map(_nameless, steps))), inputs, avals)


def _nameless(step: FoundStep) -> FoundStep:
    if isinstance(step.operand, Source):
        return step._replace(operand=step.operand._replace(atom=None))
    return step


@partial(jax.jit, static_argnums=(0, 1, 2))
def _pass(
    job: Job, frame: Frame, steps: Sequence[FoundStep], x: Array, wide: Array, *operands: Array
) -> list[Array]:
    rest = iter(operands)
    applied = [step.applied(rest, frame.shape, wide.dtype, wide=True) for step in steps]
    return job(passes.Data(frame.arrange(x), frame.arrange(wide)), applied, *rest)


def add_residual(steps: Steps, at_junction: bool, aval: Any, *terms: Array) -> list[Array]:
    return run_as_typed(partial(_added, steps, at_junction, aval.dtype), terms, [aval])


@partial(jax.jit, static_argnums=(0, 1, 2))
def _added(
    steps: Steps, at_junction: bool, dtype: jnp.dtype, first: Array, second: Array
) -> list[Array]:
    if at_junction:
        return [relu_before_junction(first + second)]
    z = (first + second)[None]
    return [through_steps(steps, z, z, {}, dtype)[0]]
