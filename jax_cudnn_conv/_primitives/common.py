"""What the primitives share: eager calls, lowering by platform, and rules made from plain JAX."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import PartitionSpec

from .. import _runtime
from .._lowering.custom_call import devices_to_share
from .._model.architectures import Architecture
from .._model.geometry import Shape
from .._progress import show_progress
from .sharded import sharded_form

Function = Callable[..., Sequence[Array]]
Axes = Sequence[int | None]
Names = tuple[str, ...]

DOT = "_dot"  # After an operand's name, it names its tangent.

NEEDS_GPU = (
    'implementation="cudnn" needs an NVIDIA GPU, and this is not being compiled for one. '
    'Pass None or "xla" to run in lax.'
)

# For each primitive, what it lowers to. The GPU form also takes `devices`.
GPU_FORMS: dict[Primitive, Function] = {}
OTHER_FORMS: dict[Primitive, Function] = {}


def new_primitive(name: str, *, on_gpu: Function, elsewhere: Function) -> Primitive:
    primitive = Primitive(f"jax_cudnn_conv_{name}")
    primitive.multiple_results = True

    @lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Function:
        return jax.jit(partial(primitive.bind, **params))

    def run_eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(run_eagerly)
    GPU_FORMS[primitive], OTHER_FORMS[primitive] = on_gpu, elsewhere
    mlir.register_lowering(primitive, partial(lower_through, elsewhere))
    mlir.register_lowering(primitive, gpu_lowering(primitive), platform="cuda")
    return primitive


def keeping_64_bits(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A rule may run after the `jax.enable_x64` block in which its primitive was bound."""

    @wraps(rule)
    def run(*args: Any, **params: Any) -> Any:
        leaves = jax.tree.leaves(args, is_leaf=lambda x: is_zero(x) or ad.is_undefined_primal(x))
        dtypes = [getattr(getattr(x, "aval", x), "dtype", None) for x in leaves]
        narrowed = any(
            isinstance(dtype, np.dtype) and jax.dtypes.canonicalize_dtype(dtype) != dtype
            for dtype in dtypes
        )
        with jax.enable_x64() if narrowed else nullcontext():
            return rule(*args, **params)

    return run


def lower_through(function: Function, ctx: Any, *operands: Any, **params: Any) -> Any:
    # How values vary inside shard_map no longer matters here, and would need casts at every step.
    def plain(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
    lower = partial(mlir.lower_fun(function, multiple_results=True), ctx, *operands, **params)
    return keeping_64_bits(lambda _: lower())([*ctx.avals_in, *ctx.avals_out])


def gpu_form(
    primitive: Primitive, params: dict[str, Any], devices: int, architecture: Architecture
) -> Function:
    if "problem" in params:
        problem = params["problem"].but(architecture=architecture)
        if problem.implementation == "cudnn" and problem.lax_reason:
            raise ValueError(
                f'implementation="cudnn" cannot run this: {problem.lax_reason}. '
                'Pass None or "xla" to run in lax.'
            )
        params = params | {"problem": problem}
    elif not architecture.runs_kernels:
        return partial(OTHER_FORMS[primitive], **params)
    return partial(GPU_FORMS[primitive], devices=devices, **params)


def gpu_lowering(primitive: Primitive) -> Callable[..., Any]:
    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        show_progress()
        if sharded := sharded_form(ctx, primitive, params, OTHER_FORMS[primitive]):
            return lower_through(*sharded, *operands)
        exported = ctx.module_context.lowering_parameters.for_export
        row = _runtime.architecture(jax.local_devices()[0], exported)
        return lower_through(
            gpu_form(primitive, params, devices_to_share(ctx), row), ctx, *operands
        )

    return lower


def shaped(like: ShapedArray, shape: Shape, dtype: Any) -> ShapedArray:
    """A result's type: on the mesh of `like`, and varying over the same `shard_map` axes."""
    sharding = like.sharding.update(spec=PartitionSpec())
    return like.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def jvp_through(
    function: Function, primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Array], Sequence[Array]]:
    """A JVP rule from an equivalent function, which never sees the zero tangents."""
    moving = [i for i, tangent in enumerate(tangents) if not is_zero(tangent)]

    def of_moving(*values: Array) -> Sequence[Array]:
        chosen = dict(zip(moving, values))
        return function(*(chosen.get(i, primal) for i, primal in enumerate(primals)), **params)

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def transpose_through(
    function: Function, cotangents: Sequence[Any], operands: Sequence[Any], **params: Any
) -> list[Any]:
    """A transpose rule from an equivalent function."""
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]

    def of_linear(*values: Array) -> Sequence[Array]:
        return function(*(dict(enumerate(operands)) | dict(zip(linear, values))).values(), **params)

    zeros = [ad.instantiate_zeros(ad.Zero(operands[i].aval)) for i in linear]
    found = jax.linear_transpose(of_linear, *zeros)(list(map(ad.instantiate_zeros, cotangents)))
    return list(map(dict(zip(linear, found)).get, range(len(operands))))


class Unmapped(NamedTuple):
    value: Array


def define_batching(primitive: Primitive, rule: Callable[..., Sequence[Array | Unmapped]]) -> None:
    """`rule(size, operands, axes, **params)` gives results that are mapped along axis 0, unless
    they are `Unmapped`."""

    def batch(axis_data: Any, operands: Sequence[Array], axes: Axes, **params: Any) -> Any:
        if all(axis is None for axis in axes):
            results = primitive.bind(*operands, **params)
            return results, [None] * len(results)
        results = rule(axis_data.size, operands, axes, **params)
        return jax.tree.leaves(results), [None if isinstance(y, Unmapped) else 0 for y in results]

    batching.fancy_primitive_batchers[primitive] = keeping_64_bits(batch)


def define_derivatives(
    primitive: Primitive, jvp: Callable[..., Any], transpose: Callable[..., Any]
) -> None:
    ad.primitive_jvps[primitive] = keeping_64_bits(jvp)
    ad.primitive_transposes[primitive] = keeping_64_bits(transpose)


def checkable(results: Sequence[Array]) -> list[Array]:
    """checkify looks for NaN only in the results of lax's primitives. Unused, these are dropped."""
    for result in results:
        lax.add(result, result)
    return list(results)


def define_pruning(
    primitive: Primitive, rule: Callable[[Sequence[bool], JaxprEqn], JaxprEqn]
) -> None:
    """`rule(used, eqn)` gives the equation without the results that it can do without."""

    def prune(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        eqn = rest[-1]  # From JAX 0.12 on, the live references come before it.
        if not any(used):
            return [False] * len(eqn.invars), None
        pruned = rule(used, eqn)
        return [any(atom is kept for kept in pruned.invars) for atom in eqn.invars], pruned

    partial_eval.dce_rules[primitive] = prune


def with_only(eqn: JaxprEqn, used: Sequence[bool], names: Names, wanted: Names) -> JaxprEqn:
    """For a primitive whose operands and results go by the parameters `names` and `wanted`."""
    named = dict(zip(eqn.params["names"], eqn.invars))
    return eqn.replace(
        invars=[named[name] for name in names],
        outvars=[var for var, use in zip(eqn.outvars, used) if use],
        params=eqn.params | {"names": names, "wanted": wanted},
    )
