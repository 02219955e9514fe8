"""A network's initial values and batch, made once so that every contender gets the same."""

import pickle
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import networks
from .step import Carry


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def write_inputs(network: str, tiny: bool, path: Path) -> None:
    workload = networks.build(network, tiny)

    def values(init_key: jax.Array, data_key: jax.Array) -> list[jax.Array]:
        leaves = jax.tree.leaves((workload.init(init_key), workload.data(data_key)))
        return [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves]

    # It runs once, and optimising a generator for each parameter takes long.
    make = jax.jit(values, compiler_options={"xla_backend_optimization_level": 0})
    path.write_bytes(pickle.dumps(jax.device_get(make(jax.random.key(0), jax.random.key(1)))))


def read_inputs(path: Path, types: tuple[Carry, Any], noise: float = 0) -> tuple[Carry, Any]:
    """New arrays on the device, with each parameter off by about `noise` of itself."""
    carry, batch = types
    stored = jax.tree.structure((carry.params, carry.state, batch))
    params, state, values = jax.tree.unflatten(stored, pickle.loads(path.read_bytes()))
    if noise:
        rng = np.random.default_rng(0)
        params = jax.tree.map(
            lambda p: p * (1 + noise * rng.standard_normal(p.shape, np.float32)), params
        )
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), carry.optimizer_state)
    arrays = jax.device_put((Carry(params, state, zeros), values))
    return jax.tree.map(
        lambda array, leaf: jax.random.wrap_key_data(array) if _is_key(leaf) else array,
        arrays,
        types,
    )
