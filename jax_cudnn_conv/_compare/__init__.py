"""Measures a function with and without `accelerate`."""

from .running import compare

__all__ = ["compare"]
