"""Takes depth-to-space after a layer: views that move some of its features between its rows."""

from itertools import accumulate, chain
from operator import mul

from . import views
from .dataflow import Dataflow
from .epilogue import views_after
from .equations import is_on_explicit_mesh
from .layer import Layer, Shuffle
from .views import Part, View


def take_shuffle(flow: Dataflow, layer: Layer) -> None:
    """After the epilogue, which may have taken some of the views with the steps behind them."""
    groups = layer.params["feature_group_count"] * layer.params["batch_group_count"]
    if layer.upsampling or layer.gate or groups > 1:
        return
    for value, view, positions in views_after(flow, layer):
        if shuffle := _shuffle_in(layer, view):
            if not is_on_explicit_mesh(flow.eqns[layer.anchor], [*layer.inputs, value]):
                layer.shuffle, layer.result, layer.views = shuffle, value, []
                layer.positions += positions
            return


def _shuffle_in(layer: Layer, view: View) -> Shuffle | None:
    _, features, *spatial = layer.params["dimension_numbers"].out_spec
    whole = views.whole(layer.shape)
    # The part of the features that lies within each spatial axis, if there is one.
    offsets: list[tuple[Part, ...]] = [() for _ in spatial]
    for parts in view:
        for i, axis in enumerate(spatial):
            if len(parts) == 2 and parts[:1] == whole[axis] and parts[1].axis == features:
                offsets[i] = parts[1:]
    if not any(offsets[:-1]):
        return None
    order = list(chain(*offsets))
    order += [part for part in chain(*view) if part.axis == features and part not in order]
    rows = (*(own[0].size if own else 1 for own in offsets[:-1]), 1)

    steps = accumulate((part.size for part in reversed(order)), mul, initial=1)
    moved = {part: part._replace(step=step) for part, step in zip(reversed(order), steps)}
    for axis, own, factor in zip(spatial[:-1], offsets, rows):
        moved |= {part: Part(axis, 1, factor) for part in own}
        moved |= {part: part._replace(step=factor) for part in whole[axis]}
    of_rows = tuple(tuple(moved.get(part, part) for part in parts) for parts in view)
    return Shuffle(rows, tuple(order), of_rows)
