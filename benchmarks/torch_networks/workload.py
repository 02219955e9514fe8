"""What a network must give to be trained, and the data and losses that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# With optax's defaults.
_ADAMW = partial(torch.optim.AdamW, lr=1e-3, weight_decay=1e-4, fused=True, capturable=True)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: Tensor
    # None means inference.
    targets: Tensor | None = None
    criterion: Callable[[Tensor, Tensor], Tensor] = F.mse_loss
    optimizer: Callable[[Any], torch.optim.Optimizer] = _ADAMW


def images(batch: int, size: int, channels: int = 3) -> Tensor:
    """In channels_last."""
    return torch.randn(batch, size, size, channels).movedim(-1, 1)


def classification(
    model: nn.Module, batch: int, size: int, classes: int, **fields: Any
) -> Workload:
    labels = torch.randint(classes, (batch,))
    return Workload(model, images(batch, size), labels, F.cross_entropy, **fields)
