"""Layers with Flax's mixed precision: float32 parameters and statistics, bfloat16 results.

`torch.autocast` would differ: it leaves the results of layer and group norms in float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _cast(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.to(torch.bfloat16) for tensor in tensors]


class Conv(nn.Conv2d):
    """Has the output size of SAME padding. PyTorch's models pad evenly at every stride."""

    def __init__(
        self,
        channels: int,
        features: int,
        window: int,
        stride: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        padding = 0 if window == stride else window // 2
        super().__init__(channels, features, window, stride, padding, groups=groups, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x, weight, bias = _cast(x, self.weight, self.bias)
        return F.conv2d(x, weight, bias, self.stride, self.padding, groups=self.groups)


class ConvTranspose(nn.ConvTranspose2d):
    def forward(self, x: Tensor) -> Tensor:
        x, weight, bias = _cast(x, self.weight, self.bias)
        return F.conv_transpose2d(x, weight, bias, self.stride)


class Dense(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(*_cast(x, self.weight, self.bias))


class LayerNorm(nn.LayerNorm):
    """Over the last axis."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), x.shape[-1:], self.weight, self.bias, self.eps).to(x.dtype)


class GroupNorm(nn.GroupNorm):
    def __init__(self, width: int) -> None:
        super().__init__(min(32, width // 2), width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        y = F.group_norm(x.float(), self.num_groups, self.weight, self.bias, self.eps)
        return y.to(x.dtype, memory_format=torch.channels_last)
