"""The XLA custom call. Its operands and results all have a leading axis of independent slices."""

import json
from collections.abc import Mapping, Sequence
from math import gcd, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from .._model.dtypes import VECTOR_BYTES
from .._model.geometry import ceil_div
from .._model.steps import Steps
from .._runtime import FORMAT_VERSION, TARGETS, compile_ahead, require_native_on_gpu

NORM_OPS = ("norm", "norm_backward")

# Bound only while another primitive is lowered, so it needs no derivatives.
custom_call_p = Primitive("jax_cudnn_conv_custom_call")
custom_call_p.multiple_results = True


def custom_call(
    description: dict[str, Any],
    inputs: Mapping[str, Array],
    outputs: Mapping[str, ShapeDtypeStruct],
) -> dict[str, Array]:
    """`description` holds the fields of cuda/problem/problem.h. Buffers go by their role, and the
    types of the outputs are those of one slice."""
    fields: dict[str, Any] = description | {
        "version": FORMAT_VERSION,
        "inputs": [(role, array.dtype.name) for role, array in inputs.items()],
        "outputs": [(role, output.dtype.name) for role, output in outputs.items()],
    }
    return dict(zip(outputs, _bind(fields, list(inputs.values()), tuple(outputs.values()))))


def _bind(fields: dict[str, Any], inputs: Sequence[Array], types: Sequence[Any]) -> list[Array]:
    if len(inputs[0]) > 1:
        elements = gcd(*(x.size // len(x) for x in inputs), *(y.size for y in types))
        alignment = gcd(VECTOR_BYTES, elements * jnp.dtype(fields["dtype"]).itemsize)
        fields = fields | {"alignment": alignment}
    given = {k: v for k, v in fields.items() if v is not False and v not in ("", None, [])}
    problem = json.dumps(given, sort_keys=True, separators=(",", ":"))
    return custom_call_p.bind(*inputs, problem=problem, types=types)


def describe_steps(steps: Steps) -> list[dict[str, Any]]:
    fields = ("kind", "constant", "extent", "pulls_back", "at_output")
    return [{name: getattr(step, name) for name in fields if getattr(step, name)} for step in steps]


def gradient_role(operand_role: str) -> str:
    return operand_role.replace("operand", "gradient")


@custom_call_p.def_abstract_eval
def _abstract_eval(*operands: ShapedArray, problem: str, types: Sequence[Any]) -> list[Any]:
    return [ShapedArray((operands[0].shape[0], *t.shape), t.dtype) for t in types]


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Sequence[Any], problem: str, types: Any
) -> Any:
    """The mapped axis becomes the minor part of the slices, so that a sharded batch stays major."""
    size = axis_data.size
    inputs = [
        jnp.repeat(x, size, 0) if axis is None else jax.lax.collapse(jnp.moveaxis(x, axis, 1), 0, 2)
        for x, axis in zip(operands, axes)
    ]
    results = _bind(json.loads(problem), inputs, types)
    return [y.reshape(-1, size, *y.shape[1:]) for y in results], [1] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, problem: str, types: Any) -> Any:
    require_native_on_gpu()
    if not ctx.module_context.lowering_parameters.for_export:
        compile_ahead(problem)
    fields, slices = json.loads(problem), ctx.avals_in[0].shape[0]  # type: ignore[attr-defined]
    # A device's slices run one after another, and pool their shares of one workspace.
    share = ceil_div(max(fields["workspace"], 1), ceil_div(slices, devices_to_share(ctx)))
    ctx = ctx.replace(avals_out=[*ctx.avals_out, ShapedArray((slices, share), jnp.dtype("uint8"))])
    attributes = {}
    if devices_to_share(ctx) > 1:
        attributes = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(_sharding_rule(ctx)),
        }
    # A new target would be missing from the lists that users have written for their exports.
    target = TARGETS["bias_grad" if fields["op"] in NORM_OPS else fields["op"]]
    lower = jax.ffi.ffi_lowering(target, extra_attributes=attributes)
    roles = [role for role, _ in fields["inputs"]]
    buffers = [
        value if "y" in roles and _is_kept(role, aval) else _whole_buffer(value)
        for role, aval, value in zip(roles, ctx.avals_in, operands)
    ]
    return list(map(_whole_buffer, lower(ctx, *buffers, problem=problem)[:-1]))


def _is_kept(role: str, aval: Any) -> bool:
    """Whether a call for gradients may read it in place, from the values that a scan has stacked.
    Any slice of pixels that fill whole vectors is aligned."""
    return role in ("x", "saved") and aval.shape[-1] * aval.dtype.itemsize % VECTOR_BYTES == 0


def _whole_buffer(value: Any) -> Any:
    """Otherwise XLA passes a slice of a larger array in place, as of a flat vector of parameters,
    at an address that our kernels cannot load vectors from."""
    return stablehlo.optimization_barrier([value])


batching.fancy_primitive_batchers[custom_call_p] = _batch
mlir.register_lowering(custom_call_p, _lower)


def devices_to_share(ctx: mlir.LoweringRuleContext) -> int:
    """The devices that XLA may spread an operation over: those not already inside `shard_map`."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return prod(n for axis, n in context.mesh.shape.items() if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def _sharding_rule(ctx: mlir.LoweringRuleContext) -> str:
    """Tells Shardy that the leading axes go together and that no other axis can be split."""
    sizes = [ctx.avals_in[0].shape[0]]  # type: ignore[attr-defined]

    def factor(index: int) -> str:
        letters = "ijklmnopqrstuvwxyz"
        return letters[index] if index < len(letters) else f"z_{index - len(letters) + 1}"

    def mapping(avals: Sequence[Any]) -> str:
        arrays = []
        for aval in avals:
            own = range(len(sizes), len(sizes) + aval.ndim - 1)
            sizes.extend(aval.shape[1:])
            arrays.append(f"[{', '.join(map(factor, (0, *own)))}]")
        return f"({', '.join(arrays)})"

    signature = f"{mapping(ctx.avals_in)}->{mapping(ctx.avals_out)}"
    factors = ", ".join(f"{factor(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(1, len(sizes))))
    return f"#sdy.op_sharding_rule<{signature} {{{factors}}} need_replication={{{whole}}}, custom>"
