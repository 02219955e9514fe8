"""Finds traced values that a function left behind in Python objects, where they are of no use."""

import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

from .equations import is_staging

# An argument may lead to a whole data set. What is nearest is searched first.
_MAX_OBJECTS = 50_000
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, CellType, MethodType, partial)


class Watched:
    """A function that is about to be traced."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._trace = weakref.ref(find_top_trace(()))
        return self._fn(*args, **kwargs)

    def check(self, arguments: Any, other_results: Iterable[Any]) -> None:
        """`other_results` are the leaves of its results that are not arrays."""
        if (trace := self._trace()) is None:
            return
        if holder := _holder(trace, other_results):
            raise TypeError(
                f"the function returns arrays inside a {holder}, which is not a pytree. Register "
                "its type, as jax.tree_util.register_dataclass does, or return the arrays."
            )
        # Libraries keep what they will read later in thread-local state. Under jit, whatever else
        # a function stores would have been a tracer without us too, and JAX reports its use.
        roots = _thread_locals(len(sys.modules))
        if not is_staging():
            roots = [self._fn, arguments, *_named_globals(self._fn), *roots]
        if holder := _holder(trace, roots):
            raise ValueError(
                f"the function has a side effect: it stores an array in a {holder}, and that "
                "would leak a tracer. Return the array instead. In Flax linen or Haiku, wrap the "
                "model's `apply` or the loss that calls it, not a method that makes or updates "
                "variables."
            )


def _holder(trace: Any, roots: Iterable[Any]) -> str | None:
    """The type of a root through which a tracer of `trace` can be reached."""
    waiting = deque((root, root) for root in roots)
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MAX_OBJECTS:
        item, holder = waiting.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if issubclass(type(item), jax.core.Tracer):
            if any(part is trace for part in gc.get_referents(item)):
                return "Ref" if isinstance(holder, jax.Ref) else type(holder).__name__
        else:
            # These would tell a user nothing, unlike the object that they hold.
            holder = item if type(holder) in (tuple, FunctionType, CellType) else holder
            waiting.extend((part, holder) for part in _parts(item)[:_MAX_OBJECTS])
    return None


def _parts(item: Any) -> list[Any]:
    """JAX's own objects are not opened, since its caches and jaxprs keep tracers harmlessly."""
    kind = type(item)
    if kind is FunctionType:
        return [*(item.__closure__ or ()), item.__defaults__]
    if kind is np.ndarray:
        return list(item.flat) if item.dtype == object else []
    library = str(kind.__module__).partition(".")[0]
    if issubclass(kind, _CONTAINERS) or not (
        library in ("builtins", "functools", "jax", "jaxlib") or issubclass(kind, type | ModuleType)
    ):
        return gc.get_referents(item)
    return []


def _named_globals(fn: Any) -> list[Any]:
    with suppress(AttributeError):
        return [fn.__globals__.get(name) for name in fn.__code__.co_names]
    return []


@lru_cache(maxsize=1)
def _thread_locals(module_count: int) -> list[Any]:
    """Those that modules define. They are looked for again after an import."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    values = (value for module in modules for value in list(vars(module).values()))
    return [value for value in values if issubclass(type(value), threading.local)]
