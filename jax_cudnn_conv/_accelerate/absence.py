"""Warns of a function in which `accelerate` has nothing to do."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from .._primitives.common import GPU_FORMS
from .capture import keras_on_jax
from .equations import WITH_RULES, contents, is_primitive_object, jaxprs_in, opened, rule_source
from .objects import expansion, takes_arrays

_JAX = jax.__file__.removesuffix("__init__.py")
_warned: set[tuple[str, str, int]] = set()


def warn_if_no_convolution(fn: Callable[..., Any], jaxpr: Any) -> None:
    """Once for each definition, though a training loop may wrap it anew at every step."""
    if _may_convolve(jaxpr, set()) or (definition := _definition(fn)) in _warned:
        return
    name, file, line = definition
    advice = "Wrap a function that calls the model, such as the loss of its parameters."
    if keras_on_jax():
        advice += " In Keras, wrap the model and not the loss: `model = jcc.accelerate(model)`."
    message = f"jax_cudnn_conv: accelerate found no convolution in {name}. {advice}"
    warnings.warn_explicit(message, UserWarning, file, line)
    _warned.add(definition)


def _definition(fn: Any) -> tuple[str, str, int]:
    fn = inspect.unwrap(fn)
    if isinstance(fn, partial):
        return _definition(fn.func)
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    code = getattr(fn, "__code__", None)
    return (name, code.co_filename, code.co_firstlineno) if code else (name, "<unknown>", 0)


def _may_convolve(jaxpr: Any, seen: set[Any]) -> bool:
    """This package's convolutions count too, as an inner `accelerate` leaves them."""
    if contents(jaxpr).convolves:
        return True
    seen.add(jaxpr)
    for eqn in opened(jaxpr).eqns:
        params = tuple(eqn.params.values())
        objects = list(filter(is_primitive_object, params))
        if eqn.primitive in GPU_FORMS or _has_hidden_rules(eqn, objects):
            return True
        nested = [*jaxprs_in(params), *map(expansion, filter(takes_arrays, objects))]
        if any(inner not in seen and _may_convolve(inner, seen) for inner in nested):
            return True
    return False


def _has_hidden_rules(eqn: JaxprEqn, objects: list[Any]) -> bool:
    """A derivative rule shows what it holds only when it runs. Those of `jax.nn` hold none."""
    if eqn.primitive.name == "custom_jvp_call":
        return not rule_source(eqn).partition(" at ")[2].startswith(_JAX)
    rules = (param for each in objects for param in each.params.values() if callable(param))
    return eqn.primitive.name in WITH_RULES or any(rules)
