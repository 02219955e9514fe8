"""What a network must give to be trained, and the data and losses that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
from jax import Array

Shape = tuple[int, ...]
Data = Callable[[Array], Any]  # From a key to a batch.
# From parameters, state and a batch to a scalar and the new state.
Loss = Callable[[Any, Any, Any], tuple[Array, Any]]

_ADAMW = optax.adamw(1e-3)
_VALUE_AND_GRAD = partial(jax.value_and_grad, has_aux=True)


@dataclass(frozen=True)
class Workload:
    init: Callable[[Array], Any]  # From a key to parameters and state.
    data: Data
    loss: Loss
    # None means inference, for which `loss` gives the output in place of the state.
    optimizer: optax.GradientTransformation | None = _ADAMW
    value_and_grad: Callable[[Loss], Callable[..., Any]] = _VALUE_AND_GRAD


def linen_workload(
    model: nn.Module, data: Data, criterion: Callable[[Array, Array], Array], **fields: Any
) -> Workload:
    """For batches of inputs and targets."""

    def init(key: Array) -> tuple[Any, Any]:
        state = dict(model.init(key, data(key)[0]))
        return state.pop("params"), state

    def loss(params: Any, state: Any, batch: tuple[Array, Array]) -> tuple[Array, Any]:
        inputs, targets = batch
        outputs, state = model.apply({"params": params, **state}, inputs, mutable=["batch_stats"])
        return criterion(outputs.astype(jnp.float32), targets), state

    return Workload(init, data, loss, **fields)


def labelled_images(batch: int, size: int, classes: int) -> Data:
    def data(key: Array) -> tuple[Array, Array]:
        image_key, label_key = jax.random.split(key)
        images = jax.random.normal(image_key, (batch, size, size, 3))
        return images, jax.random.randint(label_key, (batch,), 0, classes)

    return data


def regression(x_shape: Shape, y_shape: Shape, dtype: Any = jnp.float32) -> Data:
    def data(key: Array) -> tuple[Array, Array]:
        x_key, y_key = jax.random.split(key)
        return jax.random.normal(x_key, x_shape, dtype), jax.random.normal(y_key, y_shape, dtype)

    return data


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def squared_error(outputs: Array, targets: Array) -> Array:
    return jnp.mean((outputs - targets) ** 2)
