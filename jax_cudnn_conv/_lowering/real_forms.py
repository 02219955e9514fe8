"""Complex and 8-bit integer convolutions, as real floating-point ones that the engines take."""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .._model.dtypes import is_quantised
from .._model.geometry import ZEROS, Axis, ceil_div
from .._model.problem import Problem
from .lax_steps import Operands, finish_epilogue

Multiply = Callable[[Problem, Array, Array], Array]

# Ours takes four real products where lax takes three, and moves a quarter fewer bytes. At an H100's
# peak rates the two are level at about this many products for each element of the wider side.
_MAX_COMPLEX_PRODUCTS = 512
_EXACT_IN_FLOAT32 = 2**24


def has_real_form(problem: Problem) -> bool:
    g = problem.geometry
    free = problem.implementation is None and problem.options.engine(problem.op) != "xla"
    if not (free and 1 <= g.rank <= 3) or g.empty:
        return False
    if problem.dtype != jnp.complex64:
        return is_quantised(problem.dtype, problem.result_dtype)
    narrow = g.groups == 1 and g.taps * min(g.channels, g.features) <= _MAX_COMPLEX_PRODUCTS
    return narrow and _bare(problem, jnp.float32).tensor_cores


def convolve(
    problem: Problem, a: Array, b: Array, operands: Operands, multiply: Multiply
) -> list[Array]:
    form = _complex if problem.dtype == jnp.complex64 else _integers
    return finish_epilogue(problem, 0, [form(problem, a, b, multiply)], operands)


def _bare(problem: Problem, dtype: DTypeLike) -> Problem:
    return problem.making(problem.result).but(dtype=jnp.dtype(dtype), stored=())


def _complex(problem: Problem, a: Array, b: Array, multiply: Multiply) -> Array:
    """Each channel becomes two neighbours, and each weight a 2x2 block."""
    g = problem.geometry
    doubled = g.but(channels=2 * g.channels, features=2 * g.features)
    real = _bare(problem, jnp.float32).but(geometry=doubled)

    def paired(first: Array, second: Array) -> Array:
        return lax.collapse(jnp.stack([first, second], -1), -2)

    if problem.op == "wgrad":
        dw = multiply(real, paired(a.real, a.imag), paired(b.real, b.imag))
        dw = dw.reshape(*g.shape("w")[:-1], 2, g.features, 2)
        re, im = dw[..., 0, :, :], dw[..., 1, :, :]
        return lax.complex(re[..., 0] - im[..., 1], re[..., 1] + im[..., 0])
    # dgrad applies each block's transpose, and is no more conjugated than fprop.
    im = b.imag if problem.op == "fprop" else -b.imag
    w = jnp.stack([paired(b.real, im), paired(-im, b.real)], -2).reshape(doubled.shape("w"))
    result = multiply(real, paired(a.real, a.imag), w).reshape(*problem.result_shape, 2)
    return lax.complex(result[..., 0], result[..., 1])


def _copies(axis: Axis) -> int:
    return 1 if axis.mode == ZEROS else 1 + axis.pad_low + max(axis.pad_high, 0)


def _integers(problem: Problem, a: Array, b: Array, multiply: Multiply) -> Array:
    """float16 holds the operands, and float32 their sums. For longer sums b is cut into digits."""
    g, limits = problem.geometry, jnp.iinfo(problem.dtype)
    bits = limits.max.bit_length()
    terms = {
        "fprop": g.taps * g.group_channels,
        # A position that is copied into the padding gets the gradients of its copies too.
        "dgrad": g.taps * g.group_features * prod(map(_copies, g.axes)),
        "wgrad": prod(g.shape("y")[1:-1]),
    }[problem.op]
    digit_bits = (_EXACT_IN_FLOAT32 // (terms << bits)).bit_length() - 1
    real = _bare(problem, jnp.float16).storing(problem.result, jnp.dtype(jnp.float32))
    if digit_bits < 1 or real.lax_reason:
        with jax.enable_x64():
            exact = _bare(problem, jnp.float64)
            wide = multiply(exact, a.astype(exact.dtype), b.astype(exact.dtype))
            return jnp.rint(wide).astype(jnp.int64).astype(jnp.int32)
    parts, count = [], ceil_div(bits, digit_bits)
    for i in range(count):
        digit = b.astype(jnp.int32) >> (i * digit_bits)
        digit = digit if i == count - 1 else digit & (2**digit_bits - 1)
        part = multiply(real, a.astype(jnp.float16), digit.astype(jnp.float16))
        parts.append(part.astype(jnp.int32) << (i * digit_bits))
    return sum(parts[1:], parts[0])
