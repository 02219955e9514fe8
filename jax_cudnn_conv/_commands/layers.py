"""Layers that stand for each family of engines, and their errors and times beside lax."""

import time
from collections.abc import Callable, Sequence
from math import prod
from statistics import median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._api.ops import conv, conv_transpose
from .._explain import explain
from .._model.geometry import Shape
from .._runtime import is_nvidia

Function = Callable[..., Any]


class Layer(NamedTuple):
    """A convolution, a bias and a sigmoid."""

    name: str
    x: Shape
    window: Shape
    features: int
    stride: int = 1
    groups: int = 1
    transposed: bool = False

    def ours(self, x: Array, w: Array, bias: Array) -> Array:
        function: Function = conv_transpose if self.transposed else conv
        return function(x, w, bias, activation="sigmoid", strides=self.stride, groups=self.groups)

    def in_lax(self, x: Array, w: Array, bias: Array, precision: str | None = None) -> Array:
        axes = "DHW"[-len(self.window) :]
        specs, strides = (f"N{axes}C", f"{axes}IO", f"N{axes}C"), (self.stride,) * len(axes)
        if self.transposed:
            y = lax.conv_transpose(x, w, strides, "SAME", None, specs, precision=precision)
        else:
            y = lax.conv_general_dilated(
                x, w, strides, "SAME", None, None, specs, self.groups, precision=precision
            )
        return jax.nn.sigmoid(y + bias)

    def for_a_cpu(self) -> "Layer":
        return self._replace(x=(2, *(min(size, 8) for size in self.x[1:-1]), self.x[-1]))


LAYERS = (
    Layer("3x3", (64, 56, 56, 64), (3, 3), 64),
    Layer("3x3 wide", (128, 14, 14, 256), (3, 3), 256),
    Layer("3x3 strided", (32, 56, 56, 128), (3, 3), 128, stride=2),
    Layer("1x1", (32, 56, 56, 64), (1, 1), 256),
    Layer("stem", (32, 224, 224, 3), (7, 7), 64, stride=2),
    Layer("mask head", (8, 256, 256, 32), (1, 1), 1),
    Layer("grouped", (32, 56, 56, 128), (3, 3), 128, groups=32),
    Layer("depthwise 3x3", (32, 56, 56, 144), (3, 3), 144, groups=144),
    Layer("depthwise 7x7", (32, 56, 56, 96), (7, 7), 96, groups=96),
    Layer("depthwise 1D", (8, 2048, 1024), (4,), 1024, groups=1024),
    Layer("3D", (2, 48, 48, 48, 32), (3, 3, 3), 32),
    Layer("transposed", (32, 32, 32, 128), (4, 4), 64, stride=2, transposed=True),
)


class Measurement(NamedTuple):
    errors: dict[str, float]  # Relative to the norm, against lax in full float32.
    microseconds: float
    lax_microseconds: float
    engines: list[str]


def measure(layer: Layer, dtype: str, devices: Sequence[jax.Device]) -> Measurement:
    """Of the forward and backward passes. Each device gets the layer's whole batch."""
    inputs = _inputs(layer, dtype, devices)
    ours, theirs = _both_passes(layer.ours), _both_passes(layer.in_lax)
    exact = _both_passes(lambda x, w, bias: layer.in_lax(x, w, bias, "highest"))
    expected = exact(*(array.astype(jnp.float32) for array in inputs))
    errors = {
        name: float(np.linalg.norm(np.float32(found) - np.asarray(want)) / np.linalg.norm(want))
        for name, found, want in zip(("y", "dx", "dw", "dbias"), ours(*inputs), expected)
    }
    calls = 20 if is_nvidia(devices[0]) else 2
    return Measurement(
        errors,
        _microseconds(ours, inputs, calls),
        _microseconds(theirs, inputs, calls),
        [row.reason or row.engine for row in explain(ours, *inputs)],
    )


def _inputs(layer: Layer, dtype: str, devices: Sequence[jax.Device]) -> list[Array]:
    """x, w, the bias and dy."""
    x = (layer.x[0] * len(devices), *layer.x[1:])
    w = (*layer.window, x[-1] // layer.groups, layer.features)
    shapes = [x, w, w[-1:]]
    types = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    shapes.append(jax.eval_shape(layer.in_lax, *types).shape)
    mesh, random = Mesh(np.array(devices), "batch"), np.random.default_rng(0)
    x_values, w_values, bias, dy = (random.standard_normal(shape, np.float32) for shape in shapes)
    w_values *= prod(w[:-1]) ** -0.5
    # Or one feature's bias gradient may cancel by chance, and its rounding look like a fault.
    dy += 8 * prod(dy.shape[:-1]) ** -0.5
    return [
        jax.device_put(
            values.astype(jnp.dtype(dtype)),
            NamedSharding(mesh, PartitionSpec(axis)) if len(devices) > 1 else devices[0],
        )
        for values, axis in ((x_values, "batch"), (w_values, None), (bias, None), (dy, "batch"))
    ]


def _both_passes(layer: Function) -> Function:
    @jax.jit
    def step(x: Array, w: Array, bias: Array, dy: Array) -> tuple[Array, ...]:
        y, pullback = jax.vjp(layer, x, w, bias)
        y, dy = lax.optimization_barrier((y, dy))
        return y, *pullback(dy)

    return step


def _microseconds(step: Function, inputs: list[Array], calls: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = step(*inputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls * 1e6

    once()
    return median(once() for _ in range(5))
