"""What runs in place of a norm's equations.

Each pass is a jit whose description names no variable, so a repeated norm is traced and
differentiated once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._api import passes
from .._api.applied import Applied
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


class Channels(NamedTuple):
    """All of a norm's, or one part of a concatenation."""

    data: passes.Data
    applied: Sequence[Applied]
    known: Sequence[Array]  # Its moments, if its convolution has summed them.


@dataclass(frozen=True)
class Written:
    """The steps' result."""

    frame: Frame
    dtype: jnp.dtype

    def __call__(self, parts: Sequence[Channels]) -> list[Array]:
        """Parts are joined in the result's own layout, where XLA can take them apart again."""
        each = [passes.through_steps(part.data, part.applied, self.dtype) for part in parts]
        views_of = (self.frame.with_channels(y.shape[-1]).view for y in each)
        return [
            jnp.concatenate([*map(views.restore, each, views_of)], self.frame.channel_axis() or 0)
        ]


class Sum(NamedTuple):
    view: views.View  # Of the value whose `axes` are summed last.
    axes: Shape
    factor: float  # By which earlier sums were scaled.
    shape: Shape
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

    def __call__(self, parts: Sequence[Channels]) -> list[Array]:
        found = [jnp.concatenate(each, -1) for each in zip(*map(self._totals, parts))]
        return self.finish(found, parts[0].data.x.ndim)

    def _totals(self, part: Channels) -> list[Array]:
        if part.applied or not (part.known or any(one.after_steps for one in self.sums)):
            return [passes.total(part.data, part.applied, self.by_sample)] * 2
        return passes.moments(part.data, self.by_sample, part.known)

    def finish(self, found: Sequence[Array], rank: int) -> list[Array]:
        """From the totals over space of a frame's values, without the steps and after them."""
        left = {rank - 1, *[0] * (len(found[0]) > 1)}

        def finish(one: Sum) -> Array:
            view = tuple(tuple(part for part in parts if part.axis in left) for parts in one.view)
            total = views.restore(found[one.after_steps], view).sum(one.axes).reshape(one.shape)
            return (total if one.factor == 1 else total * one.factor).astype(one.dtype)

        return list(map(finish, self.sums))


Job = Written | Sums


class Given(NamedTuple):
    """How `Channels` are among a pass's inputs: x, x widened, and any known moments."""

    frame: Frame
    moments: int


def widened(x: Array) -> list[Array]:
    with allowing(x.dtype):
        return [widen(jnp.asarray(x))]


def run_pass(
    job: Job,
    given: tuple[Given, ...],
    steps: Sequence[FoundStep],
    avals: Sequence[Any],
    *inputs: Array,
) -> list[Array]:
    """The inputs are the steps' operands, and then those that are `given`."""
    return run_as_typed(partial(_pass, job, given, tuple(map(_nameless, steps))), inputs, avals)


def _nameless(step: FoundStep) -> FoundStep:
    if isinstance(step.operand, Source):
        return step._replace(operand=step.operand._replace(atom=None))
    return step


@partial(jax.jit, static_argnums=(0, 1, 2))
def _pass(
    job: Job, given: tuple[Given, ...], steps: Sequence[FoundStep], *inputs: Array
) -> list[Array]:
    rest, parts, start = iter(inputs), list[Channels](), 0
    shape = (*given[0].frame.shape[:-1], sum(one.frame.shape[-1] for one in given))
    dtype = inputs[-1].dtype  # That of the sums.
    applied = [step.applied(rest, shape, dtype, wide=True) for step in steps]
    for frame, moments in given:
        x, wide, *known = islice(rest, 2 + moments)
        own = [_for_channels(one, start, frame.shape[-1]) for one in applied]
        parts.append(Channels(passes.Data(frame.arrange(x), frame.arrange(wide)), own, known))
        start += frame.shape[-1]
    return job(parts)


def _for_channels(step: Applied, start: int, count: int) -> Applied:
    if step.operand is None or step.operand.shape[-1] <= count:
        return step
    return replace(step, operand=step.operand[..., start : start + count])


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
