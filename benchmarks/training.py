"""A training step for each of the networks, with its parameters and a batch."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cudnn_conv as jcc

from . import networks
from .layer import Function
from .processes import host_noise

# Takes `accelerate` or the identity, and a batch size. Gives a function from parameters and a batch
# to the loss and its gradients, then the types of both.
Task = Callable[[Function, int], tuple[Function, Any, Any]]


def _batch(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, networks.HALF)


def _variables(network: Any, x: Any) -> Any:
    return jax.eval_shape(lambda x: network.init(jax.random.key(0), x), x)


def _regression(network: Any, sample: tuple[int, ...], route: Function, size: int) -> Any:
    x = _batch(size, *sample)
    variables = _variables(network, x)

    def predict(parameters: Any, x: Array) -> Array:
        return network.apply({"params": parameters}, x, mutable="batch_stats")[0]

    def loss(parameters: Any, batch: tuple[Array, Array]) -> Array:
        return jnp.mean((predict(parameters, batch[0]).astype(jnp.float32) - batch[1]) ** 2)

    target = jax.eval_shape(predict, variables["params"], x)
    return jax.value_and_grad(route(loss)), variables["params"], (x, target)


def _gan(route: Function, size: int) -> Any:
    generator, critic = networks.Generator(), networks.Critic()
    batch = (_batch(size, 128), _batch(size, 64, 64, 3))

    def loss(parameters: Any, batch: tuple[Array, Array]) -> Array:
        fake: Any = generator.apply(parameters[0], batch[0])
        score: Function = partial(critic.apply, parameters[1])
        slope = jax.grad(lambda x: score(x).sum())((fake + batch[1]) / 2).astype(jnp.float32)
        penalty = jnp.mean((jnp.sqrt(jnp.sum(slope**2, (1, 2, 3))) - 1) ** 2)
        return score(fake).mean() - score(batch[1]).mean() + 10 * penalty

    parameters = (_variables(generator, batch[0]), _variables(critic, batch[1]))
    return jax.value_and_grad(route(loss)), parameters, batch


def _dp_sgd(route: Function, size: int) -> Any:
    def loss(network: Any, x: Array, target: Array) -> Array:
        return jnp.mean((network(x).astype(jnp.float32) - target) ** 2)

    def clipped(network: Any, batch: tuple[Array, Array]) -> tuple[Array, Any]:
        losses, each = jax.vmap(jax.value_and_grad(route(loss)), (None, 0, 0))(network, *batch)
        squares = [jnp.sum(g**2, range(1, g.ndim)) for g in jax.tree.leaves(each)]
        weights = 1 / (size * jnp.maximum(jnp.sqrt(sum(squares)), 1))
        return losses.mean(), jax.tree.map(lambda g: jnp.tensordot(weights, g, 1), each)

    network = jax.eval_shape(lambda: networks.SmallClassifier(jax.random.key(0)))
    return clipped, network, (_batch(size, 3, 32, 32), _batch(size, 10))


# With the batch size.
TASKS: dict[str, tuple[Task, int]] = {
    "unet": (partial(_regression, networks.UNet(), (256, 256, 3)), 16),
    "resnet": (partial(_regression, networks.ResNet18(), (224, 224, 3)), 128),
    "convnext": (partial(_regression, networks.ConvNeXt(), (224, 224, 3)), 128),
    "efficientnet": (partial(_regression, networks.EfficientNet(), (224, 224, 3)), 128),
    "gan": (_gan, 256),
    "mamba": (partial(_regression, networks.MambaBlock(), (2048, 1024)), 8),
    "dp_sgd": (_dp_sgd, 256),
    "wavenet": (partial(_regression, networks.WaveNet(), (8192, 1)), 8),
}


def _initial(path: Any, leaf: Any, seed: int) -> np.ndarray:
    name = jax.tree_util.keystr(path)
    if "scale" in name:
        return np.ones(leaf.shape, leaf.dtype)
    fan_in = prod(leaf.shape[1:] if name.endswith(".weight") else leaf.shape[:-1])
    return host_noise(leaf.shape, leaf.dtype, seed, 0.1 if "bias" in name else fan_in**-0.5)


def training_step(name: str, batch_size: int | None, contender: str) -> tuple[Function, Any]:
    """The step gives the loss, the gradients and the new parameters."""
    task, usual_size = TASKS[name]
    route: Function = jcc.accelerate if contender == "ours" else lambda fn: fn
    loss_and_gradients, parameters, batch = task(route, batch_size or usual_size)

    def step(parameters: Any, batch: Any) -> tuple[Array, Any, Any]:
        loss, gradients = loss_and_gradients(parameters, batch)
        return loss, gradients, jax.tree.map(lambda p, g: p - 0.01 * g, parameters, gradients)

    leaves, tree = jax.tree.flatten_with_path(parameters)
    values = jax.tree.unflatten(tree, [_initial(*leaf, seed) for seed, leaf in enumerate(leaves)])
    return step, (values, [host_noise(t.shape, t.dtype, 1000 + i) for i, t in enumerate(batch)])
