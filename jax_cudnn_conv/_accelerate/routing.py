"""Substitutes each layer's equations, in a jaxpr and in all those nested in it."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import jax
from jax import Array
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.extend.core.primitives import conv_general_dilated_p

from .._api import arguments as check
from .._api import general
from .._api.fusion import Applied, Fusion
from .._api.tracing import trace
from .._model.options import current_options
from .dataflow import Dataflow
from .matching import Layer, match_layer

P = ParamSpec("P")
Result = TypeVar("Result")

_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")


def accelerate(fn: Callable[P, Result], implementation: str | None = None) -> Callable[P, Result]:
    """Returns `fn` with every convolution in it run by this package.

    A zero pad before a convolution, and a bias and an activation after it, are fused with it when
    nothing else uses the values between. `fn` is traced on each call, so put `jax.jit` outside.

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
        return _run_routed(implementation, fn, *args, **kwargs)

    return accelerated


def _run_routed(
    implementation: str | None, fn: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    traced = trace(fn, args, kw)
    return traced.run(_substitute(traced.jaxpr, implementation))


class _Deferred(Primitive):
    """Stands for a Python function, which runs when the jaxpr is evaluated.

    So it is traced in the context of the equation that it replaces, such as `shard_map`'s axes.
    """

    multiple_results = True

    def bind(self, *operands: Any, function: Callable[..., Sequence[Array]]) -> Any:
        return function(*operands)


_deferred_p = _Deferred("jax_cudnn_conv_deferred")


def _defer(eqn: JaxprEqn, function: Callable[..., Any], **changes: Any) -> JaxprEqn:
    return eqn.replace(primitive=_deferred_p, params={"function": function}, **changes)


def _bind(eqn: JaxprEqn, *operands: Any, **changes: Any) -> Any:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))


def _is_routable(eqn: JaxprEqn) -> bool:
    return eqn.primitive is conv_general_dilated_p and not _reason_for_lax(eqn)


def _reason_for_lax(eqn: JaxprEqn) -> str | None:
    return general.reason_for_lax(eqn.invars[0].aval, eqn.invars[1].aval, eqn.params)


def _nests_convolutions(eqn: JaxprEqn) -> bool:
    # A Pallas kernel's body is not compiled by XLA, so it cannot hold a custom call.
    return eqn.primitive.name != "pallas_call" and any(
        inner.primitive is conv_general_dilated_p or _nests_convolutions(inner)
        for jaxpr in jaxprs_in_params(eqn.params)
        for inner in jaxpr.eqns
    )


def _substitute(jaxpr: Any, implementation: str | None) -> Any:
    """The result holds deferred equations, so it can only be evaluated."""
    if ClosedJaxpr is not Jaxpr and isinstance(jaxpr, ClosedJaxpr):
        return jaxpr.replace(jaxpr=_substitute(jaxpr.jaxpr, implementation))
    flow = Dataflow(jaxpr)
    eqns = dict(enumerate(jaxpr.eqns))
    for position, eqn in enumerate(jaxpr.eqns):
        if _is_routable(eqn):
            layer = match_layer(flow, position)
            flow.claimed.update(layer.positions)
            for replaced in layer.positions:
                del eqns[replaced]
            operands = [layer.lhs, layer.rhs, *([layer.bias] if layer.bias else [])]
            run = partial(_run_layer, layer, implementation)
            eqns[max(layer.positions)] = _defer(eqn, run, invars=operands, outvars=[layer.result])
        elif eqn.primitive is conv_general_dilated_p and implementation == "cudnn":
            raise ValueError(
                f'implementation="cudnn" cannot run this: {_reason_for_lax(eqn)}. '
                "Pass None to run it in lax."
            )
        elif _nests_convolutions(eqn):
            eqns[position] = _defer(eqn, partial(_run_nested, eqn, implementation))
    return jaxpr.replace(eqns=[eqns[position] for position in sorted(eqns)])


def _run_layer(
    layer: Layer, implementation: str | None, lhs: Array, rhs: Array, bias: Array | None = None
) -> list[Array]:
    after = [Applied(layer.activation)] * (layer.activation != "identity")
    if bias is not None:
        features = layer.params["dimension_numbers"].out_spec[1]
        shape = [bias.size if axis == features else 1 for axis in range(rhs.ndim)]
        after.insert(0, Applied("add", operand=bias.reshape(shape)))
    lhs = lhs.reshape(layer.lhs_shape)
    result = general.run(lhs, rhs, layer.params, Fusion(after=after), implementation)
    for view in layer.views:
        result = _bind(view, result)
    return [result]


def _run_nested(eqn: JaxprEqn, implementation: str | None, *operands: Any) -> Sequence[Array]:
    if eqn.primitive.name == "shard_map":
        return _bind(eqn, *operands, jaxpr=_substitute(eqn.params["jaxpr"], implementation))
    if eqn.primitive.name in _WITH_RULES:
        params = eqn.primitive.get_bind_params(eqn.params)
        params["subfuns"] = tuple(
            linear_util.wrap_init(
                partial(_run_routed, implementation, rule.call_wrapped), debug_info=rule.debug_info
            )
            for rule in params["subfuns"]
        )
        return eqn.primitive.bind(*operands, **params)
    changes = {name: _retraced(value, implementation) for name, value in eqn.params.items()}
    results = _bind(eqn, *operands, **changes)
    return results if eqn.primitive.multiple_results else [results]


# JAX keys its compiled programs by the jaxpr object, so the same one must come back each time.
_retraced_jaxprs: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def _retraced(param: Any, implementation: str | None) -> Any:
    if isinstance(param, tuple) and any(isinstance(item, Jaxpr | ClosedJaxpr) for item in param):
        items = [_retraced(item, implementation) for item in param]
        return getattr(type(param), "_make", tuple)(items)
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param
    versions = _retraced_jaxprs.setdefault(param, {})
    key = (implementation, current_options())
    if key not in versions:
        closed = param if isinstance(param, ClosedJaxpr) else ClosedJaxpr(param, ())
        routed = jaxpr_as_fun(_substitute(closed, implementation))
        new = jax.make_jaxpr(routed)(*closed.in_avals)
        versions[key] = new if closed is param else new.jaxpr
    return versions[key]
