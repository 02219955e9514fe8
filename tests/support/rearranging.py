"""Checks for a layer of (x, w, b) whose result Hopper's kernels gate or shuffle as they write."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import jax_cudnn_conv as jcc

from . import meshes
from .cases import as_if_large, assert_trees_close, normal
from .norms import compiled, with_gradients

TRANSFORMATIONS = [
    lambda f, x, w, b: jax.vmap(f, (0, None, 0))(jnp.stack([x, -x]), w, jnp.stack([b, -b])),
    lambda f, x, w, b: jax.vmap(f, (None, 0, None))(x, jnp.stack([w, -w]), b),
    lambda f, x, w, b: jax.jvp(f, (x, w, b), (-x, w * w, b[::-1])),
    lambda f, x, w, b: jax.grad(lambda b: (f(x, w, b) ** 2).sum())(b),
    lambda f, x, w, b: jax.checkpoint(f)(x, w, b),
]


def doubling_inputs(image, channels):
    x, w = normal(0, 2, *image, channels, dtype="bfloat16"), normal(1, 3, 3, channels, 2 * channels)
    return x, w / np.float32(3 * channels**0.5), normal(2, 2 * channels)


def assert_same_when_transformed(transformed, block, x, w, b):
    """In TF32, since only the kernels on tensor cores do this."""
    fns = (
        compiled(with_gradients(partial(transformed, f))) for f in (jcc.accelerate(block), block)
    )
    with as_if_large(), jax.default_matmul_precision("default"):
        assert_trees_close(*(fn(np.float32(x), w, b) for fn in fns), "tf32")


def step(fn, *args):
    return jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1, 2))(*args)


def sharded_step(fn, args, kind, axis):
    """With that axis of x spread over a mesh of this kind."""
    mesh = meshes.mesh_of(kind)
    specs = PartitionSpec(*[None] * axis, "data"), PartitionSpec(), PartitionSpec()
    with jax.set_mesh(mesh):
        return meshes.run(partial(step, fn), meshes.place(mesh, args, specs))
