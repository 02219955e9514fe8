"""The public function."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from .._accelerate.capture import Captured
from .._accelerate.equations import contents_of
from .._accelerate.modes import Mode, mode
from .._accelerate.wrapper import routed
from .._primitives.common import GPU_FORMS
from .._runtime import is_nvidia
from .differences import differences
from .report import Comparison, Side
from .timing import samples

_INSIDE_A_TRACE = "compare runs the function, so call it outside jit, grad and vmap"
_NO_GPU = "There is no NVIDIA GPU in use, so both sides ran in lax. This says nothing of a GPU."
_GRAD_INSIDE = (
    "The function takes its own gradient, so less was fused. Wrap the loss inside it, as in "
    "compare(jax.grad(jcc.accelerate(loss)), ...)."
)
_DIRECT = "The function calls this package's convolutions directly. Those ran alike on both sides."


def compare(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `fn(*args, **kwargs)`, compiled, with and without `accelerate`, and measures both.

    The result has each side's step time, first-call time and memory, and the largest differences
    between their results. It prints as a table, and shows as a chart in a notebook.

    If `fn` uses `accelerate` itself, as `jax.grad(accelerate(loss))` does, it is run as written
    and with those calls turned off. `fn` runs many times, and its updates to nnx and Keras
    variables are dropped.
    """
    if not callable(fn):
        raise TypeError(f"compare takes a function, got {fn!r}")
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((args, kwargs))):
        raise TypeError("compare measures real values, so pass arrays and not shapes")
    if isinstance(jnp.zeros(()), jax.core.Tracer):  # This also starts JAX before any clock.
        raise TypeError(_INSIDE_A_TRACE)
    off = Mode(routes=False)
    lax = _Program(off, fn, args, kwargs)
    ours = _Program(Mode(), fn if off.met else routed(None, fn), args, kwargs)
    apart = differences(ours.results(), lax.results())
    # With a queue of calls, XLA's collectives between CPU devices deadlock and end the process.
    runs = [each.run_and_wait if lax.device.platform == "cpu" else each.run for each in (lax, ours)]
    sides = (
        Side(tuple(times), program.first_call, program.memory)
        for program, times in zip((lax, ours), samples(runs))
    )
    eqns = list(_equations(lax.traced.jaxpr.jaxpr, set()))
    notes = {
        _NO_GPU: not is_nvidia(lax.device),
        _GRAD_INSIDE: not off.met and any(map(_is_a_gradient, eqns)),
        _DIRECT: any(eqn.primitive in GPU_FORMS for eqn in eqns),
    }
    return Comparison(
        lax.device.device_kind, next(sides), next(sides), apart, tuple(filter(notes.get, notes))
    )


class _Program:
    def __init__(self, steering: Mode, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        start = time.perf_counter()
        with mode(steering):
            self.traced = Captured(fn, args, kwargs)
            inputs = _on_devices(self.traced.inputs)
            compiled = jax.jit(self.traced.evaluate).lower(*inputs).compile()
        self.run = partial(compiled, *inputs)
        _, marker = self.run_and_wait()
        self.first_call = time.perf_counter() - start
        self.device = min(marker.devices(), key=lambda device: device.id)
        analysis: Any = compiled.memory_analysis()
        self.memory: int = analysis.temp_size_in_bytes

    def run_and_wait(self) -> Any:
        return jax.block_until_ready(self.run())

    def results(self) -> Any:
        return self.traced.results(self.run()[0])


def _on_devices(values: list[Any]) -> list[Any]:
    """Otherwise every call would time a copy from the host."""
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise TypeError(_INSIDE_A_TRACE)
    if any(isinstance(value, jax.Ref) for value in values):
        raise TypeError("compare runs the function many times, so it cannot take or use a Ref")
    return [value if isinstance(value, jax.Array) else jax.device_put(value) for value in values]


def _equations(jaxpr: Jaxpr, seen: set[Jaxpr]) -> Iterator[JaxprEqn]:
    seen.add(jaxpr)
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            if inner not in seen:
                yield from _equations(inner, seen)


def _is_a_gradient(eqn: JaxprEqn) -> bool:
    return contents_of(eqn).convolves and "transpose(" in str(eqn.source_info.name_stack)
