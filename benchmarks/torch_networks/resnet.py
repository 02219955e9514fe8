"""The twin of `benchmarks.networks.resnet`."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Conv, Dense
from .workload import Workload, classification


def _conv_norm(
    channels: int, width: int, window: int, stride: int = 1, scale: float = 1
) -> nn.Module:
    norm = nn.BatchNorm2d(width)
    nn.init.constant_(norm.weight, scale)
    return nn.Sequential(Conv(channels, width, window, stride, bias=False), norm)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _conv_norm(channels, width, 1),
            nn.ReLU(),
            _conv_norm(width, width, 3, stride),
            nn.ReLU(),
            _conv_norm(width, 4 * width, 1, scale=0.2),
        )
        same_shape = channels == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same_shape else _conv_norm(channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, depths: Sequence[int], width: int, classes: int) -> None:
        super().__init__()
        layers, channels = [_conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for i in range(depth):
                stride = 2 if stage > 0 and i == 0 else 1
                layers.append(Bottleneck(channels, width * 2**stage, stride))
                channels = 4 * width * 2**stage
        self.features = nn.Sequential(*layers)
        self.head = Dense(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x).mean((2, 3)))


def workload(tiny: bool) -> Workload:
    batch, size, classes = (4, 32, 10) if tiny else (128, 224, 1000)
    depths, width = ((1, 1), 8) if tiny else ((2, 3, 4, 2), 64)
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True)
    return classification(ResNet(depths, width, classes), batch, size, classes, optimizer=sgd)
