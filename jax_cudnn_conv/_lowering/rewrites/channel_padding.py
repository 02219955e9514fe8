"""Pads each group's channels with zeros to whole vectors for the tensor-core engines."""

from functools import partial

from jax import Array

from ..._model.problem import Problem
from ..route import MAX_ORDINARY_TAPS, route
from .restatement import Restatement, pad_axes

_TILE = 64


def _multiple_of_features(problem: Problem) -> int:
    """Otherwise cuDNN has only its last resort for a long 16-bit window with groups of 48."""
    g = problem.geometry
    long = problem.op == "fprop" and problem.dtype.itemsize == 2 and g.taps > MAX_ORDINARY_TAPS
    return _TILE if long and g.groups > 1 and g.group_features > _TILE // 2 else problem.vector


def pad_channels(problem: Problem) -> Restatement | None:
    g = problem.geometry
    if route(problem).stencil or not problem.tensor_cores or problem.channelwise:
        return None
    more_channels = -g.group_channels % problem.vector
    more_features = -g.group_features % _multiple_of_features(problem)
    if not (more_channels or more_features):
        return None

    def pad_groups(array: Array, more: int) -> Array:
        groups = array.reshape(*array.shape[:-1], g.groups, -1)
        return pad_axes(groups, array.ndim, [(0, more)]).reshape(*array.shape[:-1], -1)

    pad_x, pad_y = partial(pad_groups, more=more_channels), partial(pad_groups, more=more_features)
    return Restatement(
        g.but(
            channels=g.channels + g.groups * more_channels,
            features=g.features + g.groups * more_features,
            isolated_groups=g.keeps_groups_apart,
        ),
        x=pad_x,
        w=lambda w: pad_y(pad_axes(w, w.ndim - 2, [(0, more_channels)])),
        y=pad_y,
        x_bias=pad_x,
        y_bias=pad_y,
    )
