"""Routes the convolutions in a call with custom derivative rules, and in the rules themselves."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from .._api.tracing import Skeleton, trace_flat
from .._model.options import Options, options
from .equations import contents, is_staging


class Rules(NamedTuple):
    """Rules run when a call is differentiated, which may be after a block of options has ended."""

    # Takes the implementation, a jaxpr, and how many of its last inputs are tangents.
    substitute: Callable[[str | None, Any, int], Any]
    implementation: str | None
    options: Options
    convolves: bool = False  # Whether the function that they differentiate does.

    def run(self, rule: Callable[..., Any], first_tangent: int | None, *args: Any) -> Any:
        settings: dict[str, Any] = vars(self.options) | {"engines": dict(self.options.engines)}
        with options(**settings):
            # Outside jit a backward rule is given real values, and a hook may print or keep them.
            if not (self.convolves or is_staging()):
                return rule(*args)
            inputs, arrays = Skeleton.of(args, jax.Array)
            tangents = Skeleton.of(args[first_tangent:], jax.Array)[1] if first_tangent else []
            jaxpr, outputs = trace_flat(lambda *tracers: rule(*inputs.fill(tracers)), arrays)
            routed = self.substitute(self.implementation, jaxpr, len(tangents))
            return outputs.fill(jaxpr_as_fun(routed)(*arrays))


def bind_with_rules(eqn: JaxprEqn, rules: Rules, *operands: Any) -> Any:
    params = eqn.primitive.get_bind_params(eqn.params)
    rules = rules._replace(convolves=contents(eqn.params["call_jaxpr"]).convolves)
    # A JVP rule takes a tangent for each operand, after the operands.
    first_tangents = {1: len(operands)} if eqn.primitive.name == "custom_jvp_call" else {}
    params["subfuns"] = tuple(
        linear_util.wrap_init(
            partial(rules.run, rule.call_wrapped, first_tangents.get(index)),
            debug_info=rule.debug_info,
        )
        for index, rule in enumerate(params["subfuns"])
    )
    return eqn.primitive.bind(*operands, **params)
