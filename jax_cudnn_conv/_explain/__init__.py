"""Says how each convolution in a function runs."""

from .running import explain

__all__ = ["explain"]
