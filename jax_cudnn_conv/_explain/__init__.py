"""Says how each convolution in a function runs."""

from .rows import explain

__all__ = ["explain"]
