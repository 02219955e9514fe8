"""Turns `padding` and `padding_mode` into the spatial axes of a `Geometry`."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from .._model.geometry import COPYING_MODES, ZEROS, Axis, Shape, ceil_div, dilated, output_size
from .arguments import is_int, is_sequence

Padding = str | int | Sequence[int | Sequence[int]]
PaddingMode = str | Sequence[str]
Pairs = Sequence[tuple[int, int]]

_MODES = ("SAME", "SAME_LOWER", "VALID", "CAUSAL")
_TRANSPOSED_MODES = ("SAME", "VALID")
_FILLS = {
    "zeros": ZEROS,
    "zero": ZEROS,
    "circular": "wrap",
    "periodic": "wrap",
    "replicate": "edge",
}
_FILLS |= {mode: mode for mode in (ZEROS, *COPYING_MODES)}


def forward_axes(
    sizes: Shape,
    window: Shape,
    strides: Shape,
    dilation: Shape,
    padding: Padding,
    padding_mode: PaddingMode = ZEROS,
) -> tuple[Axis, ...]:
    reaches = list(map(dilated, window, dilation))
    pairs: Pairs
    if not isinstance(padding, str):
        pairs = _explicit(padding, len(sizes), _MODES)
    elif (mode := _mode(padding, _MODES)) != "CAUSAL":
        pairs = lax.padtype_to_pads(sizes, reaches, strides, mode)
    elif len(sizes) == 1:
        pairs = [(reaches[0] - 1, 0)]
    else:
        raise ValueError(
            f"padding='CAUSAL' needs one spatial axis, got {len(sizes)}: give (low, high) per axis"
        )
    axes = (
        Axis(size, output_size(_padded(size, pair, padding), reach, s), k, s, d, int(pair[0]))
        for size, k, reach, s, d, pair in zip(sizes, window, reaches, strides, dilation, pairs)
    )
    return tuple(map(_filled, axes, pairs, _fills(padding_mode, len(sizes))))


def _fills(padding_mode: Any, rank: int) -> list[str]:
    names = list(padding_mode) if is_sequence(padding_mode) else [padding_mode] * rank
    expected = (
        "padding_mode must be 'zeros', 'reflect', 'circular', 'edge' or 'symmetric', or one of "
        f"these for each of {rank} spatial axes, got {padding_mode!r}"
    )
    if not all(isinstance(name, str) for name in names):
        raise TypeError(expected)
    if len(names) != rank or not all(name.lower() in _FILLS for name in names):
        raise ValueError(expected)
    return [_FILLS[name.lower()] for name in names]


def _filled(axis: Axis, pair: tuple[int, int], mode: str) -> Axis:
    if mode == ZEROS or max(pair) <= 0:
        return axis
    if min(pair) < 0 or axis.x == 0:
        raise ValueError(
            "a padding_mode other than 'zeros' needs an axis that is neither empty nor cropped, "
            f"got the padding {pair} for a size of {axis.x}"
        )
    return axis._replace(mode=mode)


def transposed_axes(
    sizes: Shape, window: Shape, strides: Shape, dilation: Shape, padding: Padding, consistent: bool
) -> tuple[Axis, ...]:
    """Those of the convolution whose dgrad this is. `padding` is as in `lax.conv_transpose`."""
    reaches = list(map(dilated, window, dilation))
    if isinstance(padding, str):
        same = _mode(padding, _TRANSPOSED_MODES) == "SAME"
        pairs = [_transposed_pair(reach, s, same) for reach, s in zip(reaches, strides)]
    else:
        pairs = _explicit(padding, len(sizes), _TRANSPOSED_MODES)
        if consistent:
            pairs = [(r - 1 - low, r - 1 - high) for r, (low, high) in zip(reaches, pairs)]
    axes = []
    for size, k, reach, s, d, pair in zip(sizes, window, reaches, strides, dilation, pairs):
        result = output_size(_padded(dilated(size, s), pair, padding), reach, 1)
        axes.append(Axis(result, size, k, s, d, reach - 1 - pair[0]))
    return tuple(axes)


def _transposed_pair(reach: int, stride: int, same: bool) -> tuple[int, int]:
    if not same:
        return reach - 1, max(reach, stride) - 1
    total = reach + stride - 2
    low = reach - 1 if stride >= reach else ceil_div(total, 2)
    return low, total - low


def _mode(padding: str, modes: Sequence[str]) -> str:
    if padding.upper() not in modes:
        raise ValueError(_expected(padding, modes))
    return padding.upper()


def _explicit(padding: Any, rank: int, modes: Sequence[str]) -> list[tuple[int, int]]:
    entries = list(padding) if is_sequence(padding) else [padding] * rank
    pairs = [tuple(entry) if is_sequence(entry) else (entry, entry) for entry in entries]
    if not all(is_int(amount) for pair in pairs for amount in pair):
        raise TypeError(_expected(padding, modes))
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{_expected(padding, modes)} for {rank} spatial axes")
    return [(int(low), int(high)) for low, high in pairs]


def _expected(padding: Any, modes: Sequence[str]) -> str:
    return (
        f"padding must be one of {modes}, an int, or an int or (low, high) per spatial axis, "
        f"got {padding!r}"
    )


def _padded(size: int, pair: tuple[int, int], padding: Padding) -> int:
    if size + sum(pair) < 0:
        raise ValueError(
            f"padding must remove no more than an axis holds, got {padding!r}, "
            f"which takes {-sum(pair)} from a size of {size}"
        )
    return int(size + sum(pair))
