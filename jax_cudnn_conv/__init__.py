"""Fused, tuned convolutions for JAX on NVIDIA GPUs."""

import pkgutil

# Python started in a checkout imports this source folder, which has no native module. This lets it
# find the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._accelerate import accelerate
from ._api.general import conv_general_dilated
from ._api.gradients import bias_grad, conv_dgrad, conv_wgrad
from ._api.ops import conv, conv_bias_sigmoid, conv_moments, conv_transpose
from ._compare import compare
from ._explain import explain, plan
from ._model.options import options

__all__ = [
    "accelerate",
    "bias_grad",
    "compare",
    "conv",
    "conv_bias_sigmoid",
    "conv_dgrad",
    "conv_general_dilated",
    "conv_moments",
    "conv_transpose",
    "conv_wgrad",
    "explain",
    "options",
    "plan",
]
