"""Checks that the arrays' shapes make a convolution, and gives its geometry."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from .._model.geometry import Geometry, Shape
from . import arguments as check
from .arguments import IntOrInts
from .call import Layout, Layouts
from .padding import Padding, PaddingMode, forward_axes


def layouts_of(specs: lax.ConvDimensionNumbers, reversed_direction: bool = False) -> Layouts:
    x, w, y = map(tuple, specs)
    weights = Layout.of_weights(w, reversed_direction=reversed_direction)
    return Layout.of_data(x), weights, Layout.of_data(y)


def checked_groups(
    groups: Any,
    x_name: str,
    channels: int,
    w_name: str,
    w_shape: Shape,
    window: Sequence[int],
    features: int,
) -> int:
    groups = check.positive_int("groups", groups)
    if channels % groups or features % groups:
        raise ValueError(
            f"groups must divide the {channels} channels of {x_name} and the {features} features "
            f"of {w_name}, got {groups}"
        )
    if 0 in window:
        raise ValueError(f"{w_name} must have a window of 1 or more on every axis, got {w_shape}")
    return groups


def forward_geometry(
    layouts: Sequence[Layout],
    x_name: str,
    x_shape: Shape,
    w_name: str,
    w_shape: Shape,
    strides: IntOrInts,
    padding: Padding,
    padding_mode: PaddingMode,
    dilation: IntOrInts,
    groups: int,
) -> Geometry:
    batch, *sizes, channels = layouts[0].sizes(x_shape)
    *window, group_channels, features = layouts[1].sizes(w_shape)
    groups = checked_groups(groups, x_name, channels, w_name, w_shape, window, features)
    if group_channels * groups != channels:
        raise ValueError(
            f"{w_name} must have {channels // groups} input channels on axis "
            f"{layouts[1].order[-2]}, since {x_name} {x_shape} has {channels} channels on axis "
            f"{layouts[0].order[-1]} and groups is {groups}; got shape {w_shape}"
        )
    axes = forward_axes(
        tuple(sizes),
        tuple(window),
        check.per_axis("strides", strides, len(sizes)),
        check.per_axis("dilation", dilation, len(sizes)),
        padding,
        padding_mode,
    )
    return Geometry(batch, channels, features, axes, groups)
