"""The twin of `benchmarks.networks.efficientnet`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Conv, Dense
from .workload import Workload, classification

# Expansion, width, blocks, stride and window.
_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 2, 2, 3),
    (6, 112, 2, 1, 5),
    (6, 192, 2, 2, 5),
    (6, 320, 1, 1, 3),
)
_TINY_STAGES = ((1, 8, 1, 1, 3), (2, 12, 1, 2, 5))


def _conv_norm(
    channels: int, width: int, window: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    conv = Conv(channels, width, window, stride, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width, eps=1e-3, momentum=0.01))


class MBConv(nn.Module):
    def __init__(self, channels: int, expansion: int, width: int, stride: int, window: int) -> None:
        super().__init__()
        hidden = expansion * channels
        self.expand = _conv_norm(channels, hidden, 1) if expansion > 1 else None
        self.depthwise = _conv_norm(hidden, hidden, window, stride, groups=hidden)
        self.squeeze = Conv(hidden, channels // 4, 1)
        self.excite = Conv(channels // 4, hidden, 1)
        self.project = _conv_norm(hidden, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = x if self.expand is None else F.silu(self.expand(x))
        y = F.silu(self.depthwise(y))
        squeezed = F.silu(self.squeeze(y.mean((2, 3), keepdim=True)))
        y = self.project(y * torch.sigmoid(self.excite(squeezed)))
        return x + y if x.shape == y.shape else y


class EfficientNet(nn.Module):
    def __init__(self, stem: int, stages: Sequence[Sequence[int]], top: int, classes: int) -> None:
        super().__init__()
        layers, channels = [_conv_norm(3, stem, 3, 2), nn.SiLU()], stem
        for expansion, width, blocks, stride, window in stages:
            for i in range(blocks):
                layers.append(MBConv(channels, expansion, width, stride if i == 0 else 1, window))
                channels = width
        self.features = nn.Sequential(*layers, _conv_norm(channels, top, 1), nn.SiLU())
        self.head = Dense(top, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x).mean((2, 3)))


def workload(tiny: bool) -> Workload:
    batch, size, classes = (4, 16, 10) if tiny else (128, 224, 1000)
    stem, stages, top = (8, _TINY_STAGES, 32) if tiny else (32, _STAGES, 1280)
    return classification(EfficientNet(stem, stages, top, classes), batch, size, classes)
