"""Makes copies of large groups that cuDNN serves badly, such as lax's `vmap` makes of weights."""

import jax.numpy as jnp
from jax import Array

from ..._model.problem import Problem
from ..route import splits_groups
from .restatement import Restatement


def split_groups(problem: Problem) -> Restatement | None:
    if not splits_groups(problem):
        return None
    g = problem.geometry

    def split(array: Array) -> Array:
        moved = jnp.moveaxis(array.reshape(*array.shape[:-1], g.groups, -1), -2, 1)
        return moved.reshape(-1, *moved.shape[2:])

    return Restatement(g.groups_as_copies(), split, split, split, split, split)
