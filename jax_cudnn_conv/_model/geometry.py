"""The sizes of a convolution, in the one layout that everything below the public functions uses.

x is (copies, batch, *spatial, channels), w is (copies, *window, channels // groups, features) and y
is (copies, batch, *spatial, features). Copies are unrelated convolutions of the same sizes, which
is what `vmap` over weights and per-example gradients come to.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, NamedTuple, Self

Shape = tuple[int, ...]
Role = Literal["x", "w", "y"]

# As `jnp.pad` names them. Each fills the padding with elements of x.
ZEROS, COPYING_MODES = "constant", ("reflect", "wrap", "edge", "symmetric")

MAX_THIN = 4


class Axis(NamedTuple):
    """Output o and tap k meet the input at o * stride + k * dilation - pad_low."""

    x: int
    y: int
    window: int
    stride: int = 1
    dilation: int = 1
    pad_low: int = 0
    mode: str = ZEROS

    @property
    def reach(self) -> int:
        return dilated(self.window, self.dilation)

    @property
    def pad_high(self) -> int:
        """Of the amounts that give `y` outputs, the one nearest to `pad_low`."""
        least = (self.y - 1) * self.stride + self.reach - self.x - self.pad_low
        return min(max(self.pad_low, least), least + self.stride - 1)


@dataclass(frozen=True)
class Geometry:
    batch: int
    channels: int
    features: int
    axes: tuple[Axis, ...]
    groups: int = 1
    copies: int = 1
    isolated_groups: bool = False  # The groups stand for a depthwise layer's channels.
    shuffles: bool = False  # The strides stand for depth-to-space after an unstrided layer.

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_features(self) -> int:
        return self.features // self.groups

    @property
    def taps(self) -> int:
        return prod(axis.window for axis in self.axes)

    @property
    def depthwise(self) -> bool:
        return self.groups == self.channels

    @property
    def keeps_groups_apart(self) -> bool:
        """Whether a NaN must stay in its group, as it stays in a depthwise layer's channel."""
        return self.isolated_groups or (self.depthwise and self.groups > 1)

    @property
    def thin(self) -> bool:
        """Whether one side has only a few channels, as an image does."""
        return self.groups == 1 and min(self.channels, self.features) <= MAX_THIN

    @property
    def is_product(self) -> bool:
        """Whether it is x times a matrix."""
        return self.groups == 1 and all(
            (a.window, a.stride, a.pad_low, a.x) == (1, 1, 0, a.y) for a in self.axes
        )

    @property
    def pads_with_x(self) -> bool:
        return any(axis.mode != ZEROS for axis in self.axes)

    @property
    def empty(self) -> bool:
        return 0 in (*self.shape("x"), *self.shape("w"), *self.shape("y"))

    def shape(self, role: Role) -> Shape:
        if role == "w":
            return (self.copies, *(a.window for a in self.axes), self.group_channels, self.features)
        if role == "x":
            return (self.copies, self.batch, *(a.x for a in self.axes), self.channels)
        return (self.copies, self.batch, *(a.y for a in self.axes), self.features)

    def size(self, role: Role) -> int:
        return prod(self.shape(role))

    def zero_padded(self) -> Self:
        return self.but(axes=tuple(axis._replace(mode=ZEROS) for axis in self.axes))

    def groups_as_copies(self) -> Self:
        sizes = {"channels": self.group_channels, "features": self.group_features}
        return self.but(copies=self.copies * self.groups, groups=1, **sizes)

    def copies_as_groups(self) -> Self:
        sizes = {"channels": self.copies * self.channels, "features": self.copies * self.features}
        return self.but(copies=1, groups=self.copies * self.groups, **sizes)

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)


def dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1 if size else 0


def output_size(padded_size: int, reach: int, stride: int) -> int:
    return max(0, (padded_size - reach) // stride + 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
