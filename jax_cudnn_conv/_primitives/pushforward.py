"""The tangent of steps that stand alone. Being a primitive, it transposes into one pass for the
operands' gradients. Its operands are named by the parameter `names`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from .._lowering import lax_steps
from .._model.geometry import Shape
from .._model.steps import Derivative, Steps, operand_names
from . import batching, common
from .common import DOT, Names
from .pullback import pull_back


def push_forward(
    steps: Steps,
    x: Array,
    y: Array | None,
    operands: Mapping[str, Array],
    dots: Mapping[str, Array],
    dtype: jnp.dtype,
) -> Array:
    """Of y = steps(x), in `dtype`. "z" names the tangent of x. y is None if it is only summed.

    Steps without operands end a residual block, whose two terms both read the gradient of x.
    """
    derivative = Derivative(steps, tuple(dots))
    reads_y = y is not None and derivative.saved_at == len(steps)
    saved_at = len(steps) if reads_y else 0
    named: dict[str, Any] = {name + DOT: dot for name, dot in dots.items()}
    if derivative.values_read:
        named["saved"] = y if reads_y else x
    named |= {name: operands[name] for name in derivative.operands_read(saved_at)}
    return pushforward_p.bind(
        *named.values(),
        steps=steps,
        saved_at=saved_at,
        names=tuple(named),
        shape=x.shape[1:],
        data=x.dtype,
        dtype=dtype,
        writes_dx=y is not None and not operand_names(steps),
    )[0]


def _in_lax(
    *operands: Array,
    steps: Steps,
    saved_at: int,
    names: Names,
    shape: Shape,
    dtype: jnp.dtype,
    **_: Any,
) -> list[Array]:
    named = dict(zip(names, operands))
    dots = {name.removesuffix(DOT): named[name] for name in names if name.endswith(DOT)}
    total = lax_steps.push_forward(steps, saved_at, named, dots, (len(operands[0]), *shape))
    return [total.astype(dtype)]


pushforward_p = common.new_primitive("pushforward", on_gpu=_in_lax, elsewhere=_in_lax)


@pushforward_p.def_abstract_eval
def _abstract_eval(first: ShapedArray, *_: Any, shape: Shape, dtype: jnp.dtype, **__: Any) -> Any:
    return [common.shaped(first, (first.shape[0], *shape), dtype)]


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    steps: Steps,
    saved_at: int,
    names: Names,
    data: jnp.dtype,
    writes_dx: bool,
    **_: Any,
) -> list[Any]:
    if common.is_zero(cotangents[0]):
        return [None] * len(names)
    named = dict(zip(names, operands)) | {"dy": cotangents[0]}
    wanted = [name.removesuffix(DOT) for name in names if ad.is_undefined_primal(named[name])]
    of_operands = Derivative(steps, [name for name in wanted if name != "z"])
    # The barriers make XLA read a gradient that it has written, and not its several terms again.
    if of_operands.wanted:
        named["dy"] = lax.optimization_barrier(named["dy"])
    gradients = pull_back(of_operands, saved_at, named, data, None)
    if "z" in wanted:
        # A norm's moments add terms that need those sums, so XLA writes dx in a later pass.
        dz = lax_steps.pull_back(Derivative(steps, ["z"]), saved_at, named)["z"]
        dz = dz.astype(named["z" + DOT].aval.dtype)
        gradients["z"] = lax.optimization_barrier(dz) if writes_dx else dz
    return [gradients.get(n.removesuffix(DOT)) if n.endswith(DOT) else None for n in names]


common.define_derivatives(pushforward_p, partial(common.jvp_through, _in_lax), _transpose)
common.define_batching(pushforward_p, partial(batching.as_copies, pushforward_p))
