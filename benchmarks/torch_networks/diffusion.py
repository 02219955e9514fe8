"""The twin of `benchmarks.networks.diffusion`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Conv, Dense, GroupNorm
from .workload import Workload, images


def norm_first_conv(channels: int, width: int) -> nn.Module:
    return nn.Sequential(GroupNorm(channels), nn.SiLU(), Conv(channels, width, 3))


class NormFirstBlock(nn.Module):
    def __init__(self, channels: int, width: int, time_width: int | None = None) -> None:
        super().__init__()
        self.first = norm_first_conv(channels, width)
        self.shift = None if time_width is None else Dense(time_width, width)
        self.second = norm_first_conv(width, width)
        self.shortcut = nn.Identity() if channels == width else Conv(channels, width, 1)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        y = self.first(x)
        if self.shift is not None and time is not None:
            y = y + self.shift(F.silu(time))[:, :, None, None]
        return self.second(y) + self.shortcut(x)


class DiffusionUNet(nn.Module):
    def __init__(self, size: int, widths: Sequence[int]) -> None:
        super().__init__()
        time_width, rising = 4 * widths[0], [*zip(widths[:0:-1], widths[-2::-1])]
        self.embed = Dense(size, time_width)
        self.stem = Conv(3, widths[0], 3)
        self.down = nn.ModuleList(
            NormFirstBlock(channels, width, time_width)
            for channels, width in zip((widths[0], *widths), widths[:-1])
        )
        self.shrink = nn.ModuleList(Conv(width, width, 3, 2) for width in widths[:-1])
        self.middle = NormFirstBlock(widths[-2], widths[-1], time_width)
        self.smooth = nn.ModuleList(Conv(wide, wide, 3) for wide, _ in rising)
        self.up = nn.ModuleList(
            NormFirstBlock(wide + width, width, time_width) for wide, width in rising
        )
        self.head = norm_first_conv(widths[0], 3)

    def forward(self, x: Tensor) -> Tensor:
        time = self.embed(torch.sin(x[:, 0, 0, :]))
        x, skips = self.stem(x), []
        for block, shrink in zip(self.down, self.shrink):
            skips.append(block(x, time))
            x = shrink(skips[-1])
        x = self.middle(x, time)
        for smooth, block in zip(self.smooth, self.up):
            x = block(torch.cat([smooth(F.interpolate(x, scale_factor=2)), skips.pop()], 1), time)
        return self.head(x)


def workload(tiny: bool) -> Workload:
    batch, size, widths = (2, 8, (8, 16)) if tiny else (64, 64, (128, 256, 256))
    return Workload(DiffusionUNet(size, widths), images(batch, size), images(batch, size))
