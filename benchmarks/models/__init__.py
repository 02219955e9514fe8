"""Whole steps of stock networks: with `accelerate`, in lax and in PyTorch."""
