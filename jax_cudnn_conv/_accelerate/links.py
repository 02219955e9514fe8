"""What a layer does for its neighbours: sums for the norm after it, the steps of the norm
before it, and the gradients of its input's other readers."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var
from jax.extend.core.primitives import conv_general_dilated_p

from .. import _runtime
from .._api.general import is_weight_gradient
from .._lowering.concatenated import parts_pay
from .._model import problem
from .._model.dtypes import GPU_DTYPES, sum_dtype
from .._model.geometry import Shape
from .._model.problem import Junction
from .._model.steps import Extent, Step
from . import views
from .dataflow import REACH, Dataflow
from .equations import dtype_of, is_on_explicit_mesh, is_view, shape_of, var_like
from .frames import Frame
from .layer import Layer, Making, operands_of
from .modes import mode
from .prologue import before_views
from .sources import Source
from .views import View

_MAX_RESIDENT_BYTES = 72 * 1024  # Weights that stay in hopper.cu's shared memory in any shape.


class Reader(NamedTuple):
    layer: Layer
    source: Source  # Its input, before the views that only it reads.
    positions: set[int]  # The layer's, and those of the views.


class Links:
    def __init__(self, flow: Dataflow, layers: Iterable[Layer]) -> None:
        plain = [layer for layer in layers if _can_link(flow, layer)]
        self._flow, self._makers = flow, {layer.result: layer for layer in plain if not layer.gate}
        # With the positions through which the layer reads the value.
        self._first_junctions: dict[Var, tuple[Layer, set[int]]] = {}
        self._readers: dict[Var, list[Reader]] = {}
        by_position = {max(layer.positions): layer for layer in plain}
        for _, layer in sorted(by_position.items()):
            flow.anchor = layer.anchor
            own, positions = before_views(flow, layer)
            through = {*layer.positions, *positions}
            if isinstance(own.atom, Var):
                self._readers.setdefault(own.atom, []).append(Reader(layer, own, through))
            for source in _with_earlier_views(flow, layer, own) if _can_join(layer) else ():
                if _is_read_later(flow, source.atom, layer, by_position):
                    layer.lhs, layer.junction = source, Junction()
                    self._first_junctions.setdefault(source.atom, (layer, through))
                    flow.add_reader(max(layer.positions), [source.atom])
                    break

    def maker_of(self, value: Var, frame: Frame) -> Layer | None:
        """The layer, if it has that frame and its steps only add."""
        layer = self._makers.get(value)
        if not layer or layer.before or dtype_of(value) != layer.dtype or _frame_of(layer) != frame:
            return None
        return layer if layer.only_adds else None

    def release(self, layer: Layer) -> None:
        """From all its links, since it is about to become another layer."""
        self._first_junctions = {
            value: first for value, first in self._first_junctions.items() if first[0] is not layer
        }
        layer.junction = None
        del self._makers[layer.result]

    def moments_of(self, value: Var, frame: Frame, extent: Extent) -> list[Var]:
        """The two sums, if the layer that makes the value can give them."""
        layer = self.maker_of(value, frame)
        if layer and not layer.moments:
            shape = (1, *frame.shape[: extent == "sample"], frame.shape[-1])
            layer.moments = extent
            layer.sums = [var_like(value, shape, sum_dtype(layer.dtype)) for _ in range(2)]
        return list(layer.sums) if layer and layer.moments == extent else []

    def readers_in_parts(self, value: Var, axis: int, sizes: Shape) -> list[Reader]:
        """The layers that would run on each part, if the value is made of those along that axis."""
        return [one for one in self._readers.get(value, ()) if _would_part(one, axis, sizes)]

    def tell_parts(self, reader: Reader, sizes: Shape) -> None:
        reader.layer.lhs, reader.layer.parts = reader.source, sizes
        self._flow.add_reader(max(reader.layer.positions), [reader.source.atom])

    def tell_reader(self, value: Var, view: View, making: Making) -> None:
        """A layer that alone reads the value may then make it as it loads. `view` has the axes of
        the making."""
        if value not in self._readers:
            return
        layer, source, positions = self._readers[value][0]
        plain = _has_window(layer) and not (layer.before or layer.junction or layer.gate)
        if not (plain and self._flow.is_like_anchor(layer.anchor)):
            return
        batch, channels, *spatial = layer.params["dimension_numbers"].lhs_spec
        own = views.reordered(source.view, (batch, *spatial, channels))
        alone = self._flow.readers[value] <= positions
        if alone and own == view and all(value is not other for other in layer.inputs[1:]):
            layer.making = making
            self._flow.add_reader(max(layer.positions), making.inputs)

    def takes_derivative(self, result: Var, activation: Step) -> bool:
        """Whether a junction will take that of the activation that makes this value. All its
        gradients must pass through that layer."""
        if result not in self._first_junctions:
            return False
        layer, own = self._first_junctions[result]
        others = self._flow.readers[result] - own
        if layer.before or any(position < max(layer.positions) for position in others):
            return False
        layer.junction = Junction(made_by=(activation,))
        return True

    def hand_on_derivatives(self) -> None:
        """Of the activations after residuals. Such a residual's gradient must be written, and the
        next layer's call can write it. The other links must be settled."""
        for result, maker in self._makers.items():
            if activation := _activation_after_residual(maker):
                self._make_sole_reader_a_junction(result)
                maker.before_junction |= self.takes_derivative(result, activation)

    def _make_sole_reader_a_junction(self, result: Var) -> None:
        for layer, source, positions in self._readers.get(result, ()):
            free = not (layer.junction or layer.before or layer.making or layer.parts)
            alone = self._flow.readers[result] <= positions
            alone &= all(result is not other for other in layer.inputs[1:])
            if free and alone and _can_join(layer) and self._makers.get(layer.result) is layer:
                layer.lhs, layer.junction = source, Junction()
                self._first_junctions[result] = layer, positions


def _activation_after_residual(layer: Layer) -> Step | None:
    """In a layer whose one-pass backward is then likely to sum the bias's gradient for free."""
    if layer.junction or layer.making or layer.before_junction or len(layer.after) < 2:
        return None
    *adds, last = layer.after
    activation = Step(last.kind, last.constant)
    features = layer.shape[layer.params["dimension_numbers"].out_spec[1]]
    fits = (
        all(step.kind == "add" for step in adds)
        and last.operand is None
        and activation.reads == "output"
        and dtype_of(layer.result) == layer.dtype
        and prod(layer.shape) in (prod(shape_of(atom)) for atom in operands_of(adds))
        and prod(layer.shape) // features >= problem.LARGE_PIXELS
        and prod(shape_of(layer.rhs)) * layer.dtype.itemsize <= _MAX_RESIDENT_BYTES
        and (mode.value.architecture or _runtime.architecture(jax.local_devices()[0])).tma_and_wgmma
    )
    return activation if fits else None


def _can_link(flow: Dataflow, layer: Layer) -> bool:
    eqn = flow.eqns[layer.anchor]
    return (
        layer.dtype.name in GPU_DTYPES
        and not layer.shuffle
        and 0 not in (*layer.lhs_shape, *layer.shape)
        and not is_on_explicit_mesh(eqn, [*layer.inputs, layer.result])
        and not flow.is_tangent(layer.result)
        and not _is_weight_gradient(eqn)
    )


def _is_weight_gradient(eqn: JaxprEqn) -> bool:
    lhs, rhs = (atom.aval for atom in eqn.invars)
    return eqn.primitive is conv_general_dilated_p and is_weight_gradient(lhs, rhs, eqn.params)


def _frame_of(layer: Layer) -> Frame | None:
    batch, features, *spatial = layer.params["dimension_numbers"].out_spec
    view = layer.final_view
    return Frame.of_axes(layer.shape, (batch, *spatial, features), view) if view else None


def _has_window(layer: Layer) -> bool:
    lhs_spec, _, out_spec = layer.params["dimension_numbers"]
    return prod(shape_of(layer.rhs)) > layer.lhs_shape[lhs_spec[1]] * layer.shape[out_spec[1]]


def _would_part(reader: Reader, axis: int, sizes: Shape) -> bool:
    layer, view = reader.layer, reader.source.view
    channels = views.whole(layer.lhs_shape)[layer.params["dimension_numbers"].lhs_spec[1]]
    return (
        view[axis] == channels
        and layer.params["feature_group_count"] == 1
        and not layer.junction
        and all(reader.source.atom is not other for other in layer.inputs[1:])
        and parts_pay(sizes, layer.dtype, prod(layer.lhs_shape), prod(layer.shape))
    )


def _can_join(layer: Layer) -> bool:
    both_ways = max(layer.params["lhs_dilation"]) > 1 < max(layer.params["window_strides"])
    plain = not (layer.upsampling or both_ways) and layer.params["batch_group_count"] == 1
    return plain and dtype_of(layer.lhs.atom) == dtype_of(layer.result) == layer.dtype


def _with_earlier_views(flow: Dataflow, layer: Layer, source: Source | None) -> Iterator[Source]:
    for _ in range(REACH):
        if not (source and isinstance(source.atom, Var)):
            return
        yield source
        eqn = flow.free_maker(source.atom)
        source = source.before(eqn, layer.lhs_shape) if eqn and is_view(eqn) else None


def _is_read_later(flow: Dataflow, atom: Any, layer: Layer, layers: Mapping[int, Layer]) -> bool:
    """By an add or a layer. Those give its gradient whole, where XLA may compute another reader's
    on the fly."""
    if atom.aval.weak_type or any(atom is other for other in layer.inputs[1:]):
        return False

    def reads(position: int) -> bool:
        if position in layers:
            return any(atom is other for other in layers[position].inputs)
        return position not in flow.claimed and flow.eqns[position].primitive.name == "add"

    return any(
        reads(position) for position in flow.readers[atom] if position > max(layer.positions)
    )
