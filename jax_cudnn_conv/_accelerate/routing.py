"""Substitutes each layer's equations, in a jaxpr and in all those nested in it."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun
from jax.extend.core.primitives import conv_general_dilated_p

from .._api import general
from .._model.options import current_options
from .channel_norms import replace_channel_norms
from .dataflow import Dataflow
from .dense import match_dense
from .epilogue import take_epilogue
from .equations import (
    WITH_RULES,
    Changes,
    allowing,
    bind,
    contents,
    contents_of,
    defer,
    has_static_shape,
    is_primitive_object,
    is_staging,
    jaxprs_in,
    nested_params,
    opened,
    shape_of,
)
from .frames import frames_of
from .gates import join_gated_pairs, take_gate
from .inlining import Span, can_open, close_jits, open_jits
from .integers import IN_LAX, has_integer_engines
from .layer import Layer
from .links import Links
from .norms import replace_norms
from .notes import noted
from .objects import with_params, with_routed_methods
from .pools import replace_pools
from .prologue import take_concatenation, take_input_activation, take_padding
from .rules import Rules, bind_with_rules
from .running_sums import cut_running_sums
from .shuffles import take_shuffle
from .templates import known_rule_sources
from .upsampling import take_upsampling
from .weights import take_weights


def substitute(
    implementation: str | None, jaxpr: Any, tangents: int = 0, bare: bool = False
) -> Any:
    """The result holds deferred equations, so it can only be evaluated.

    It can be transposed in its last `tangents` inputs, if `jaxpr` can. Where it is not known
    which inputs are tangents, `bare` fuses nothing, so that no call mixes them with the primals.
    """
    closed, jaxpr = jaxpr, opened(jaxpr)
    spans = [Span(eqn, [eqn]) for eqn in jaxpr.eqns]
    if contents(jaxpr).convolves:
        spans = open_jits(jaxpr, is_staging())
    eqns = [eqn for span in spans for eqn in span.eqns]
    flow = Dataflow(closed, eqns, tangents)
    frames = {} if bare or implementation == "xla" else frames_of(flow)
    changes: Changes = {}
    layers: list[Layer] = []
    for position, eqn in enumerate(eqns):
        layer = None
        if eqn.primitive is not conv_general_dilated_p:
            if _may_convolve(eqn):
                mixed = bare or any(map(flow.is_tangent, eqn.invars))
                changes[position] = [defer(eqn, partial(_run_nested, eqn, implementation, mixed))]
            layer = match_dense(flow, frames, position)
        elif not (reason := _reason_for_lax(eqn)):
            layer = Layer.of(eqn, position) if bare else _match_layer(flow, position)
        elif implementation == "cudnn":
            raise ValueError(
                f'implementation="cudnn" cannot run this: {reason}. Pass None to run it in lax.'
            )
        if layer:
            layers.append(layer)
            flow.claimed.update(layer.positions)
            # Its inputs may lie behind equations that stay free, which no later layer may swallow.
            flow.add_reader(max(layer.positions), layer.inputs)
    linked = layers if implementation is None and not bare else []
    changes |= join_gated_pairs(flow, linked)
    links = Links(flow, linked)
    changes |= replace_channel_norms(flow, frames)
    changes |= replace_norms(flow, frames, links) | replace_pools(flow, frames)
    links.hand_on_derivatives()
    changes |= cut_running_sums(flow, linked, changes)
    for layer in layers:
        run = noted(partial(_run_layer, layer, implementation), flow, layer)
        new = defer(flow.eqns[layer.anchor], run, invars=layer.inputs, outvars=layer.outputs)
        changes |= {position: changes.get(position, []) for position in layer.positions}
        changes[max(layer.positions)].append(new)
    routed = jaxpr.replace(eqns=close_jits(spans, changes | flow.stranded(changes), jaxpr.outvars))
    return routed if closed is jaxpr else closed.replace(jaxpr=routed)


def _reason_for_lax(eqn: JaxprEqn) -> str | None:
    if not all(map(has_static_shape, [*eqn.invars, *eqn.outvars])):
        return "its shape is symbolic"
    return general.reason_for_lax(eqn.invars[0].aval, eqn.invars[1].aval, eqn.params)


def _may_convolve(eqn: JaxprEqn) -> bool:
    """A custom rule shows what it holds only when it runs."""
    held = contents_of(eqn)
    return held.convolves or bool(held.rule_sources and held.rule_sources - known_rule_sources())


def _match_layer(flow: Dataflow, position: int) -> Layer:
    eqn = flow.eqns[position]
    layer, flow.anchor = Layer.of(eqn, position), position
    lhs, rhs = eqn.invars
    empty = any(0 in shape_of(atom) for atom in (lhs, rhs, layer.result))
    floating = jnp.issubdtype(layer.dtype, jnp.floating)
    if floating and not (empty or general.is_weight_gradient(lhs.aval, rhs.aval, eqn.params)):
        take_padding(flow, layer)
        if take_upsampling(flow, layer):
            take_input_activation(flow, layer)
            take_concatenation(flow, layer)
        take_weights(flow, layer)
        flow.claimed.update(layer.positions)
        take_epilogue(flow, layer)
        take_gate(flow, layer)
        take_shuffle(flow, layer)
    elif has_integer_engines(flow, layer):
        layer.params["declined"] = IN_LAX
    return layer


def _run_layer(layer: Layer, implementation: str | None, *inputs: Array) -> list[Array]:
    with allowing(layer.dtype):
        return layer.run(implementation, *inputs)


def _run_nested(
    eqn: JaxprEqn, implementation: str | None, bare: bool, *operands: Any
) -> Sequence[Array]:
    if eqn.primitive.name in WITH_RULES:
        return bind_with_rules(eqn, Rules(substitute, implementation, current_options()), *operands)
    if eqn.primitive.name == "shard_map":
        # The body is matched only once its axes are in scope.
        body = eqn.params["jaxpr"]
        run = partial(_run_substituted, implementation, bare, body)
        results = [Var(atom.aval) for atom in body.outvars]
        call = defer(body.eqns[0], run, invars=list(body.invars), outvars=results)
        return bind(eqn, *operands, jaxpr=body.replace(eqns=[call], outvars=results))
    changes = {name: _retraced(value, implementation, bare) for name, value in eqn.params.items()}
    results = bind(eqn, *operands, **changes)
    return results if eqn.primitive.multiple_results else [results]


def _closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def _run_substituted(
    implementation: str | None, bare: bool, jaxpr: Any, *operands: Any
) -> list[Array]:
    return jaxpr_as_fun(substitute(implementation, _closed(jaxpr), bare=bare))(*operands)


# JAX keys its compiled programs by the jaxpr object, so the same one must come back each time.
_retraced_jaxprs: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def _retraced(param: Any, implementation: str | None, bare: bool) -> Any:
    if is_primitive_object(param):
        if nested := nested_params(param):
            changes = {
                name: _retraced(value, implementation, bare) for name, value in nested.items()
            }
            return with_params(param, **changes)
        return with_routed_methods(param, Rules(substitute, implementation, current_options()))
    if not any(True for _ in jaxprs_in(param)):
        return param
    if isinstance(param, tuple | list):
        items = [_retraced(item, implementation, bare) for item in param]
        return getattr(type(param), "_make", type(param))(items)
    versions = _retraced_jaxprs.setdefault(param, {})
    key = (implementation, bare, current_options())
    if key not in versions:
        # Inner jits first: a trace inside a trace takes much more of Python's stack.
        for eqn in opened(param).eqns:
            if eqn.primitive.name == "jit" and _may_convolve(eqn) and not can_open(eqn, True):
                with eqn.ctx.manager:
                    _retraced(eqn.params["jaxpr"], implementation, bare)
        routed = partial(_run_substituted, implementation, bare, param)
        new = jax.make_jaxpr(routed)(*_closed(param).in_avals)
        if len(new.consts) > len(_closed(param).consts):
            new = _with_consts_inside(new)
        versions[key] = new if isinstance(param, ClosedJaxpr) else new.jaxpr
    return versions[key]


def _with_consts_inside(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """An opened jit brings out its arrays, which only another jit may hold."""
    with jax.disable_jit(False):
        return jax.make_jaxpr(jax.jit(jaxpr_as_fun(jaxpr)))(*jaxpr.in_avals)
