"""Steps in float64 NumPy, sharing no code with the package. p is an operand or a constant."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr


def _complex_step(function):
    """The derivative of an analytic function, exact to rounding."""
    return lambda z, p: function(z + 1e-30j, p).imag * 1e30


class Reference(NamedTuple):
    function: Callable
    slope: Callable
    slope_from_output: Callable | None = None
    kinks: tuple = ()  # Where the slope jumps.
    constant: float = 0.0
    operand_slope: Callable | None = None


def _analytic(function, **fields):
    return Reference(function, _complex_step(function), **fields)


def _gelu(z, _):
    return 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))


def _snake(z, alpha):
    return z + np.sin(alpha * z) ** 2 / (alpha + 1e-9)


def _between(z, low, high):
    return ((z > low) & (z < high)) * 1.0


def _leaky_slope(z, slope):
    return np.where(z >= 0, 1, slope)


def _strict_slope(z, slope):
    return np.where(z > 0, 1, slope)


def _greater_slope(z, slope):
    own_share = np.heaviside((1 - slope) * z, 0.5)
    return np.nan_to_num(own_share + slope * (1 - own_share))


ACTIVATIONS = {
    "identity": Reference(lambda z, _: z, lambda z, _: np.ones_like(z)),
    "sigmoid": Reference(
        lambda z, _: expit(z), lambda z, _: expit(z) * expit(-z), lambda y, _: y * (1 - y)
    ),
    "relu": Reference(
        lambda z, _: np.maximum(z, 0), lambda z, _: (z > 0) * 1.0, lambda y, _: y > 0, (0,)
    ),
    "tanh": Reference(
        lambda z, _: np.tanh(z), lambda z, _: 1 - np.tanh(z) ** 2, lambda y, _: 1 - y * y
    ),
    "silu": Reference(lambda z, _: z * expit(z), lambda z, _: expit(z) * (1 + z * expit(-z))),
    "gelu": _analytic(_gelu),
    "gelu_exact": Reference(
        lambda z, _: z * ndtr(z), lambda z, _: ndtr(z) + z * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    ),
    "leaky_relu": Reference(
        lambda z, slope: z * _leaky_slope(z, slope), _leaky_slope, _leaky_slope, (0,), 0.01
    ),
    "elu": Reference(
        lambda z, alpha: np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0))),
        lambda z, alpha: np.where(z > 0, 1, alpha * np.exp(np.minimum(z, 0))),
        lambda y, alpha: np.where(y > 0, 1, y + alpha),
        (0,),
        1.0,
    ),
    "relu6": Reference(
        lambda z, _: np.clip(z, 0, 6),
        lambda z, _: _between(z, 0, 6),
        lambda y, _: _between(y, 0, 6),
        (0, 6),
    ),
    "hard_sigmoid": Reference(
        lambda z, _: np.clip(z / 6 + 0.5, 0, 1),
        lambda z, _: _between(z, -3, 3) / 6,
        lambda y, _: _between(y, 0, 1) / 6,
        (-3, 3),
    ),
    "hard_swish": Reference(
        lambda z, _: z * np.clip(z / 6 + 0.5, 0, 1),
        lambda z, _: np.clip(z / 6 + 0.5, 0, 1) + z * _between(z, -3, 3) / 6,
        kinks=(-3, 3),
    ),
    "softplus": Reference(
        lambda z, _: np.logaddexp(z, 0), lambda z, _: expit(z), lambda y, _: -np.expm1(-y)
    ),
    "mish": _analytic(lambda z, _: z * np.tanh(np.log(1 + np.exp(z)))),
    "maximum": Reference(
        lambda z, _: np.maximum(z, 0), lambda z, _: _greater_slope(z, 0), None, (0,)
    ),
    "leaky_maximum": Reference(
        lambda z, slope: np.maximum(z, slope * z), _greater_slope, _greater_slope, (0,), 0.01
    ),
    "strict_leaky_relu": Reference(
        lambda z, slope: z * _strict_slope(z, slope), _strict_slope, _strict_slope, (0,), 0.01
    ),
}

KINDS = ACTIVATIONS | {
    "add": _analytic(np.add, operand_slope=lambda z, p: 1),
    "scale": _analytic(np.multiply, operand_slope=lambda z, p: z),
    "square": _analytic(lambda z, _: z * z),
    "snake": _analytic(_snake, operand_slope=lambda z, p: _snake(z, p + 1e-30j).imag * 1e30),
    "prelu": ACTIVATIONS["leaky_relu"]._replace(
        slope_from_output=None, operand_slope=lambda z, _: np.minimum(z, 0)
    ),
}
LEARNED = ("snake", "prelu")


def activate(name, z):
    return KINDS[name].function(z, KINDS[name].constant)


def slope(name, z):
    return KINDS[name].slope(z, KINDS[name].constant)


def lined_up(operand, ndim):
    """(channels,) or (batch, channels) against channel-last values."""
    operand = np.asarray(operand, np.float64)
    if operand.ndim != 2:
        return operand
    return operand.reshape(len(operand), *[1] * (ndim - 2), operand.shape[-1])


def values(steps, z):
    """The input and each step's result. A step is (kind, p)."""
    found = [np.asarray(z, np.float64)]
    for kind, p in steps:
        found.append(KINDS[kind].function(found[-1], lined_up(p, found[0].ndim)))
    return found


def pull_back(steps, dy, saved, saved_at=0):
    """dz, and for each step its operand's gradient at each position, given one of the values."""
    dz = np.asarray(dy, np.float64)
    known = dict(enumerate(values(steps[saved_at:], saved), saved_at))
    terms = {}
    for i, (kind, p) in reversed(list(enumerate(steps))):
        row, p = KINDS[kind], lined_up(p, dz.ndim)
        if row.operand_slope:
            terms[i] = dz * row.operand_slope(known.get(i, np.nan), p)
        if kind in ("add", "scale"):
            dz = dz * (p if kind == "scale" else 1)
        else:
            dz = dz * (row.slope(known[i], p) if i in known else row.slope_from_output(saved, p))
    return dz, terms


def summed_to(shape, terms):
    return terms.sum(tuple(range(len(shape) - 1, terms.ndim - 1)))
