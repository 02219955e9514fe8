"""Convolutions in float64 NumPy, channel-last, sharing no code with the package."""

from itertools import product

import numpy as np
from scipy.special import expit


def _gelu(z):
    return 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))


ACTIVATIONS = {
    "identity": lambda z: z,
    "sigmoid": expit,
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "silu": lambda z: z * expit(z),
    "gelu": _gelu,
}
SLOPES = {
    "identity": np.ones_like,
    "sigmoid": lambda z: expit(z) * expit(-z),
    "relu": lambda z: (z > 0) * 1.0,
    "tanh": lambda z: 1 - np.tanh(z) ** 2,
    "silu": lambda z: expit(z) * (1 + z * expit(-z)),
    "gelu": lambda z: _gelu(z + 1e-30j).imag * 1e30,  # The complex step is exact to rounding.
}
SLOPES_FROM_OUTPUT = {
    "sigmoid": lambda y: y * (1 - y),
    "relu": lambda y: (y > 0) * 1.0,
    "tanh": lambda y: 1 - y * y,
}


def slope_from_saved(activation, saved):
    return (SLOPES | SLOPES_FROM_OUTPUT)[activation](saved)


class Convolution:
    """y[o] = sum over k of x[o * stride + k * dilation - pad_low] * w[k]."""

    def __init__(self, x_size, y_size, window, strides, dilation, pad_low, groups=1, **_):
        self.x_size, self.y_size, self.window = tuple(x_size), tuple(y_size), tuple(window)
        self.groups = groups
        self.taps = []
        for tap in product(*map(range, window)):
            xs, ys = [slice(None)], [slice(None)]
            for k, size, count, s, d, low in zip(tap, x_size, y_size, strides, dilation, pad_low):
                positions = np.arange(count) * s + k * d - low
                (inside,) = np.nonzero((positions >= 0) & (positions < size))
                if len(inside) == 0:
                    break
                xs.append(slice(positions[inside[0]], positions[inside[-1]] + 1, s))
                ys.append(slice(inside[0], inside[-1] + 1))
            else:
                self.taps.append((tap, tuple(xs), tuple(ys)))

    def _grouped(self, array):
        array = np.asarray(array, np.float64)
        return array.reshape(*array.shape[:-1], self.groups, array.shape[-1] // self.groups)

    def fprop(self, x, w):
        y = np.zeros((len(x), *self.y_size, w.shape[-1]))
        x, w, view = self._grouped(x), self._grouped(w), self._grouped(y)
        for tap, xs, ys in self.taps:
            view[ys] += np.einsum("...gc,cgk->...gk", x[xs], w[tap])
        return y

    def dgrad(self, dy, w):
        dx = np.zeros((len(dy), *self.x_size, w.shape[-2] * self.groups))
        dy, w, view = self._grouped(dy), self._grouped(w), self._grouped(dx)
        for tap, xs, ys in self.taps:
            view[xs] += np.einsum("...gk,cgk->...gc", dy[ys], w[tap])
        return dx

    def wgrad(self, x, dy):
        dw = np.zeros((*self.window, x.shape[-1] // self.groups, dy.shape[-1]))
        x, dy, view = self._grouped(x), self._grouped(dy), self._grouped(dw)
        pixels = list(range(3, 4 + len(self.window)))
        for tap, xs, ys in self.taps:
            view[tap] = np.einsum(x[xs], [*pixels, 1, 0], dy[ys], [*pixels, 1, 2], [0, 1, 2])
        return dw


def solve(p, operands):
    """The results of a custom call's slice, from its `problem` attribute."""
    op, activation = p["op"], p.get("activation", "identity")
    operands = [np.asarray(operand, np.float64) for operand in operands]
    bias = operands.pop() if p.get("bias") else 0
    if op == "bias_grad":
        dz = operands[0] * (slope_from_saved(activation, operands[1]) if operands[1:] else 1)
        return [dz] * (activation != "identity") + [dz.sum(1)] * p.get("bias_grad", False)

    conv = Convolution(**p)
    to_stored = (lambda w: w) if p.get("taps_major") else (lambda w: np.moveaxis(w, -1, 0))
    if p.get("copies", 1) > 1:
        runs = (np.split(operand, p["copies"]) for operand in operands)
        return [np.stack([conv.wgrad(x, dy) for x, dy in zip(*runs)])]
    if op == "wgrad":
        return [to_stored(conv.wgrad(*operands))]
    w = operands[-1] if p.get("taps_major") else np.moveaxis(operands[-1], 0, -1)
    if op != "backward":
        z = getattr(conv, op)(operands[0], w) + bias
        return [ACTIVATIONS[activation](z)] + [z] * p.get("keep_preactivation", False)
    dz, *saved, x, _ = operands
    if activation != "identity":
        dz = dz * slope_from_saved(activation, saved[0] if saved else conv.fprop(x, w) + bias)
    sums = [dz.sum(tuple(range(dz.ndim - 1)))] * p.get("bias_grad", False)
    if p.get("transposed"):
        return [conv.fprop(dz, w), to_stored(conv.wgrad(dz, x)), *sums]
    return [conv.dgrad(dz, w), to_stored(conv.wgrad(x, dz)), *sums]
