"""Takes what a layer's weights go through: a cast to 16 bits, and a reversal of the window."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from . import views
from .dataflow import REACH, Dataflow
from .equations import RETYPINGS, is_view, shape_of
from .layer import Layer
from .sources import is_narrowing


def take_weights(flow: Dataflow, layer: Layer) -> None:
    """After the layer's padding, which may make it a transposed one."""
    atom, makers = layer.rhs, list[JaxprEqn]()
    while len(makers) < REACH and (eqn := flow.free_maker(atom)):
        if not (is_view(eqn) or eqn.primitive.name in ("rev", *RETYPINGS)):
            break
        makers.append(eqn)
        atom = eqn.invars[0]
    reversal = _reversal(layer, makers)
    layer.params["window_reversed"] = reversal is not None
    if (cast := flow.free_maker(atom)) and is_narrowing(cast):
        layer.rhs = cast.invars[0]
    elif reversal:
        layer.rhs = atom
    else:
        return
    layer.rhs_views = [eqn for eqn in reversed(makers) if eqn is not reversal]


def _reversal(layer: Layer, makers: Sequence[JaxprEqn]) -> JaxprEqn | None:
    """A transposed layer would reverse its window again, and XLA would make both copies."""
    params = layer.params
    if max(params["lhs_dilation"]) == 1 or max(params["window_strides"]) > 1:
        return None
    window = set(params["dimension_numbers"].rhs_spec[2:])
    view: views.View | None = views.whole(shape_of(layer.rhs))
    for eqn in makers:
        if view and eqn.primitive.name == "rev":
            turned = eqn.params["dimensions"]
            pairs = [(i in turned, p.axis in window) for i, parts in enumerate(view) for p in parts]
            if all(is_turned == in_window for is_turned, in_window in pairs):
                return eqn
        elif view and is_view(eqn):
            view = views.backward(view, eqn)
    return None
