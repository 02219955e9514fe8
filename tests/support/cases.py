"""One layer to test: its inputs, our function for it, and the float64 answer."""

from dataclasses import dataclass, replace
from math import prod
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc

from . import reference, reference_steps

DTYPES = ("bfloat16", "float16", "float32", "float64")
# For the largest error relative to the largest value: four roundings of the 16-bit types and TF32.
TOLERANCE = {"bfloat16": 2**-6, "float16": 2**-9, "tf32": 2**-8, "float32": 1e-5, "float64": 1e-12}
TOLERANCE["wide"] = 2**-14  # Float32 sums of 16-bit products, which tensor cores truncate.


def assert_close(found, expected, kind="float32", what="result", scale=0.0):
    """`scale` is the size of the terms, for a result that is a few sums which may cancel."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape, f"{what}: shape {found.shape}, not {expected.shape}"
    assert np.isfinite(expected).all(), f"{what}: the expected values are not finite"
    allowed = TOLERANCE[kind] * max(np.abs(expected).max(initial=0), scale)
    error = np.abs(found - expected).max(initial=0)
    assert error <= allowed, f"{what}: error {error:.3g} is above {allowed:.3g}"


def assert_sums_columns(found, terms):
    """In float32, nearly as the exact sums are rounded."""
    exact = np.float64(terms).reshape(-1, terms.shape[-1]).sum(0)
    units = (found.ravel() - exact) / np.spacing(np.float32(exact))
    assert np.abs(units).max() <= 1


def assert_trees_close(found, expected, kind="float32"):
    jax.tree.map(lambda a, b: assert_close(a, b, kind), found, expected)


def as_if_large():
    """Gives small layers the rewrites that only large ones get."""
    return mock.patch.multiple("jax_cudnn_conv._model.problem", LARGE_PIXELS=0, LARGE_RESULT=0)


def as_if_copies_were_large():
    return mock.patch("jax_cudnn_conv._lowering.route._LONE_COPY_BYTES", 1)


def as_if_expansions_were_large():
    return mock.patch("jax_cudnn_conv._accelerate.expansions._MIN_BYTES_GAINED", 0)


def as_if_parts_were_large():
    limits = {"_MIN_BYTES": 0, "_MIN_CHANNELS": 1, "_MAX_PARTIAL_SHARE": 100}
    return mock.patch.multiple("jax_cudnn_conv._lowering.concatenated", **limits)


def as_if_borders_were_far_apart():
    return mock.patch.multiple(
        "jax_cudnn_conv._lowering.borders", _MIN_BYTES=0, _MIN_SHORTENING=1.1
    )


def normal(seed, *shape, dtype="float32", scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


@dataclass(frozen=True)
class Case:
    x: tuple
    window: tuple
    features: int
    strides: object = 1
    padding: object = "SAME"
    dilation: object = 1
    groups: int = 1
    activation: str = "sigmoid"
    bias: bool = True
    dtype: str = "float32"
    precision: str = "highest"
    transposed: bool = False  # With transpose_kernel and use_consistent_padding.
    layout: object = None  # Strings for lax, with the spatial axes named 0, 1 and 2.
    implementation: object = None
    modes: tuple = ()  # Of the padding, for each axis, as `np.pad` names them.
    parts: tuple = ()  # x is given as a tuple of arrays with so many channels.

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def kind(self):
        return "tf32" if self.dtype == "float32" and self.precision != "highest" else self.dtype

    @property
    def rank(self):
        return len(self.window)

    def _each(self, value):
        return (value,) * self.rank if isinstance(value, int) else tuple(value)

    def convolution(self):
        sizes, strides, dilation = self.x[1:-1], self._each(self.strides), self._each(self.dilation)
        others, lows = [], []
        for axis, (size, k, s, d) in enumerate(zip(sizes, self.window, strides, dilation)):
            reach = (k - 1) * d + 1
            if self.transposed and self.padding == "SAME":
                low = 0 if s >= reach else reach - 1 - (reach + s - 1) // 2
                high = reach - s - low
            elif self.padding in ("SAME", "SAME_LOWER"):
                total = max((-(-size // s) - 1) * s + reach - size, 0)
                low = (total + (self.padding == "SAME_LOWER")) // 2
                high = total - low
            elif self.padding == "VALID":
                low, high = 0, min(reach - s, 0) if self.transposed else 0
            else:
                low, high = (reach - 1, 0) if self.padding == "CAUSAL" else self.padding[axis]
            lows.append(low)
            if self.transposed:
                others.append(max((size - 1) * s + reach - low - high, 0))
            else:
                others.append(max((size + low + high - reach) // s + 1, 0))
        x_size, y_size = (others, sizes) if self.transposed else (sizes, others)
        sizes = x_size, y_size, self.window, strides, dilation, lows, self.groups
        return (
            reference.Bordered(*sizes, self.modes) if self.modes else reference.Convolution(*sizes)
        )

    def inputs(self, seed=0):
        """x, w, bias and the output's gradient, channel-last."""
        conv, channels = self.convolution(), self.x[-1]
        inner = (channels // self.groups, self.features)
        if self.transposed:
            inner = (self.features // self.groups, channels)
        scale = max(prod(self.window) * channels // self.groups, 1) ** -0.5
        x = normal([seed, 0], *self.x, dtype=self.dtype)
        w = normal([seed, 1], *self.window, *inner, dtype=self.dtype, scale=scale)
        bias = normal([seed, 2], self.features, dtype=self.dtype, scale=0.5) if self.bias else None
        size = conv.x_size if self.transposed else conv.y_size
        dy = normal([seed, 3], self.x[0], *size, self.features, dtype=self.dtype)
        return x, w, bias, self.away_from_kink(x, w, bias, dy)

    def steps(self, bias):
        """Of the epilogue, as `reference_steps` takes them, by the name of their operand."""
        activation = (self.activation, reference_steps.KINDS[self.activation].constant)
        return ({} if bias is None else {"bias": ("add", bias)}) | {"alpha": activation}

    def activated(self, x):
        """The convolution's operand, and its slope."""
        return x, 1

    def keywords(self, bias, arranged):
        return {"bias": bias, "activation": self.activation}

    def gradients_of(self, bias, found):
        return found.get("bias")

    def linear(self, x, w):
        conv = self.convolution()
        return conv.dgrad(x, w) if self.transposed else conv.fprop(x, w)

    def preactivation(self, x, w, bias):
        return self.linear(x, w) + (0 if bias is None else np.asarray(bias, np.float64))

    def values(self, x, w, bias):
        z = self.linear(self.activated(x)[0], w)
        return reference_steps.values(self.steps(bias).values(), z)

    def away_from_kink(self, x, w, bias, dy):
        """Rounding may put a value on either side of a kink, so no gradient comes through there."""
        if not (kinks := reference_steps.KINDS[self.activation].kinks):
            return dy
        z = self.values(x, w, bias)[list(self.steps(bias)).index("alpha")]
        return (dy * np.all([np.abs(z - kink) > 0.05 for kink in kinks], 0)).astype(dy.dtype)

    def _pulled_back(self, x, w, bias, dy):
        steps, values = self.steps(bias), self.values(x, w, bias)
        dz, terms = reference_steps.pull_back(list(steps.values()), dy, values[0])
        return values[-1], dz, {name: terms[i] for i, name in enumerate(steps) if i in terms}

    def expected(self, x, w, bias, dy):
        """y, dx, dw and the bias gradient."""
        conv, (a, slope) = self.convolution(), self.activated(x)
        y, dz, terms = self._pulled_back(x, w, bias, dy)
        if self.transposed:
            da, dw = conv.fprop(dz, w), conv.wgrad(dz, a)
        else:
            da, dw = conv.dgrad(dz, w), conv.wgrad(a, dz)
        shapes = {name: np.shape(p) for name, (_, p) in self.steps(bias).items()}
        sums = {name: reference_steps.summed_to(shapes[name], terms[name]) for name in terms}
        return y, da * slope, dw, self.gradients_of(bias, sums)

    def tangent(self, primals, dots):
        (x, w, bias), (x_dot, w_dot, bias_dot) = primals, dots
        a, slope = self.activated(x)
        z_dot = self.linear(np.asarray(x_dot, np.float64) * slope, w) + self.linear(a, w_dot)
        _, factor, terms = self._pulled_back(x, w, bias, np.ones_like(z_dot))
        moved = self.steps(bias_dot)
        return z_dot * factor + sum(
            terms[name] * reference_steps.lined_up(moved[name][1], z_dot.ndim) for name in terms
        )

    def layer(self, x, w, bias):
        """Channel-last on the outside, whatever the layout of the call."""
        names = ("strides", "padding", "dilation", "groups", "precision", "implementation")
        keywords = {name: getattr(self, name) for name in names}
        keywords |= {"padding_mode": self.modes} if self.modes else {}
        function = jcc.conv
        if self.transposed:
            function = jcc.conv_transpose
            keywords |= {"transpose_kernel": True, "use_consistent_padding": True}
        if self.layout is None:
            return function(self._given(x, -1), w, **self.keywords(bias, lambda y: y), **keywords)
        spatial = "012"[: self.rank]
        data, weights = f"N{spatial}C", f"{spatial}IO"
        x = jnp.transpose(x, [data.index(axis) for axis in self.layout[0]])
        w = jnp.transpose(w, [weights.index(axis) for axis in self.layout[1]])
        x = self._given(x, self.layout[0].index("C"))
        order = [data.index(axis) for axis in self.layout[2]]
        keywords |= self.keywords(bias, lambda y: jnp.transpose(y, order))
        return function(x, w, dimension_numbers=self.layout, **keywords).transpose(
            np.argsort(order)
        )

    def _given(self, x, axis):
        return tuple(jnp.split(x, np.cumsum(self.parts)[:-1], axis)) if self.parts else x

    def step(self, x, w, bias, dy):
        y, pullback = jax.vjp(self.layer, x, w, bias)
        return y, *pullback(dy)

    def first_step(self, x, w, bias, dy):
        """As a network's first layer, whose x has no gradient."""
        y, pullback = jax.vjp(lambda w, bias: self.layer(x, w, bias), w, bias)
        return y, *pullback(dy)

    def noise(self, dy):
        """dw and the bias gradient sum about this much, and may be a handful of values."""
        return np.sqrt(np.sum(np.asarray(dy, np.float64) ** 2) / max(self.features, 1)) / 2

    def compare(self, found, expected, dy):
        noise = self.noise(dy)
        scales = {"y": 1.0, "dx": 0.5, "dw": noise, "dbias": noise}
        for (what, scale), value, want in zip(scales.items(), found, expected, strict=True):
            if want is not None:
                assert value.dtype == self.dtype, f"{what} is {value.dtype}"
                assert_close(value, want, self.kind, what, scale)

    def check(self, seed=0):
        inputs = self.inputs(seed)
        with jax.enable_x64(self.dtype == "float64"):
            self.compare(jax.jit(self.step)(*inputs), self.expected(*inputs), inputs[3])


def random_case(rng):
    """Small, with every family, awkward sizes and any layout."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank = pick(1, 1, 2, 2, 2, 3)
    family = pick("dense", "dense", "narrow", "thin", "depthwise", "grouped")
    groups = 1
    if family == "dense":
        channels, features = pick(8, 16, 24, 40, 64), pick(8, 16, 32, 72)
    elif family == "narrow":
        channels, features = pick(5, 6, 7, 12, 20), pick(5, 6, 9, 10, 33)
    elif family == "thin":
        channels, features = rng.permutation([pick(1, 2, 3, 4), pick(1, 2, 3, 8, 11, 24, 70)])
    elif family == "depthwise":
        groups = channels = pick(2, 3, 8, 12, 20, 36)
        features = channels * pick(1, 1, 1, 2, 3)
    else:
        groups = pick(2, 3, 4, 6)
        channels, features = groups * pick(2, 3, 4, 8), groups * pick(1, 2, 4, 5, 8)
    sizes = [int(rng.integers(1, (60, 20, 9)[rank - 1])) for _ in range(rank)]
    window = tuple(pick(1, 2, 3, 3, *((4, 5, 7) if rank < 3 else ())) for _ in range(rank))
    strides = tuple(pick(1, 1, 1, 2, 2, 3, k) for k in window)
    dilation = tuple(pick(1, 1, 1, 1, 2, 3, 8) for _ in range(rank))
    transposed = pick(False, False, False, True)
    padding = pick("SAME", "SAME", "VALID", None, None)
    if padding is None:
        # Neither direction may crop more than there is.
        padding = tuple(
            (int(rng.integers(-((size - 1) // 2), 4)), int(rng.integers(-((size - 1) // 2), 4)))
            for size in (min(size, 5) for size in sizes)
        )
        if transposed:
            padding = tuple(
                tuple(min(p, (n - 1) // 2) for p in pair) for pair, n in zip(padding, sizes)
            )
    elif padding == "SAME" and not transposed:
        padding = pick("SAME", "SAME", "SAME_LOWER", "CAUSAL" if rank == 1 else "SAME")
    spatial = "012"[:rank]
    layout = pick(None, None, (f"NC{spatial}", f"OI{spatial}", f"NC{spatial}"), "any")
    if layout == "any":
        # The strides follow the order of the weights' spatial axes, so those stay in order.
        weights = list(spatial)
        for letter in "IO":
            weights.insert(rng.integers(len(weights) + 1), letter)
        x_order, y_order = ("".join(rng.permutation(list(f"NC{spatial}"))) for _ in range(2))
        layout = (x_order, "".join(weights), y_order)
    return Case(
        (pick(1, 2, 3, 5), *sizes, int(channels)),
        window,
        int(features),
        strides,
        padding,
        dilation,
        groups,
        activation=pick(*reference_steps.ACTIVATIONS),
        bias=pick(True, True, False),
        dtype=pick("bfloat16", "bfloat16", "float16", "float32", "float32", "float64"),
        precision=pick("default", "highest"),
        transposed=transposed,
        layout=layout,
    )
