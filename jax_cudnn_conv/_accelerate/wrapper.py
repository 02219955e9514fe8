"""The public function."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from .._api import arguments as check
from .absence import warn_if_no_convolution
from .capture import Captured
from .escapes import Watched
from .keras_objects import is_keras_object, route_in_place
from .modes import mode
from .notes import name_arguments
from .routing import substitute

P = ParamSpec("P")
Result = TypeVar("Result")


class Decorator(Protocol):
    def __call__(self, fn: Callable[P, Result], /) -> Callable[P, Result]: ...


@overload
def accelerate(
    fn: Callable[P, Result], implementation: str | None = None
) -> Callable[P, Result]: ...
@overload
def accelerate(*, implementation: str | None = None) -> Decorator: ...
def accelerate(fn: Any = ..., implementation: str | None = None) -> Any:
    """Returns `fn` with every convolution in it run by this package.

    A pad and an activation before a convolution, and biases, scales, residuals and
    activations after it, are fused with it where that saves a pass over memory. `fn` is traced on
    each call, so put `jax.jit` outside. A function that holds no convolution gives one warning.

    A Keras model, layer or loss is changed in place and returned, so that `fit`, `evaluate` and
    `predict` use it.

    Args:
        fn: any function that JAX can trace, and that gives its arrays back in a pytree. Arguments
            that are not arrays pass through as they are, and updates to refs, to Keras's variables
            and to those of Flax nnx arguments are kept. Left out, the result is a decorator.
        implementation: as for `conv`.
    """
    implementation = check.implementation(implementation)
    if fn is ...:
        return partial(accelerate, implementation=implementation)
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, got {fn!r}")
    if is_keras_object(fn):
        return route_in_place(fn, partial(routed, implementation))
    return routed(implementation, fn)


def routed(
    implementation: str | None, fn: Callable[..., Any], owner: Any = None
) -> Callable[..., Any]:
    # A module's attributes must not be copied onto the wrapper.
    @wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        if not mode.value.routes:
            mode.value.met = True
            return fn(*args, **kwargs)
        watched = Watched(fn)
        traced = Captured(watched, args, kwargs, owner=owner)
        watched.check((args, kwargs), traced.other_results)
        warn_if_no_convolution(fn, traced.jaxpr)
        name_arguments(traced, args, kwargs)
        outputs = jaxpr_as_fun(substitute(implementation, traced.jaxpr))(*traced.arrays)
        if jax.config.jax_debug_nans:
            _show_to_debug_nans(outputs)
        return traced.finish(outputs)

    return accelerated


def _show_to_debug_nans(outputs: list[Array]) -> None:
    """JAX turns that check off while it evaluates a jaxpr."""
    for output in outputs:
        if jnp.issubdtype(jax.typeof(output).dtype, jnp.inexact):
            lax.neg(output)
