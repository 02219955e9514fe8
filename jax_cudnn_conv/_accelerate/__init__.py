"""Finds the convolutions in any JAX function and runs them through this package."""

from .wrapper import accelerate

__all__ = ["accelerate"]
