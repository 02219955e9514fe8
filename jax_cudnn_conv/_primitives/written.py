"""An identity whose gradient XLA has to write out, in the order of its axes.

Otherwise XLA joins the transpose of dw to the optimizer's update, which is then three times slower
and not in place.
"""

from typing import Any

from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._lowering.custom_call import devices_to_share
from .common import lower_through

written_p = Primitive("jax_cudnn_conv_written")


def with_gradient_written(w: Array) -> Array:
    return written_p.bind(w, is_gradient=False)


def _held(dw: Array) -> list[Array]:
    # With more than one axis, XLA would only choose another layout.
    return [lax.optimization_barrier(dw.ravel()).reshape(dw.shape)]


def _lower_for_gpu(ctx: mlir.LoweringRuleContext, value: Any, *, is_gradient: bool) -> Any:
    """On several devices a sum over them comes before the update."""
    return (
        lower_through(_held, ctx, value) if is_gradient and devices_to_share(ctx) == 1 else [value]
    )


written_p.def_impl(lambda w, is_gradient: w)
written_p.def_abstract_eval(lambda w, is_gradient: w)
ad.deflinear2(
    written_p, lambda dw, _, is_gradient: [written_p.bind(dw, is_gradient=not is_gradient)]
)
batching.defvectorized(written_p)
mlir.register_lowering(written_p, lambda _, value, is_gradient: [value])
mlir.register_lowering(written_p, _lower_for_gpu, platform="cuda")
