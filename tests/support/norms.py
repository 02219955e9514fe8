"""Blocks with norms, and what `accelerate` makes of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_conv as jcc
from jax_cudnn_conv._primitives.convolution import conv_p
from jax_cudnn_conv._primitives.fed import fed_p
from jax_cudnn_conv._primitives.gated import gated_p
from jax_cudnn_conv._primitives.moments import summed_p

from .cards import equations
from .cases import assert_trees_close, normal


def conv(x, w):
    spatial = "012"[: x.ndim - 2]
    numbers = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    ones = (1,) * len(spatial)
    return lax.conv_general_dilated(x, w.astype(x.dtype), ones, "SAME", dimension_numbers=numbers)


def normalised(x, axes, centred=False, axis_name=None):
    """In float32 or wider. `centred` takes the variance as the mean of (x - mean) ** 2."""
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))

    def mean_of(value):
        own = value.mean(axes, keepdims=True)
        return lax.pmean(own, axis_name) if axis_name else own

    mean = mean_of(x)
    variance = mean_of((x - mean) ** 2) if centred else jnp.maximum(mean_of(x * x) - mean**2, 0)
    return (x - mean) * lax.rsqrt(variance + 1e-5)


def block(x, w, scale, shift, *, groups=None, activation=jax.nn.silu, **keywords):
    """A batch norm, or with `groups` a group norm, after a convolution."""
    y = conv(x, w)
    if groups:
        split = y.reshape(*y.shape[:-1], groups, -1)
        z = normalised(split, (*range(1, y.ndim - 1), -1), **keywords).reshape(y.shape)
    else:
        z = normalised(y, tuple(range(y.ndim - 1)), **keywords)
    return activation((z * scale + shift).astype(x.dtype))


def block_inputs(shape=(4, 4, 6, 8), dtype="float32"):
    channels = shape[-1]
    w = normal(1, *[3] * (len(shape) - 2), channels, channels, scale=0.2)
    return (
        normal(0, *shape, dtype=dtype),
        w,
        1 + normal(2, channels, scale=0.2),
        normal(3, channels),
    )


def with_gradients(fn):
    def results(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(jax.tree.map(lambda y: normal(4, *y.shape).astype(y.dtype), y))

    return results


def compiled(fn):
    """Compiling is what takes the time."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})


def assert_same(fn, *args, kind="float32"):
    """With and without `accelerate`."""
    found, expected = (compiled(with_gradients(f))(*args) for f in (jcc.accelerate(fn), fn))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    assert_trees_close(found, expected, kind)


def assert_as_accurate_as_lax(fn, *args, transformation=lambda fn, *a: with_gradients(fn)(*a)):
    """Each result's error against float64 is within twice that of lax, or of one rounding."""
    found, plain = (compiled(partial(transformation, f))(*args) for f in (jcc.accelerate(fn), fn))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, plain)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = compiled(partial(transformation, fn))(*map(np.float64, args))
    for own, theirs, wanted in zip(*map(jax.tree.leaves, (found, plain, exact))):
        error, bound = (np.linalg.norm(np.float64(v) - np.float64(wanted)) for v in (own, theirs))
        rounding = float(jnp.finfo(args[0].dtype).eps) / 4 * np.linalg.norm(np.float64(wanted))
        assert error <= 2 * max(bound, rounding)


def problems_of(fn, *args):
    """Of the layers that `accelerate` makes."""
    found = equations(jax.make_jaxpr(jcc.accelerate(fn))(*args).jaxpr)
    layers = (conv_p, summed_p, fed_p, gated_p)
    return [eqn.params["problem"] for eqn in found if eqn.primitive in layers]


def passes(fn, *args):
    """Each list of steps that stands alone, within "sum(...)" if it is summed. Sums that the
    convolution gives are "moments"."""
    forms = {"steps": "{}", "totals": "sum({})", "known_moments": "moments"}
    forms = {f"jax_cudnn_conv_{name}": form for name, form in forms.items()}
    return ", ".join(
        forms[eqn.primitive.name].format(" ".join(s.kind for s in eqn.params.get("steps", ())))
        for eqn in equations(jax.make_jaxpr(jcc.accelerate(fn))(*args).jaxpr)
        if eqn.primitive.name in forms
    )
