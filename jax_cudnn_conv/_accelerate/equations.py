"""What an equation is, and what the jaxprs nested in it hold."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var
from jax.extend.core.primitives import conv_general_dilated_p
from jax.sharding import PartitionSpec

from .._model.geometry import Shape

CAST = "convert_element_type"
# These change no value, only where it is kept or how it is typed inside `shard_map`.
RETYPINGS = ("copy", "pvary", "pcast")
WITH_RULES = ("custom_jvp_call", "custom_vjp_call")

# By position, what stands in place of an equation.
Changes = dict[int, list[JaxprEqn]]

# The kind of step that each of these primitives can be.
AFFINE_KINDS = {"add": "add", "sub": "add", "mul": "scale", "div": "scale"}

_ELEMENTWISE = {
    *(CAST, *RETYPINGS, "select_n", "clamp", "eq", "ne", "ge", "gt", "le", "lt", "is_finite"),
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "floor", "ceil", "round"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "and", "or", "not"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
    *("asinh", "acosh", "atanh"),
}
_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin")
# Their bodies are not compiled by XLA, so they cannot hold a custom call.
_KERNELS = ("pallas_call", "core_map", "mpmd_map")


def shape_of(atom: Any) -> Shape:
    return atom.aval.shape


def dtype_of(atom: Any) -> jnp.dtype:
    return atom.aval.dtype


def has_static_shape(atom: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape_of(atom)))


def is_on_explicit_mesh(eqn: JaxprEqn, atoms: Iterable[Any]) -> bool:
    meshes = [jax.sharding.get_abstract_mesh(), *(atom.aval.sharding.mesh for atom in atoms)]
    with eqn.ctx.manager:
        meshes.append(jax.sharding.get_abstract_mesh())
    return any(mesh.explicit_axes for mesh in meshes)


def is_placed_alike(a: Any, b: Any) -> bool:
    """Whether their types differ in no more than the dtype."""
    return a.aval.update(dtype=b.aval.dtype, weak_type=b.aval.weak_type) == b.aval


def is_broadcast(eqn: JaxprEqn) -> bool:
    """One that permutes axes does not count: JAX's own derivative of it does not permute them."""
    if eqn.primitive.name != "broadcast_in_dim":
        return eqn.primitive.name == "tile"
    axes = list(eqn.params["broadcast_dimensions"])
    return axes == sorted(axes)


def is_view(eqn: JaxprEqn) -> bool:
    """Whether the result has each of the operand's elements once."""
    if is_broadcast(eqn):
        return prod(shape_of(eqn.invars[0])) == prod(shape_of(eqn.outvars[0]))
    return eqn.primitive.name in ("reshape", "squeeze", "transpose")


def is_elementwise(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "custom_jvp_call":
        return len(eqn.outvars) == 1 and contents(eqn.params["call_jaxpr"]).light
    return eqn.primitive.name in _ELEMENTWISE


def is_reduction(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _REDUCTIONS


class Dense(NamedTuple):
    """A product of an array of three axes or more with a matrix, on either side."""

    data: Any
    weights: Any
    channel_axis: int
    weights_axis: int  # The one that meets it.
    order: Shape  # The data's axes as they lie in the result, with the features for the channels.

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Dense | None":
        if eqn.primitive.name != "dot_general":
            return None
        contracted, (batch, _) = eqn.params["dimension_numbers"]
        ranks = [len(shape_of(atom)) for atom in eqn.invars]
        if batch or len(contracted[0]) != 1 or min(ranks) != 2 or max(ranks) < 3:
            return None
        side = ranks.index(max(ranks))
        (channels,), (meeting,) = contracted[side], contracted[1 - side]
        free = [axis for axis in range(max(ranks)) if axis != channels]
        order = (channels, *free) if side else (*free, channels)
        return cls(eqn.invars[side], eqn.invars[1 - side], channels, meeting, order)


def rule_source(eqn: JaxprEqn) -> str:
    """Where the function of a call with custom rules is defined."""
    return opened(eqn.params["call_jaxpr"]).debug_info.func_src_info


def bind(eqn: JaxprEqn, *operands: Any, **changes: Any) -> Any:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))


def allowing(dtype: jnp.dtype) -> AbstractContextManager[Any]:
    """An equation may come from a block of `jax.enable_x64` that has ended."""
    return jax.enable_x64(True) if dtype == jnp.float64 else nullcontext()


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, rather than run one by one."""
    return isinstance(lax.iota(jnp.int32, 0), jax.core.Tracer)


class _Deferred(Primitive):
    """Stands for a Python function, which runs when the jaxpr is evaluated.

    So it is traced in the context of the equation that it replaces, such as `shard_map`'s axes.
    """

    multiple_results = True

    def bind(self, *operands: Any, function: Any) -> Any:
        return function(*operands)


_deferred_p = _Deferred("jax_cudnn_conv_deferred")


def var_like(var: Any, shape: Shape, dtype: Any) -> Var:
    """On the same mesh, which has no Explicit axes, and varying as it does."""
    whole = var.aval.sharding.update(spec=PartitionSpec())
    return Var(var.aval.update(shape=shape, dtype=dtype, sharding=whole))


def defer(eqn: JaxprEqn, function: Any, **changes: Any) -> JaxprEqn:
    return eqn.replace(primitive=_deferred_p, params={"function": function}, **changes)


def opened(jaxpr: Any) -> Jaxpr:
    """Before JAX 0.11, a jaxpr with its constants is another type."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def jaxprs_in(param: Any) -> Iterator[Any]:
    if isinstance(param, Jaxpr | ClosedJaxpr):
        yield param
    elif isinstance(param, tuple | list):
        for item in param:
            yield from jaxprs_in(item)
    elif is_primitive_object(param):
        yield from jaxprs_in(tuple(nested_params(param).values()))


def is_primitive_object(param: Any) -> bool:
    """As `jax.experimental.hijax` defines them, under a name that changes between releases."""
    return hasattr(type(param), "expand") and hasattr(param, "in_avals_flat")


def nested_params(primitive: Any) -> dict[str, Any]:
    """What a primitive object only wraps: a `checkpoint`'s jaxpr, or a `vmap`'s object."""
    return {
        name: value
        for name, value in primitive.params.items()
        if is_primitive_object(value)
        or (name == "jaxpr" and isinstance(value, Jaxpr | ClosedJaxpr))
    }


class Contents(NamedTuple):
    size: int  # In equations, with a nested jaxpr counted at each use.
    convolves: bool
    light: bool  # It has only elementwise work, views and pads.
    rule_sources: frozenset[str]  # Of its calls with custom rules, and its primitive objects.


_contents: WeakKeyDictionary[Any, Contents] = WeakKeyDictionary()


def contents(jaxpr: Any) -> Contents:
    if jaxpr not in _contents:
        _contents[jaxpr] = _together(list(map(contents_of, opened(jaxpr).eqns)))
    return _contents[jaxpr]


def contents_of(eqn: JaxprEqn) -> Contents:
    name = eqn.primitive.name
    sources = [type(param).__name__ for param in eqn.params.values() if is_primitive_object(param)]
    own = Contents(
        size=1,
        convolves=eqn.primitive is conv_general_dilated_p,
        light=name in _ELEMENTWISE
        or name in ("jit", "custom_jvp_call", "broadcast_in_dim", "tile", "pad")
        or is_view(eqn),
        rule_sources=frozenset([rule_source(eqn)] if name in WITH_RULES else sources),
    )
    nested = () if name in _KERNELS else jaxprs_in(tuple(eqn.params.values()))
    return _together([own, *map(contents, nested)])


def _together(parts: list[Contents]) -> Contents:
    return Contents(
        sum(part.size for part in parts),
        any(part.convolves for part in parts),
        all(part.light for part in parts),
        frozenset().union(*(part.rule_sources for part in parts)),
    )
