"""Keras calls its layers and losses itself, so they are changed in place instead of wrapped."""

import importlib
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from .capture import keras_on_jax

# Makes a function's routed form, given the layer that gets its losses.
Route = Callable[[Callable[..., Any], Any], Callable[..., Any]]

_ORIGINAL = "jax_cudnn_conv_original"


def is_keras_object(fn: Any) -> bool:
    keras: Any = sys.modules.get("keras")
    return hasattr(keras, "StatelessScope") and isinstance(fn, keras.Layer | keras.Loss)


def route_in_place(target: Any, route: Route) -> Any:
    """Every way to run a model, `fit` and `stateless_call` among them, leads through `call`."""
    keras = keras_on_jax()
    if keras is None:
        raise ValueError(
            "accelerate needs Keras to run on JAX. Set KERAS_BACKEND=jax before importing keras."
        )
    # Keras keeps a tensor's mask beside it, and exports no way to read or set that.
    masks = importlib.import_module("keras.src.backend.common.masking")
    original = getattr(target.call, _ORIGINAL, target.call)
    owner = target if isinstance(target, keras.Layer) else None

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # The arguments are closed over, so they keep their masks.
        @wraps(original)
        def with_masks() -> Any:
            outputs = original(*args, **kwargs)
            return outputs, list(map(masks.get_keras_mask, jax.tree.leaves(outputs)))

        outputs, found = route(with_masks, owner)()
        for output, mask in zip(jax.tree.leaves(outputs), found):
            if mask is not None:
                masks.set_keras_mask(output, mask)
        return outputs

    setattr(call, _ORIGINAL, original)
    target.call = call
    if isinstance(target, keras.Model):
        target.train_function = target.test_function = target.predict_function = None
    return target
