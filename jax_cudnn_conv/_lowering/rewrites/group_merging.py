"""Joins narrow groups into wider ones with block-diagonal weights.

The zeros let a NaN reach the other groups that its own is merged with, so depthwise layers, which
promise otherwise, are left alone.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._model.problem import Problem
from ..route import route
from .restatement import Restatement

# Wider groups are no faster, and aligned ones up to twice this are better than unaligned ones.
_WIDTH = 32


def merge_groups(problem: Problem) -> Restatement | None:
    g = problem.geometry
    if g.depthwise or g.isolated_groups or not problem.tensor_cores:
        return None
    widest = max(g.group_channels, g.group_features)

    def merit(count: int) -> tuple[bool, bool, bool, int]:
        aligned = all(count * n % problem.vector == 0 for n in (g.group_channels, g.group_features))
        ours = route(problem.but(geometry=g.but(groups=g.groups // count))).hopper
        return aligned, ours, count * widest <= _WIDTH, count

    counts = [n for n in range(1, 2 * _WIDTH // widest + 1) if g.groups % n == 0]
    merged = max(counts, key=merit, default=1)
    if merged == 1:
        return None
    channel_place = np.arange(merged * g.group_channels) // g.group_channels
    feature_place = np.arange(g.features) // g.group_features % merged
    on_diagonal = channel_place[:, None] == feature_place

    def block_diagonal(w: Array) -> Array:
        repeated = jnp.tile(w, (merged, 1))
        return jnp.where(jnp.broadcast_to(on_diagonal, repeated.shape), repeated, 0)

    return Restatement(g.but(groups=g.groups // merged), w=block_diagonal)
