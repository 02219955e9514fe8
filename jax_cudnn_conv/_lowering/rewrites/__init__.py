"""Restates a convolution in a shape that cuDNN runs faster, or at all.

A rewrite is a function from a problem to a `Restatement`, or to None where it does not apply.
"""

from .banding import band_rows
from .channel_padding import pad_channels
from .dilation import undilate
from .group_merging import merge_groups
from .group_splitting import split_groups
from .padding import crop, drop_dead_taps, pad_explicitly, write_out_borders
from .patches import patches_as_rows
from .pixel_folding import fold_pixels
from .restatement import Convolve, Restatement, Rewrite, map_back, run_restated, run_until
from .space_to_depth import space_to_depth, unshuffle

__all__ = [
    "REWRITES",
    "Convolve",
    "Restatement",
    "Rewrite",
    "map_back",
    "run_restated",
    "run_until",
]

# Each is tried once, in this order, on what the ones before it left.
REWRITES: tuple[Rewrite, ...] = (
    unshuffle,
    write_out_borders,
    drop_dead_taps,
    crop,
    band_rows,
    split_groups,
    undilate,
    patches_as_rows,
    space_to_depth,
    fold_pixels,
    merge_groups,
    pad_channels,
    crop,
    pad_explicitly,
)
