"""A convolution with the equations that have joined it, and the call that replaces them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from .._api import general
from .._api.applied import Applied
from .._api.fusion import Fusion
from .._model.dtypes import sum_dtype, widen
from .._model.geometry import Shape
from .._model.problem import Junction
from .._model.steps import Extent, Gate
from . import views
from .equations import bind, dtype_of, shape_of
from .sources import Source
from .views import Part, View


class FoundStep(NamedTuple):
    kind: str
    constant: float = 0.0
    operand: Source | float | None = None
    undone: bool = False  # The operand is subtracted, or divided by.

    def is_same(self, other: "FoundStep") -> bool:
        if isinstance(self.operand, Source) and isinstance(other.operand, Source):
            rest = self._replace(operand=None) == other._replace(operand=None)
            return rest and self.operand.is_same(other.operand)
        return self == other

    def applied(
        self, operands: Iterator[Array], shape: Shape, dtype: jnp.dtype, *, wide: bool
    ) -> Applied:
        """To a value of this shape and dtype. A source's array is the next of `operands`."""
        if self.operand is None:
            return Applied(self.kind, self.constant)
        if isinstance(self.operand, Source):
            operand = jnp.asarray(next(operands))
            operand = views.arrange(widen(operand) if wide else operand, self.operand.view, shape)
        else:
            operand = jnp.full((1,) * len(shape), self.operand, sum_dtype(dtype))
        if self.undone:
            operand = -operand if self.kind == "add" else 1 / operand
        rounded = isinstance(self.operand, Source) and self.operand.rounded
        return Applied(self.kind, operand=operand, rounded=rounded)


class Making(NamedTuple):
    """A layer's input as steps of another value, whose axes here are channel-last."""

    source: Source
    shape: Shape
    steps: Sequence[FoundStep]

    @property
    def inputs(self) -> list[Any]:
        return [self.source.atom, *operands_of(self.steps)]

    def given(self, x: Array, *operands: Array) -> tuple[Array, list[Applied]]:
        rest = iter(operands)
        steps = [step.applied(rest, self.shape, x.dtype, wide=True) for step in self.steps]
        return views.arrange(x, self.source.view, self.shape), steps


class Shuffle(NamedTuple):
    """Depth-to-space, in the terms of `_api/shuffling.py`."""

    rows: Shape
    features: tuple[Part, ...]  # In the order that it wants them.
    view: View  # Of the user's result, in the axes that the layer's has with those rows.

    def ordered(self, array: Array, axis: int) -> Array:
        """Weights or an operand, whose features lie along that axis."""
        if array.shape[axis] == 1:
            return array
        own = tuple(part._replace(axis=axis) for part in self.features)
        whole = views.whole(array.shape)
        return views.restore(array, (*whole[:axis], own, *whole[axis + 1 :]))


def operands_of(steps: Sequence[FoundStep]) -> list[Any]:
    return [step.operand.atom for step in steps if isinstance(step.operand, Source)]


@dataclass
class Layer:
    params: dict[str, Any]
    lhs: Source
    lhs_shape: Shape
    rhs: Any
    shape: Shape  # Of the convolution's own result.
    result: Var
    positions: list[int]  # Of the equations that the layer replaces.
    dtype: jnp.dtype  # In which it multiplies.
    upsampling: Shape = ()  # Of `lhs`, on each spatial axis.
    parts: Shape = ()  # As in `Fusion`.
    rhs_views: Sequence[JaxprEqn] = ()  # To apply to `rhs`.
    before: Sequence[FoundStep] = ()
    after: Sequence[FoundStep] = ()
    views: list[JaxprEqn] = field(default_factory=list)  # To apply to the fused result.
    declined: FoundStep | None = None  # The first step that matched, but was not worth taking.
    moments: Extent | None = None
    sums: Sequence[Var] = ()  # Those of `moments`.
    junction: Junction | None = None
    before_junction: bool = False  # As in `Fusion`.
    making: Making | None = None
    result_view: View | None = None  # To give the fused result, before `views`.
    shuffle: Shuffle | None = None  # Its view stands for both of those.
    gate: Gate | None = None  # `result_view` is then that of its product.

    @classmethod
    def of(cls, eqn: JaxprEqn, position: int) -> "Layer":
        (lhs, rhs), (result,) = eqn.invars, eqn.outvars
        source = Source(lhs, views.whole(shape_of(lhs)))
        params = dict(eqn.params)
        return cls(
            params, source, shape_of(lhs), rhs, shape_of(result), result, [position], dtype_of(lhs)
        )

    def __post_init__(self) -> None:
        self.anchor = self.positions[0]  # The convolution's own.

    @property
    def inputs(self) -> list[Any]:
        of_making = self.making.inputs if self.making else []
        return [self.lhs.atom, self.rhs, *operands_of(self.after), *of_making]

    @property
    def outputs(self) -> list[Var]:
        """A junction defines its input again, so that all later equations read it from there."""
        return [self.result, *self.sums, *[self.lhs.atom] * bool(self.junction)]

    @property
    def only_adds(self) -> bool:
        return all(step.kind == "add" for step in self.after)

    @property
    def weights(self) -> Any:
        """`rhs`, after its views."""
        return self.rhs_views[-1].outvars[0] if self.rhs_views else self.rhs

    @property
    def final_view(self) -> View | None:
        """Of `result`."""
        view: View | None = self.result_view or views.whole(self.shape)
        for eqn in self.views:
            view = view and views.forward(view, eqn)
        return view

    def arguments(
        self, lhs: Array, rhs: Array, *operands: Array
    ) -> tuple[Array, Array, list[Applied], list[Applied]]:
        """From `inputs`: the convolution's own two, and the steps before and after it."""
        if self._is_viewed:
            lhs = views.arrange(lhs, self.lhs.view, self.lhs_shape)
        for view in self.rhs_views:
            rhs = bind(view, rhs)
        if rhs.ndim < lhs.ndim:  # A matrix has no window.
            rhs = jnp.expand_dims(rhs, range(rhs.ndim, lhs.ndim))
        given = iter(operands)
        before, after = ([self._applied(s, given) for s in v] for v in (self.before, self.after))
        return lhs, rhs, before, after

    def run(self, implementation: str | None, *inputs: Array) -> list[Array]:
        lhs, rhs, before, after = self.arguments(*inputs)
        made_from = self.making and self.making.given(*inputs[-len(self.making.inputs) :])
        links = self.moments, self.junction, self.before_junction, made_from, self.parts
        fusion = Fusion(before, after, dtype_of(self.result), *links, gate=self.gate)
        result_view = self.result_view
        if self.shuffle:
            rhs, fusion = self._shuffling(self.shuffle, rhs, fusion)
            result_view = self.shuffle.view
        result, *rest = general.run(
            lhs.astype(self.dtype), rhs, self.params, fusion, implementation, self.upsampling
        )
        if result_view is not None:
            result = views.restore(result, result_view)
        for view in self.views:
            result = bind(view, result)
        if self.junction and self._is_viewed:
            rest[-1] = views.restore(rest[-1], self.lhs.view)
        return [result, *rest]

    def _shuffling(self, shuffle: Shuffle, rhs: Array, fusion: Fusion) -> tuple[Array, Fusion]:
        _, rhs_spec, out_spec = self.params["dimension_numbers"]
        after = [
            s if s.operand is None else replace(s, operand=shuffle.ordered(s.operand, out_spec[1]))
            for s in fusion.after
        ]
        return shuffle.ordered(rhs, rhs_spec[0]), fusion._replace(after=after, rows=shuffle.rows)

    @property
    def _is_viewed(self) -> bool:
        stored = shape_of(self.lhs.atom), self.lhs.view
        return stored != (self.lhs_shape, views.whole(self.lhs_shape))

    def _applied(self, step: FoundStep, operands: Iterator[Array]) -> Applied:
        features = self.params["dimension_numbers"].out_spec[1]
        view = step.operand.view if isinstance(step.operand, Source) else ()
        # The gradient of one that features share is summed further, over them.
        shared = views.covered(view, features) < self.shape[features]
        return step.applied(operands, self.shape, self.dtype, wide=shared)
