"""Runs a function on a mesh of CPU devices, and reads what they send each other."""

import re
from math import prod
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from . import stand_in

_COLLECTIVE = r"= (.+?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


def mesh_of(kind, shape=(4,), names=("data",)):
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return Mesh(np.reshape(jax.devices("cpu"), shape), names, axis_types=kinds)


def place(mesh, inputs, specs):
    return [
        None if x is None else jax.device_put(x, NamedSharding(mesh, s))
        for x, s in zip(inputs, specs)
    ]


class Run(NamedTuple):
    results: object
    collectives: list  # (kind, shape, bytes) for each array that one gives a device.
    calls: list  # (problem, slices) for each custom call that a device made.

    @property
    def kinds(self):
        return {kind for kind, _, _ in self.collectives}

    def bytes_in(self, *kinds):
        return sum(size for kind, _, size in self.collectives if kind in kinds or not kinds)


def run(function, args, **settings):
    compiled = jax.jit(function, **settings).lower(*args).compile()
    stand_in.calls.clear()
    results = jax.block_until_ready(compiled(*args))
    return Run(results, list(_collectives(compiled.as_text())), list(stand_in.calls))


def _collectives(text):
    for types, kind in re.findall(_COLLECTIVE, text):
        for bits, sizes in re.findall(r"[a-z](\d+)\[([\d,]*)\]", types):
            shape = tuple(map(int, re.findall(r"\d+", sizes)))
            yield kind, shape, prod(shape) * int(bits) // 8
