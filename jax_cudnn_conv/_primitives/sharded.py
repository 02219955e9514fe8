"""What a primitive lowers to on GPUs that may share more than the batch, which slices cannot do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

from .._lowering.custom_call import devices_to_share
from .._lowering.lax_steps import by_step
from .._lowering.rewrites import Restatement, run_restated
from .._lowering.rewrites.padding import write_out_borders
from .._lowering.spmd.annotations import shards_only_the_batch
from .._lowering.spmd.partitioner import (
    can_call_back,
    convolve_bound,
    convolve_partitioned,
    with_devices,
)
from .._model.problem import Problem

Function = Callable[..., Sequence[Array]]

LEFT_TO_XLA = "more than the batch may be sharded"
_NO_CALLBACK = f"{LEFT_TO_XLA}, in an export or a shard_map over some of the mesh's axes"

# The others run in their plain form, whose parts XLA partitions one by one.
CONVOLUTIONS: set[Primitive] = set()


class Form(NamedTuple):
    """What ran in a primitive's place, on operands of these types."""

    function: Function
    types: Sequence[jax.ShapeDtypeStruct]
    devices: int


Forms = dict[Any, Form]  # By `key_of`.
_recorded: ContextVar[Forms | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[Forms]:
    """Collects the forms of the programs that are lowered and compiled inside the block."""
    forms: Forms = {}
    token = _recorded.set(forms)
    try:
        yield forms
    finally:
        _recorded.reset(token)


def key_of(primitive: Primitive, params: dict[str, Any], operands: Sequence[Any]) -> Any:
    return primitive, frozenset(params.items()), tuple(x.shape for x in operands)


def sharded_form(
    ctx: mlir.LoweringRuleContext, primitive: Primitive, params: dict[str, Any], plain: Function
) -> tuple[Function, mlir.LoweringRuleContext] | None:
    """A function and the context to lower it in, or None where the GPU form serves."""
    devices = devices_to_share(ctx)
    shardy = getattr(jax.config, "jax_use_shardy_partitioner", True)
    if devices == 1 or not shardy or shards_only_the_batch(ctx, devices):
        return None
    forms, key = _recorded.get(), key_of(primitive, params, ctx.avals_in)

    def run(function: Function, devices: int, *operands: Array, **params: Any) -> Sequence[Array]:
        if forms is not None:
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
            forms[key] = Form(partial(function, **params), types, devices)
        return function(*operands, **params)

    if primitive not in CONVOLUTIONS:
        in_lax = {"implementation": "xla"} if "implementation" in params else {}
        return partial(run, plain, devices, **params | in_lax), ctx
    problem: Problem = params["problem"]
    if problem.lax_reason or problem.geometry.empty:
        return None
    if restatement := write_out_borders(problem):
        # XLA partitions the pad as it would the user's own.
        return partial(run, partial(_restated, primitive, problem, restatement), devices), ctx
    if can_call_back(ctx):
        form = partial(convolve_partitioned, partial(run, primitive.bind, 1), problem=problem)
        # A program from the persistent cache would never call back.
        unique = form if forms is None else set_xla_metadata(recording=uuid4().hex)(form)
        return unique, with_devices(ctx)
    if problem.implementation == "cudnn":
        return None
    declined = problem.but(implementation="xla", declined=_NO_CALLBACK)
    return partial(run, primitive.bind, devices, problem=declined), ctx


def _restated(
    primitive: Primitive,
    problem: Problem,
    restatement: Restatement,
    a: Array,
    b: Array,
    *of_steps: Array,
) -> list[Array]:
    operands, convolve = (
        by_step(problem.epilogue, of_steps),
        partial(convolve_bound, primitive.bind),
    )
    return run_restated(problem, restatement, a, b, operands, convolve)
