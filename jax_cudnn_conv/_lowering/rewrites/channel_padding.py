"""Pads each group's channels with zeros to whole vectors for the tensor-core engines."""

from functools import partial

from jax import Array

from ..._model.problem import Problem
from ..route import route
from .restatement import Restatement, pad_axes


def pad_channels(problem: Problem) -> Restatement | None:
    g = problem.geometry
    if route(problem).stencil or not problem.tensor_cores or (g.depthwise and g.groups > 1):
        return None
    vector = problem.vector
    more_channels, more_features = -g.group_channels % vector, -g.group_features % vector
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
        ),
        x=pad_x,
        w=lambda w: pad_y(pad_axes(w, w.ndim - 2, [(0, more_channels)])),
        y=pad_y,
        x_bias=pad_x,
        y_bias=pad_y,
    )
