"""The JAX primitives and their rules. Arrays are laid out as `_model/geometry.py` describes."""
