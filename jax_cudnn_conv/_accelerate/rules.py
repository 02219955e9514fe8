"""Routes the convolutions in a call with custom derivative rules, and in the rules themselves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from .._api.tracing import Skeleton, trace_flat
from .._model.options import Options, current_options, options
from .equations import contents, is_staging

# Takes a jaxpr, and how many of its last inputs are tangents.
Substitute = Callable[[Any, int], Any]


def bind_with_rules(eqn: JaxprEqn, substitute: Substitute, *operands: Any) -> Any:
    params = eqn.primitive.get_bind_params(eqn.params)
    convolves = contents(eqn.params["call_jaxpr"]).convolves
    is_jvp = eqn.primitive.name == "custom_jvp_call"
    # Rules run when the call is differentiated, which may be after the block of options has ended.
    run = partial(_run_rule, substitute, current_options(), convolves)
    params["subfuns"] = tuple(
        linear_util.wrap_init(
            partial(run, is_jvp and index == 1, rule.call_wrapped), debug_info=rule.debug_info
        )
        for index, rule in enumerate(params["subfuns"])
    )
    return eqn.primitive.bind(*operands, **params)


def _run_rule(
    substitute: Substitute,
    chosen: Options,
    convolves: bool,
    takes_tangents: bool,
    rule: Callable[..., Any],
    *args: Any,
) -> Any:
    settings: dict[str, Any] = vars(chosen) | {"engines": dict(chosen.engines)}
    with options(**settings):
        # Outside jit a backward rule is given real values, and a hook may print or keep them.
        if not (convolves or is_staging()):
            return rule(*args)
        inputs, arrays = Skeleton.of(args, jax.Array)
        tangents = Skeleton.of(args[len(args) // 2 :], jax.Array)[1] if takes_tangents else []
        jaxpr, outputs = trace_flat(lambda *tracers: rule(*inputs.fill(tracers)), arrays)
        return outputs.fill(jaxpr_as_fun(substitute(jaxpr, len(tangents)))(*arrays))
