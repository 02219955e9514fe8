"""Convolutions on several devices, where more than the batch may be sharded."""
