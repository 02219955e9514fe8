"""An unstrided dgrad is an fprop with the window reversed, which cuDNN runs well on wide groups.

It changes the operation, so it is not a `Restatement`.
"""

from jax import Array, lax

from .._geometry import Axis
from .._kernel_rules import suits_kernels
from .._problem import Problem

# cuDNN's engines for grouped dgrad take up to this many channels in a group.
_NARROW = 32


def runs_as_fprop(problem: Problem) -> bool:
    g = problem.geometry
    return (
        problem.op == "dgrad"
        and problem.tensor_cores
        and not (suits_kernels(problem) or problem.options.engine("dgrad"))
        and g.groups * g.copies > 1
        and max(g.group_channels, g.group_features) > _NARROW
        and all(axis.stride == 1 for axis in g.axes)
    )


def as_fprop(problem: Problem, w: Array) -> tuple[Problem, Array]:
    g = problem.geometry
    axes = tuple(Axis(a.y, a.x, a.window, 1, a.dilation, a.reach - 1 - a.pad_low) for a in g.axes)
    reverse = g.but(channels=g.features, features=g.channels, axes=axes)
    flipped = lax.rev(swap_channels(w, g.groups), range(1, 1 + g.rank))
    return problem.but(op="fprop", geometry=reverse), flipped


def swap_channels(w: Array, groups: int) -> Array:
    """Takes (..., C // groups, K) to (..., K // groups, C)."""
    *rest, inputs, outputs = w.shape
    split = w.reshape(*rest, inputs, groups, outputs // groups)
    return split.swapaxes(-1, -3).reshape(*rest, outputs // groups, groups * inputs)
