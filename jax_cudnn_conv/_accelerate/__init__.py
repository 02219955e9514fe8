"""Finds the convolutions in any JAX function and runs them through this package."""

from .routing import accelerate

__all__ = ["accelerate"]
