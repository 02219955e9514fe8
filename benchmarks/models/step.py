"""A network's step, as a training loop runs it: loss, gradients and update, with donation."""

from typing import Any, NamedTuple

import jax
import optax  # type: ignore[import-untyped]
from jax import Array

import jax_cudnn_conv as jcc

from ..networks.workload import Workload


class Carry(NamedTuple):
    """What a step consumes and gives back."""

    params: Any
    state: Any
    optimizer_state: Any


def argument_types(workload: Workload) -> tuple[Carry, Any]:
    def arguments() -> tuple[Carry, Any]:
        params, state = workload.init(jax.random.key(0))
        optimizer_state = workload.optimizer.init(params) if workload.optimizer else ()
        return Carry(params, state, optimizer_state), workload.data(jax.random.key(0))

    return jax.eval_shape(arguments)


def jitted_step(workload: Workload, accelerated: bool) -> Any:
    """From a carry and a batch to the next carry and the loss or, for inference, the output."""
    loss = jcc.accelerate(workload.loss) if accelerated else workload.loss

    def step(carry: Carry, batch: Any) -> tuple[Carry, Array]:
        if workload.optimizer is None:
            return carry, loss(carry.params, carry.state, batch)[1]
        (value, state), gradients = workload.value_and_grad(loss)(carry.params, carry.state, batch)
        updates, optimizer_state = workload.optimizer.update(
            gradients, carry.optimizer_state, carry.params
        )
        return Carry(optax.apply_updates(carry.params, updates), state, optimizer_state), value

    return jax.jit(step, donate_argnums=0)


def first_gradients(carry: Carry) -> Any:
    """A multiple of the gradients, from the carry after one step: momentum starts at zero.

    So the program that is checked is the one that is timed, with no further results.
    """
    moments = carry.optimizer_state[0]
    return moments.mu if hasattr(moments, "mu") else moments.trace
