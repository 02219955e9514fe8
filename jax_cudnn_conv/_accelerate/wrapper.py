"""The public function."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from .._api import arguments as check
from .._api.tracing import trace
from .routing import substitute

P = ParamSpec("P")
Result = TypeVar("Result")


def accelerate(fn: Callable[P, Result], implementation: str | None = None) -> Callable[P, Result]:
    """Returns `fn` with every convolution in it run by this package.

    A zero pad and an activation before a convolution, and biases, scales, residuals and
    activations after it, are fused with it where that saves a pass over memory. `fn` is traced on
    each call, so put `jax.jit` outside.

    Args:
        fn: any function that JAX can trace. Arguments that are not arrays pass through as they
            are, and updates to the variables of Flax nnx arguments are kept.
        implementation: as for `conv`.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, got {fn!r}")
    implementation = check.implementation(implementation)

    # A module's attributes must not be copied onto the wrapper.
    @wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> Result:
        traced = trace(fn, args, kwargs)
        return traced.run(substitute(implementation, traced.jaxpr))

    return accelerated
