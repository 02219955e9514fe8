"""Convolutions in float64 NumPy, channel-last, sharing no code with the package."""

from itertools import product

import numpy as np

from . import reference_steps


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


class Bordered:
    """A convolution of x after `np.pad`, with a mode for each axis."""

    def __init__(self, x_size, y_size, window, strides, dilation, pad_low, groups, modes):
        self.x_size, self.y_size, self.pads, lows = tuple(x_size), tuple(y_size), [], []
        for n, count, k, s, d, low, mode in zip(
            x_size, y_size, window, strides, dilation, pad_low, modes
        ):
            high = max(0, (count - 1) * s + (k - 1) * d + 1 - low - n)
            zeros = mode == "constant"
            self.pads.append(np.eye(n)[... if zeros else np.pad(np.arange(n), (low, high), mode)])
            lows.append(low * zeros)
        self.inner = Convolution(
            list(map(len, self.pads)), y_size, window, strides, dilation, lows, groups
        )

    def _mapped(self, x, matrices):
        for axis, matrix in enumerate(matrices, 1):
            x = np.moveaxis(np.tensordot(matrix, np.float64(x), (1, axis)), 0, axis)
        return x

    def fprop(self, x, w):
        return self.inner.fprop(self._mapped(x, self.pads), w)

    def dgrad(self, dy, w):
        return self._mapped(self.inner.dgrad(dy, w), [pad.T for pad in self.pads])

    def wgrad(self, x, dy):
        return self.inner.wgrad(self._mapped(x, self.pads), dy)


def _steps(described, inputs, first=0):
    return [
        (s["kind"], inputs.get(f"operand{i}", s.get("constant", 0)))
        for i, s in enumerate(described, first)
    ]


def _slope(step, value, at_output):
    kind = reference_steps.KINDS[step["kind"]]
    return (kind.slope_from_output if at_output else kind.slope)(value, step.get("constant", 0))


def _forward(p, z, inputs):
    values = [z]
    for step, (kind, operand) in zip(p["epilogue"], _steps(p["epilogue"], inputs)):
        if step.get("pulls_back"):
            values.append(values[-1] * _slope(step, operand, step.get("at_output")))
        else:
            if p.get("by_line") and step.get("extent") == "sample":
                operand = operand.reshape(*z.shape[:-2], 1, -1)
            values.append(reference_steps.values([(kind, operand)], values[-1])[-1])
    role, dtype = p["outputs"][0]
    if p["gate"]:
        halves = zip(_steps(p["gate"], {}), np.split(values[-1], 2, -1))
        first, second = (reference_steps.values([step], half)[-1] for step, half in halves)
        return {"gated": first * second, "y" if p["op"] == "fprop" else "x": values[-1]}
    found = {role: values[-1], "saved": values[p.get("saved_at", 0)]}
    return found | {"moments": moments(p, values[-1].astype(dtype))} if "moments" in p else found


def moments(p, result):
    values = np.float64(result)
    return np.stack([values, values**2]).sum(
        tuple(range(1 + (p["moments"] == "sample"), values.ndim))
    )


def _pull_back(p, inputs, saved):
    steps = _steps(p["epilogue"], inputs)
    dy = inputs["y"] if "y" in inputs else np.ones_like(saved)
    dz, terms = reference_steps.pull_back(steps, dy, saved, p.get("saved_at", len(steps)))
    shapes = {"channel": dz.shape[-1:], "sample": (len(dz), dz.shape[-1]), "full": dz.shape}
    return {"dz": dz} | {
        f"gradient{i}": reference_steps.summed_to(shapes[p["epilogue"][i]["extent"]], own)
        for i, own in terms.items()
    }


def _norm(p, inputs):
    x = inputs["x"] - p.get("centres", False) * inputs["x"].mean(-1, keepdims=True)
    squares, epsilon = (x * x).mean(-1, keepdims=True), p.get("epsilon", 0)
    deviation = np.sqrt(np.maximum(squares, epsilon) if p.get("clamps") else squares + epsilon)
    z = x / deviation
    if p["op"] == "norm":
        return _forward(p, z, inputs)
    found = _pull_back(p | {"saved_at": 0}, inputs, z)
    moves = (squares > epsilon) | (not p.get("clamps"))
    dx = found["dz"] - moves * z * (found["dz"] * z).mean(-1, keepdims=True)
    return found | {"dx": (dx - p.get("centres", False) * dx.mean(-1, keepdims=True)) / deviation}


def solve(p, inputs):
    """The outputs of a custom call's slice by role, and perhaps more, from its `problem`."""
    op, inputs = p["op"], {role: np.asarray(x, np.float64) for role, x in inputs.items()}
    if op == "bias_grad":
        return _pull_back(p, inputs, inputs.get("saved", np.nan))
    if op in ("norm", "norm_backward"):
        return _norm(p, inputs)
    unactivated = inputs.get("x")
    if p["prologue"]:
        role = p["prologue_of"]
        steps = _steps(p["prologue"], inputs, len(p["epilogue"]))
        inputs[role] = reference_steps.values(steps, inputs[role])[-1]

    conv, x, y = Convolution(**p), inputs.get("x"), inputs.get("y")
    to_stored = (lambda w: w) if p.get("taps_major") else (lambda w: np.moveaxis(w, -1, 0))
    if p["copies"] > 1:
        runs = zip(np.split(x, p["copies"]), np.split(y, p["copies"]))
        return {"w": np.stack([conv.wgrad(*run) for run in runs])}
    if op == "wgrad":
        return {"w": to_stored(conv.wgrad(x, y))}
    w = inputs.get("w")
    w = w if p.get("taps_major") or w is None else np.moveaxis(w, 0, -1)
    if op != "backward":
        return _forward(p, conv.fprop(x, w) if op == "fprop" else conv.dgrad(y, w), inputs)
    if "saved" not in inputs:
        inputs["saved"] = conv.fprop(x, w) if p.get("saved_at") == 0 else np.nan
    found = _pull_back(p, inputs, inputs["saved"])
    dz = found["dz"]
    if w is None:
        return found | {"dw": to_stored(conv.wgrad(x, dz))}
    if p.get("transposed"):
        dx, dw = conv.fprop(dz, w), conv.wgrad(dz, x)
    else:
        dx, dw = conv.dgrad(dz, w), conv.wgrad(x, dz)
    dx, _ = reference_steps.pull_back(_steps(p["prologue"], {}), dx, unactivated, 0)
    dx = dx + inputs.get("carried", 0)
    for step in p.get("made_by", ()):
        dx = dx * _slope(step, x, at_output=True)
    return found | {"dx": dx, "dw": to_stored(dw)}
