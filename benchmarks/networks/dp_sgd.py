"""A small Equinox classifier whose gradients are clipped for each example, as in DP-SGD."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .workload import Loss, Workload, regression, squared_error

_CLASSES = 10


class Classifier(eqx.Module):
    convolutions: list[eqx.nn.Conv2d]
    head: eqx.nn.Linear

    def __init__(self, width: int, key: Array) -> None:
        wide = 2 * width
        layers = ((3, width, 1), (width, width, 1), (width, wide, 2), (wide, wide, 1))
        *keys, head_key = jax.random.split(key, len(layers) + 1)
        self.convolutions = [
            eqx.nn.Conv2d(channels, features, 3, stride, 1, key=key)
            for (channels, features, stride), key in zip(layers, keys)
        ]
        self.head = eqx.nn.Linear(wide, _CLASSES, key=head_key)

    def __call__(self, x: Array) -> Array:
        cast = jax.tree.map(lambda leaf: leaf.astype(x.dtype), self)
        for convolution in cast.convolutions:
            x = jax.nn.tanh(convolution(x))
        return cast.head(x.mean((1, 2)))


def _example_loss(model: Classifier, state: Any, example: tuple[Array, Array]) -> tuple[Array, Any]:
    return squared_error(model(example[0]).astype(jnp.float32), example[1]), state


def _clipped_mean(loss: Loss, model: Classifier, state: Any, batch: tuple[Array, Array]) -> Any:
    per_example = jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, None, 0))
    (losses, _), each = per_example(model, state, batch)
    squares = [jnp.sum(g**2, range(1, g.ndim)) for g in jax.tree.leaves(each)]
    weights = 1 / (len(losses) * jnp.maximum(jnp.sqrt(sum(squares)), 1))
    return (losses.mean(), state), jax.tree.map(lambda g: jnp.tensordot(weights, g, 1), each)


def _clipping(loss: Loss) -> Callable[..., Any]:
    return partial(_clipped_mean, loss)


def workload(tiny: bool, dtype: Any) -> Workload:
    batch, size, width = (4, 8, 8) if tiny else (256, 32, 64)
    data = regression((batch, 3, size, size), (batch, _CLASSES), dtype)
    return Workload(
        lambda key: (Classifier(width, key), {}), data, _example_loss, value_and_grad=_clipping
    )
