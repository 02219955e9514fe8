"""The twin of `benchmarks.networks.unet`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Conv, ConvTranspose
from .workload import Workload, images


def _double_conv(channels: int, width: int) -> nn.Module:
    return nn.Sequential(Conv(channels, width, 3), nn.ReLU(), Conv(width, width, 3), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        rising = [*zip(widths[:0:-1], widths[-2::-1])]
        self.down = nn.ModuleList(map(_double_conv, (3, *widths), widths[:-1]))
        self.middle = _double_conv(widths[-2], widths[-1])
        self.enlarge = nn.ModuleList(ConvTranspose(wide, width, 2, 2) for wide, width in rising)
        self.up = nn.ModuleList(_double_conv(2 * width, width) for _, width in rising)
        self.head = Conv(widths[0], 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for enlarge, block in zip(self.enlarge, self.up):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return torch.sigmoid(self.head(x))


def _dice(probabilities: Tensor, masks: Tensor) -> Tensor:
    axes = (1, 2, 3)
    overlap = 2 * (probabilities * masks).sum(axes) + 1
    return 1 - (overlap / (probabilities.sum(axes) + masks.sum(axes) + 1)).mean()


def workload(tiny: bool) -> Workload:
    batch, size, widths = (2, 16, (8, 16, 32)) if tiny else (16, 256, (64, 128, 256, 512, 1024))
    inputs = images(batch, size)
    return Workload(UNet(widths), inputs, (inputs.sum(1, keepdim=True) > 0).float(), _dice)
