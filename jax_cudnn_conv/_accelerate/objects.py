"""Routes the convolutions in a primitive object, as `jax.experimental.hijax` defines them.

`lax.custom_root` is one. Such an object holds no jaxpr: its methods make equations when they run.
"""

from collections.abc import Callable
from copy import copy
from functools import cache, partial, partialmethod, update_wrapper
from typing import Any

import jax

from .equations import contents
from .rules import Rules

# The methods that take and give pytrees, each with its first argument that holds tangents.
_METHODS = {
    "expand": None,
    "jvp": 1,
    "lin": None,
    "linearized": 1,
    "vjp_fwd": None,
    "vjp_bwd_retval": None,
    "vjp_bwd_retval_logs": None,
}
_RULES = "jax_cudnn_conv_rules"


def with_params(primitive: Any, **changes: Any) -> Any:
    changed = copy(primitive)
    vars(changed).update(changes, params=primitive.params | changes)
    return changed


def takes_arrays(primitive: Any) -> bool:
    types = [*primitive.in_avals_flat, *primitive.out_avals_flat]
    return all(isinstance(t, jax.core.ShapedArray) for t in types)


def expansion(primitive: Any) -> Any:
    expand = jax.make_jaxpr(lambda *flat: primitive.expand(*primitive.in_tree.unflatten(flat)))
    return expand(*primitive.in_avals_flat)


def with_routed_methods(primitive: Any, rules: Rules) -> Any:
    if _RULES in primitive.params or not takes_arrays(primitive):
        return primitive
    convolves = contents(expansion(primitive)).convolves
    if not (convolves or any(map(callable, primitive.params.values()))):
        return primitive
    changes: dict[str, Any] = {_RULES: rules._replace(convolves=convolves)}
    # From JAX 0.12 on, a custom_vjp runs its backward rule in a method that takes accumulators.
    if callable(bwd := primitive.params.get("bwd")):
        changes["bwd"] = update_wrapper(partial(changes[_RULES].run, bwd, None), bwd)
    routed = with_params(primitive, **changes)
    base: type = type(primitive)
    routed.__class__ = _routed_class(base)
    return routed


@cache
def _routed_class(base: type) -> type:
    methods = {
        name: partialmethod(_run_method, getattr(base, name), first_tangent)
        for name, first_tangent in _METHODS.items()
        if hasattr(base, name)
    }
    return type(base.__name__, (base,), methods)


def _run_method(
    self: Any, method: Callable[..., Any], first_tangent: int | None, *args: Any
) -> Any:
    rules: Rules = self.params[_RULES]
    return rules.run(method.__get__(self), first_tangent, *args)
