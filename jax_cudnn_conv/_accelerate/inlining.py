"""Opens inner jits, so that layers can be matched across them, and closes those that none needs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.extend.core.primitives import copy_p

from .constants import Held
from .equations import CAST, contents, defer, dtype_of, is_view, opened

# Jits that share jits can hold exponentially many equations, and a layer's matches are few.
_MAX_SIZE = 256


class Span(NamedTuple):
    """An equation of the jaxpr, and those that stand for it."""

    original: JaxprEqn
    eqns: Sequence[JaxprEqn]


@cache
def _plain_settings() -> dict[str, Any]:
    with jax.disable_jit(False):
        (eqn,) = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns
    return {k: v for k, v in eqn.params.items() if k not in ("jaxpr", "name", "ctx_mesh")}


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether it is small, and means no more than its equations: no shardings, donation or such."""
    if eqn.primitive.name != "jit" or eqn.effects or eqn.ctx.xla_metadata:
        return False
    if getattr(eqn.ctx, "compute_type", None):  # From JAX 0.12 on, that is an equation of its own.
        return False
    return contents(eqn.params["jaxpr"]).size <= _MAX_SIZE and all(
        all(item in plain for item in eqn.params[name])
        if isinstance(plain, tuple)
        else eqn.params[name] == plain
        for name, plain in _plain_settings().items()
    )


def can_open(eqn: JaxprEqn, staging: bool) -> bool:
    """Outside any trace, the equations of an opened jit would be dispatched one by one."""
    return is_plain_jit(eqn) and (staging or contents(eqn.params["jaxpr"]).light)


def open_jits(jaxpr: Jaxpr, staging: bool) -> list[Span]:
    return [Span(eqn, list(_inlined(eqn, staging))) for eqn in jaxpr.eqns]


def _inlined(call: JaxprEqn, staging: bool) -> Iterator[JaxprEqn]:
    if not can_open(call, staging):
        yield call
        return
    body = opened(call.params["jaxpr"])
    renamed: dict[Var, Any] = dict(zip(body.invars, call.invars))
    results = {v: outer for v, outer in zip(body.outvars, call.outvars) if isinstance(v, Var)}

    def read(atom: Any) -> Any:
        return renamed[atom] if isinstance(atom, Var) else atom

    def define(variables: Sequence[Var]) -> list[Var]:
        renamed.update({var: results.get(var) or Var(var.aval) for var in variables})
        return [renamed[var] for var in variables]

    if consts := call.params["jaxpr"].consts:
        yield defer(call, Held(consts), invars=[], outvars=define(body.constvars))
    for eqn in body.eqns:
        names = call.source_info.name_stack + eqn.source_info.name_stack
        yield from _inlined(
            eqn.replace(
                invars=list(map(read, eqn.invars)),
                outvars=define(eqn.outvars),
                source_info=eqn.source_info.replace(name_stack=names),
            ),
            staging,
        )
    for atom, outer in zip(body.outvars, call.outvars):
        if read(atom) is not outer:
            yield _passed_on(call, read(atom), outer)


def _passed_on(call: JaxprEqn, atom: Any, result: Var) -> JaxprEqn:
    """A jit may give its argument back, as an empty pad does. A match goes on through a copy."""
    if isinstance(result.aval, ShapedArray) and jnp.issubdtype(dtype_of(result), jnp.floating):
        return call.replace(primitive=copy_p, params={}, invars=[atom], outvars=[result])
    return defer(call, lambda value: [value], invars=[atom], outvars=[result])


def close_jits(
    spans: Sequence[Span], changes: Mapping[int, Sequence[JaxprEqn]], results: Sequence[Any]
) -> list[JaxprEqn]:
    """The equations after `changes`, which go by position among those of all the spans.

    The casts, views and constants that only removed equations read are left out.
    """
    needed = {atom for atom in results if isinstance(atom, Var)}
    kept: list[JaxprEqn] = []
    opened_eqns = [eqn for span in spans for eqn in span.eqns]
    # A jit may be given one of these without reading it.
    gone = {var for position in changes for var in opened_eqns[position].outvars}
    gone -= {var for eqns in changes.values() for eqn in eqns for var in eqn.outvars}
    end = len(opened_eqns)
    for original, eqns in reversed(spans):
        positions = range(end - len(eqns), end)
        end = positions.start
        inside = {var for eqn in eqns for var in eqn.outvars} - set(original.outvars)
        current = [original]
        lacks_input = any(isinstance(atom, Var) and atom in gone for atom in original.invars)
        if inside & needed or lacks_input or any(position in changes for position in positions):
            current = [new for at, eqn in zip(positions, eqns) for new in changes.get(at, [eqn])]
        for eqn in reversed(current):
            if needed.intersection(eqn.outvars) or not _only_prepares(eqn):
                kept.append(eqn)
                needed.update(atom for atom in eqn.invars if isinstance(atom, Var))
    return kept[::-1]


def _only_prepares(eqn: JaxprEqn) -> bool:
    """Arithmetic is not among these, because checkify looks at it even if it is unused."""
    return is_view(eqn) or eqn.primitive.name in (CAST, "broadcast_in_dim", "tile", "rev")
