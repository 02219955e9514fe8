"""The twin of `benchmarks.networks.convnext`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Conv, Dense, LayerNorm
from .workload import Workload, classification

_KEEP = 0.9


class ChannelNorm(LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = Conv(width, width, 7, groups=width)
        self.norm = LayerNorm(width)
        self.expand = Dense(width, 4 * width)
        self.project = Dense(4 * width, width)
        self.scale = nn.Parameter(torch.full((width,), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(F.gelu(self.expand(self.norm(self.depthwise(x).permute(0, 2, 3, 1)))))
        y = (y * self.scale.to(y.dtype)).permute(0, 3, 1, 2)
        kept = torch.rand(x.shape[0], 1, 1, 1, device=x.device) < _KEEP
        return x + y * (kept.to(y.dtype) / _KEEP)


class ConvNeXt(nn.Module):
    def __init__(self, depths: Sequence[int], widths: Sequence[int], classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [Conv(3, widths[0], 4, 4), ChannelNorm(widths[0])]
        for i, (depth, width) in enumerate(zip(depths, widths)):
            if i > 0:
                layers += [ChannelNorm(widths[i - 1]), Conv(widths[i - 1], width, 2, 2)]
            layers += [Block(width) for _ in range(depth)]
        self.features = nn.Sequential(*layers)
        self.norm = LayerNorm(widths[-1])
        self.head = Dense(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.features(x).mean((2, 3))))


def workload(tiny: bool) -> Workload:
    batch, size, classes = (4, 32, 10) if tiny else (64, 224, 1000)
    depths, widths = ((1, 1), (8, 16)) if tiny else ((2, 2, 6, 2), (96, 192, 384, 768))
    return classification(ConvNeXt(depths, widths, classes), batch, size, classes)
