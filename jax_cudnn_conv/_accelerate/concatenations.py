"""A norm of concatenated channels, which XLA never writes unless one of our calls reads them."""

from math import prod
from typing import NamedTuple

from jax.extend.core import Var

from .._lowering.concatenated import are_large_parts
from .._model.geometry import Shape
from .branches import Branches
from .equations import dtype_of, shape_of
from .frames import Frame
from .links import Links

# Each has passes of its own. In a DenseNet their number would grow with the square of the depth.
_MAX_PARTS = 3


class Piece(NamedTuple):
    value: Var
    frame: Frame


def pieces_of(tree: Branches, links: Links) -> list[Piece]:
    """What the norm's passes read: its root, or the parts of that. Empty if it is left to XLA,
    since the root would be written and kept for those passes alone."""
    whole = [Piece(tree.root, tree.frame)]
    axis = tree.frame.channel_axis()
    if axis is None or len(parts := _parts(tree, axis)) == 1:
        return whole
    sizes: Shape = tuple(shape_of(part)[axis] for part in parts)
    flow, readers = tree.flow, links.readers_in_parts(tree.root, axis, sizes)
    others = flow.readers[tree.root].difference(tree.taken, *(one.positions for one in readers))
    if any(at in flow.claimed or flow.eqns[at].primitive.name != "concatenate" for at in others):
        return whole
    if len(parts) > _MAX_PARTS:
        return []
    written = map(tree.frame_of, filter(tree.is_read_outside, tree.values))
    large = are_large_parts(sizes, dtype_of(tree.root), prod(tree.frame.shape))
    if not large or any(frame.channel_axis() is None for frame in written):
        return whole
    for reader in readers:
        links.tell_parts(reader, sizes)
    return [Piece(part, tree.frame.with_channels(size)) for part, size in zip(parts, sizes)]


def _parts(tree: Branches, axis: int) -> list[Var]:
    """Through concatenations of concatenations, until there are too many."""
    parts, waiting = list[Var](), [tree.root]
    while waiting and len(parts) + len(waiting) <= _MAX_PARTS:
        eqn = tree.flow.free_maker(part := waiting.pop())
        if eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == axis:
            waiting += reversed([atom for atom in eqn.invars if isinstance(atom, Var)])
        else:
            parts.append(part)
    return parts + waiting[::-1]
