"""Says how each convolution in a function runs."""

from .running import explain, plan

__all__ = ["explain", "plan"]
