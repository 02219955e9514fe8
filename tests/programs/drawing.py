"""Draws a small program: convolutions among views, arithmetic, shared values and nested calls.

Each part takes a `Draw`, the current value and the `Scope`, and gives the next value. All values
have the elements of a cube, so a step along a wrong axis is no error, but a wrong number.
"""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_conv._model.kinds import ACTIVATIONS

from ..support.cases import normal

CUBE = (4, 4, 4, 4)
SHAPES = [CUBE, (1, *CUBE), (4, 16, 4), (64, 4), (4, 4, 16), (4, 4, 4, 2, 2), (2, 8, 4, 1, 4)]
# 16-bit rounding moves values across a kink, and then no two programs' gradients agree.
KINKED = ("relu", "leaky_relu", "elu", "relu6", "hard_sigmoid", "hard_swish", "prelu")
KINKED += ("maximum", "leaky_maximum", "strict_leaky_relu")
MAX_DEPTH = 2


class Scope(NamedTuple):
    weights: Any
    numbers: Any  # Near 1, to cut biases, scales and parameters from.
    earlier: tuple


def inputs(seed):
    """A value and a scope, of numbers that every dtype holds exactly."""
    x, other = (normal([seed, i], *CUBE) for i in range(2))
    weights = normal([seed, 2], 2, 3, 3, 4, 4, scale=0.15)
    scope = Scope(weights, 1 + normal([seed, 3], 2 * prod(CUBE), scale=0.2), (other,))
    return jax.tree.map(lambda array: np.round(array * 32) / 32, (x, scope))


@dataclass
class Draw:
    rng: np.random.Generator
    narrow: Any  # The dtype that casts go to and from.
    smooth: bool
    depth: int = 0

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def function(self, length):
        """Of a value and a scope. It draws the same parts whenever it is traced."""
        seed = self.rng.integers(2**32)

        def function(h, scope):
            draw = Draw(np.random.default_rng(seed), self.narrow, self.smooth, self.depth + 1)
            return sequence(draw, h, scope, length)[0].reshape(h.shape).astype(h.dtype)

        return function


def program(seed, narrow, smooth):
    def run(x, scope):
        draw = Draw(np.random.default_rng(seed), narrow, smooth)
        h, scope = sequence(draw, x.astype(narrow), scope, draw.one_of(0, 1, 2))
        h, scope = sequence(draw, layer(draw, h, scope), scope, draw.one_of(0, 1, 3))
        return (h, draw.one_of(*scope.earlier)) if draw.chance(0.2) else (h,)

    return run


def sequence(draw, h, scope, length):
    parts = [layer, view, arithmetic, activation] * 2 + [convolution, cast, reduction, norm]
    parts += [nested] * 3 * (draw.depth < MAX_DEPTH)
    for _ in range(length):
        scope = scope._replace(earlier=(*scope.earlier, h))
        h = discard(draw, draw.one_of(*parts)(draw, h, scope), scope)
    return h, scope


def layer(draw, h, scope):
    """Parts drawn freely seldom line up as a long list of steps."""
    h = convolution(draw, activation(draw, h, scope) if draw.chance(0.3) else h, scope)
    if draw.chance(0.4):
        h = norm(draw, draw.one_of(view, affine, cast)(draw, h, scope), scope)
    for _ in range(draw.one_of(2, 3, 5)):
        h = draw.one_of(
            view, view, affine, affine, affine, arithmetic, activation, activation, cast
        )(draw, discard(draw, h, scope), scope)
    return norm(draw, h, scope) if draw.chance(0.15) else h


def discard(draw, h, scope):
    """Now and then computes something from the value that nothing reads."""
    if draw.chance(0.1):
        draw.one_of(
            lambda: affine(draw, affine(draw, h, scope), scope),
            lambda: jax.jit(lambda h: (h * h, 0))(h),
            lambda: draw.one_of(arithmetic, activation, norm, convolution)(draw, h, scope),
        )()
    return h


def norm(draw, h, scope):
    """Or a gate. Most are over the axes that are spatial after a convolution."""
    h = cast(draw, h, scope).reshape(draw.one_of(h.shape, CUBE, CUBE, (4, 4, 4, 2, 2)))
    usual = [(0, 1, 2), (1, 2), (1, 2, -1), (0, 2, 3)] * (h.ndim > 3)
    axes = draw.one_of(*usual * 2, None, -1, -1, -1, 1, (0, 1))
    axes = sorted({axis % h.ndim for axis in axes}) if isinstance(axes, tuple) else axes
    mean = partial(jnp.mean, axis=axes, keepdims=True)
    if isinstance(axes, list) and draw.chance(0.25):
        mean = partial(_mean_by_axes, draw.rng.permutation(axes).tolist())
    centred = h - mean(h)
    spread = draw.one_of(
        lambda: mean(h * h),
        lambda: mean(centred**2),
        lambda: mean(centred * (h - mean(h))),
        lambda: jnp.var(h, axes, keepdims=True),
        lambda: jax.nn.sigmoid(mean(h)),
    )()
    spread = lax.stop_gradient(spread) if draw.chance(0.1) else spread
    top = draw.one_of(centred, centred, h)
    result = draw.one_of(top * lax.rsqrt(spread + 1), top / jnp.sqrt(spread + 1))
    return result + centred if draw.chance(0.1) else result


def _mean_by_axes(axes, h):
    for axis in axes:
        h = h.mean(axis, keepdims=True)
    return h


def affine(draw, h, scope):
    operation = draw.one_of(jnp.add, jnp.subtract, jnp.multiply)
    return operation(h, parameter(draw, h, scope))


def convolution(draw, h, scope):
    """There are few shapes, since a GPU plans and compiles for each."""
    h, both = h.reshape(CUBE), scope.weights.astype(h.dtype)
    w = both[draw.one_of(0, 1)]

    def conv(x, w, padding="SAME", layout="NHWC", **keywords):
        numbers = (layout, "HWIO", layout)
        return lax.conv_general_dilated(
            x, w, (1, 1), padding, dimension_numbers=numbers, **keywords
        )

    def padded():
        widths = [(0, 0), draw.one_of((1, 1), (2, 0)), (1, 1), (0, 0)]
        return conv(jnp.pad(h, widths, constant_values=draw.one_of(0, 0, 1)), w, "VALID")

    def bordered():
        x = draw.one_of(h, h[:, :2, 1:3].repeat(2, 1).repeat(2, 2))
        for axis in draw.one_of((1, 2), (2, 1)):
            widths = [
                draw.one_of((1, 1), (2, 0), (0, 2)) if i == axis else (0, 0) for i in range(4)
            ]
            x = jnp.pad(x, widths, draw.one_of("constant", "reflect", "wrap", "edge", "symmetric"))
        return conv(x, w, "VALID")

    def joined():
        layout, axis = draw.one_of(("NHWC", 3), ("NHWC", 3), ("NCHW", 1))
        x = jnp.concatenate([h, draw.one_of(h, jnp.tanh(h), conv(h, w, layout=layout))], axis)
        layer = partial(conv, w=jnp.concatenate(both, 2), layout=layout)
        if draw.chance(0.5):
            return layer(x)
        axes = tuple(i for i in range(draw.one_of(0, 1), 4) if i != axis)
        y = layer(x * lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + 1))
        return y + layer(x) if draw.chance(0.5) else y

    def cropped():
        y = draw.one_of(lambda y: y, jnp.tanh, lambda y: y + w[0, 0, 0])(conv(h, w, [(2, 2)] * 2))
        rows, columns = (draw.one_of(slice(4), slice(1, 5), slice(2, 6)) for _ in range(2))
        return draw.one_of(y, y.swapaxes(1, 2))[:, rows, columns]

    def shuffled():
        wide = jnp.concatenate([*both, *both[::-1, ::-1]], -1)
        y = conv(h[:, 1:3, :2], wide) + scope.numbers[:16].astype(h.dtype)
        split = draw.one_of(y, jnp.tanh(y)).reshape(4, 2, 2, *draw.rng.permutation([2, 2, 4]))
        rows, columns, channels = sorted(range(3, 6), key=split.shape.__getitem__)
        order = draw.one_of((1, rows, 2, columns), (1, columns, 2, rows), (rows, 1, 2, columns))
        return split.transpose(0, *order, channels).reshape(CUBE)

    def gated():
        first, second = (draw.one_of(jnp.tanh, jax.nn.sigmoid, jax.nn.silu) for _ in range(2))
        wide = jnp.concatenate([*both], -1)
        if draw.one_of(False, True):
            return first(conv(h, wide[..., :4]) + 0.5) * second(conv(h, wide[..., 4:]))
        a, b = jnp.split(conv(h, wide) + scope.numbers[:8].astype(h.dtype), 2, -1)
        return draw.one_of(a, first(a)) * second(b)

    def after_a_residual():
        x = activation(draw, conv(jnp.sin(h), w) + h, scope)
        y = convolution(draw, x, scope).reshape(CUBE)
        return draw.one_of(y, y, y + x, y * x)

    def halved():
        window = draw.one_of(2, 3)
        pool = lax.reduce_window(h, -jnp.inf, lax.max, (1, window, window, 1), (1, 2, 2, 1), "SAME")
        # The choice of a maximum is a kink.
        return h[:, 1:3, :2] if draw.smooth else pool

    return draw.one_of(
        lambda: conv(h, w),
        lambda: conv(jax.image.resize(halved(), CUBE, "nearest"), w),
        lambda: conv(halved().repeat(2, 1).repeat(2, 2), w),
        lambda: conv(halved()[:, draw.one_of([0, 0, 1, 1], [0, 1, 0, 1]), :].repeat(2, 2), w),
        lambda: conv(jnp.tile(halved(), draw.one_of((2, 2), (2, 1, 2))).reshape(CUBE), w),
        lambda: conv(h, w, preferred_element_type=draw.one_of(None, jnp.float32)),
        lambda: conv(h, w, layout="NCHW"),
        lambda: conv(h, 2 * w[:, :, :1], feature_group_count=4),
        lambda: conv(h[:, :2, :2], w, [(2, 1)] * 2, lhs_dilation=(2, 2)),
        lambda: jax.vmap(lambda x: conv(x[None], w)[0])(h),
        lambda: jax.vmap(conv)(h.reshape(2, 2, 4, 4, 4), both),
        # One whose result has the shape of a bias for each sample.
        lambda: conv(h, w) + conv(h[:, :1, :1], w),
        padded,
        bordered,
        joined,
        cropped,
        shuffled,
        gated,
        after_a_residual,
    )()


def view(draw, h, scope):
    return draw.one_of(
        lambda: h.reshape(draw.one_of(*SHAPES)),
        lambda: h.transpose(draw.rng.permutation(h.ndim)),
        lambda: jnp.moveaxis(h, *draw.one_of((-1, 1), (1, -1))),
        lambda: h.swapaxes(0, -1),
        lambda: jnp.atleast_1d(h),
        lambda: lax.reshape(h, CUBE, draw.rng.permutation(h.ndim).tolist()),
        lambda: jnp.expand_dims(h.squeeze(), draw.one_of(0, 1, -1)),
        lambda: lax.broadcast_in_dim(h.reshape(CUBE), CUBE, draw.rng.permutation(4).tolist()),
        lambda: jnp.flip(h, draw.one_of(0, -1)),
    )()


def cast(draw, h, scope):
    return h.astype(draw.one_of(draw.narrow, jnp.float32))


def parameter(draw, h, scope):
    """Numbers that vary along some of the value's axes."""
    axes = draw.one_of([-1], [-1], [-1], [0, -1], [0, -1], [1], [0], [], [-2, -1], range(1, h.ndim))
    shape = [n if {i, i - h.ndim} & set(axes) else 1 for i, n in enumerate(h.shape)]
    start = draw.rng.integers(prod(CUBE))
    numbers = scope.numbers[start : start + prod(shape)]
    numbers = numbers.astype(draw.one_of(h.dtype, h.dtype, jnp.float32))
    return draw.one_of(
        lambda: numbers.reshape(shape),
        lambda: numbers.reshape(shape[::-1]).T,
        lambda: jnp.broadcast_to(numbers.reshape(shape), h.shape),
        lambda: jnp.tile(numbers.reshape(shape), np.floor_divide(h.shape, shape).tolist()),
    )()


def arithmetic(draw, h, scope):
    def shared():
        value = draw.one_of(*scope.earlier)
        return (view(draw, value, scope) if draw.chance(0.2) else value).reshape(h.shape)

    other, operations = draw.one_of(
        (lambda: parameter(draw, h, scope), (jnp.add, jnp.multiply, jnp.subtract)),
        (
            lambda: draw.one_of(0.5, -1.25, 1, 0, lax.rsqrt(2.0) - 1),
            (jnp.add, jnp.multiply, jnp.subtract),
        ),
        (shared, (jnp.add, jnp.add, jnp.subtract)),
        (lambda: jnp.tanh(shared()), (jnp.add, jnp.multiply)),
        (lambda: convolution(draw, shared(), scope).reshape(h.shape), (jnp.add,)),
    )
    operands = h, other()
    result = draw.one_of(*operations)(*operands[:: draw.one_of(1, -1)])
    return result / 1.5 if draw.chance(0.1) else result


def activation(draw, h, scope):
    if draw.chance(0.2):
        # Near misses of the table's.
        smooth = [lambda z: z * jax.nn.sigmoid(1.7 * z), lambda z: z * jnp.tanh(z), jnp.sin]
        kinked = [lambda z: jnp.maximum(z, 0.5), lambda z: jnp.where(z > 0, 0.5 * z, z)]
        return draw.one_of(*smooth, *kinked * (not draw.smooth))(h)
    row = ACTIVATIONS[draw.one_of(*(k for k in ACTIVATIONS if not (draw.smooth and k in KINKED)))]
    if row.operand_gradient:
        return row.function(h, parameter(draw, h, scope))
    return row.function(h, draw.one_of(0.25, 1.0, -0.5)) if row.constant else row.function(h)


def reduction(draw, h, scope):
    axes = draw.one_of(0, -1, tuple(range(1, h.ndim - 1)), None)
    reduced = jnp.mean(h, axes, keepdims=True)
    return draw.one_of(h, draw.one_of(*scope.earlier).reshape(h.shape)) - reduced


def nested(draw, h, scope):
    f = draw.function(draw.one_of(1, 2, 3))
    wrappers = [_jit, _jit, _checkpoint, _cond, _scan, _own_jvp]
    # JAX cannot take a custom_vjp in forward mode, which an enclosing rule might ask for.
    wrappers += [_own_vjp, _gradient] * (draw.depth == 0)
    return draw.one_of(*wrappers)(draw, f)(h, scope)


def _jit(draw, f):
    return jax.jit(f)


def _checkpoint(draw, f):
    return jax.checkpoint(f)


def _cond(draw, f):
    return partial(lax.cond, jnp.asarray(draw.chance(0.5)), f, draw.function(1))


def _scan(draw, f):
    return lambda h, scope: lax.scan(lambda h, _: (f(h, scope), None), h, length=2)[0]


def _own_jvp(draw, f):
    """The rule is another function's, so that losing it shows."""
    ruled = jax.custom_jvp(f)
    other = draw.function(2)
    ruled.defjvp(lambda primals, tangents: (f(*primals), jax.jvp(other, primals, tangents)[1]))
    return ruled


def _own_vjp(draw, f):
    ruled = jax.custom_vjp(f)
    other = draw.function(2)
    ruled.defvjp(lambda *args: (f(*args), args), lambda args, dy: jax.vjp(other, *args)[1](dy))
    return ruled


def _gradient(draw, f):
    return lambda h, scope: jax.vjp(lambda h: f(h, scope), h)[1](jnp.tanh(h))[0]
