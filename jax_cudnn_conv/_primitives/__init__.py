"""The JAX primitives and their rules. Arrays are laid out as `_geometry` describes."""

from .activation import activation_backward
from .convolution import convolve
from .derivatives import backward, residuals

__all__ = ["activation_backward", "backward", "convolve", "residuals"]
