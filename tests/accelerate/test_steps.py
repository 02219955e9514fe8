"""Which equations around a convolution become its steps."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu, sigmoid, silu
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_cudnn_conv as jcc
from jax_cudnn_conv._accelerate import templates
from jax_cudnn_conv._model.kinds import ACTIVATIONS
from jax_cudnn_conv._model.steps import MAX_STEPS

from ..support.cases import assert_trees_close, normal
from ..support.norms import assert_same, problems_of
from ..support.platforms import cuda_text, problems_in
from .test_accelerate import KEY, conv, exact, fused  # noqa: F401

pytestmark = pytest.mark.usefixtures("exact")

F32, BF16 = jnp.float32, jnp.bfloat16
# Every axis is as long as the others, so a step along a wrong one is no error, but a wrong number.
X, R, W = normal(0, 4, 4, 4, 4), normal(1, 4, 4, 4, 4), normal(2, 3, 3, 4, 4, scale=0.3)
B = 1 + normal(3, 4, scale=0.2)


def steps(fn, *args):
    """As `fused` gives them, with a comma between layers, but without compiling."""
    return ", ".join(
        " ".join([*(f"input_{s.kind}" for s in p.prologue), *(s.label for s in p.epilogue)])
        for p in problems_of(fn, *args)
    )


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_activation_of_the_table_is_found(kind, dtype):
    row = ACTIVATIONS[kind]

    def fn(x, w, b):
        extra = [0.25] if row.constant else [b] if row.operand_gradient else []
        return row.function(conv(row.function(x, *extra), w) + b, *extra)

    args = [array.astype(jnp.dtype(dtype)) for array in (X, W, B)]
    expected = f"input_{kind} " * (not row.operand_gradient) + f"bias {kind}"
    assert steps(fn, *args) == expected
    assert steps(jax.vmap(fn), *(np.stack([array] * 2) for array in args)) == expected
    if dtype == "float32":
        assert_same(fn, *args)


SPELLINGS = [
    ("sigmoid", lambda z, a: 1 / (1 + jnp.exp(-z))),
    ("silu", lambda z, a: z / (jnp.exp(-z) + 1)),
    ("gelu", lambda z, a: 0.5 * z * (1 + jnp.tanh(0.7978845608 * (z + 0.044715 * z * z * z)))),
    ("gelu_exact", lambda z, a: 0.5 * z * (1 + lax.erf(z / 2**0.5))),
    ("gelu", lambda z, a: z * (1 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (z + 0.044715 * z**3))) / 2),
    ("gelu_exact", lambda z, a: 0.5 * z * (1 + lax.erf(z / jnp.sqrt(2)))),
    ("gelu", lambda z, a: 0.5 * z * (1 + jnp.tanh(z * 0.7978845608 * (1 + 0.044715 * z * z)))),
    ("softplus", lambda z, a: jnp.log(jnp.exp(z) + 1)),
    ("softplus", lambda z, a: jnp.log1p(jnp.exp(z))),
    ("mish", lambda z, a: jnp.tanh(jnp.log(jnp.exp(z) + 1)) * z),
    ("mish", lambda z, a: z * jnp.tanh(jnp.log1p(jnp.exp(z)))),
    ("leaky_relu", lambda z, a: jnp.where(z < 0, z * 0.2, z)),
    ("hard_swish", lambda z, a: z * jax.nn.relu6(z + 3) / 6),
    ("leaky_relu", lambda z, a: jnp.where(z >= 0, z, z * -0.3)),
    ("leaky_relu", lambda z, a: nn.leaky_relu(z)),
    ("elu", lambda z, a: jnp.where(z > 0, z, jnp.exp(z) - 1)),
    ("snake", lambda z, a: z + (1 / (a + 1e-9)) * jnp.square(jnp.sin(z * a))),
    ("snake", lambda z, a: jnp.reciprocal(a + 1e-9) * jnp.sin(a * z) ** 2.0 + z),
    ("snake", lambda z, a: z + jnp.sin((a := jnp.exp(a)) * z) ** 2 / (a + 1e-9)),
    ("snake", lambda z, a: z + jnp.sin(2 * z) ** 2 / 2),
    ("prelu", lambda z, a: jax.nn.leaky_relu(z, a)),
    ("prelu", lambda z, a: jnp.where(z < 0, z * a[0], z)),
    ("prelu", lambda z, a: nn.PReLU().apply({"params": {"negative_slope": a[0]}}, z)),
    ("maximum", lambda z, a: jnp.maximum(0.0, z)),
    ("maximum", lambda z, a: jnp.clip(z, min=0)),
    ("maximum", lambda z, a: lax.max(z, jnp.zeros_like(z))),
    ("leaky_maximum", lambda z, a: jnp.maximum(0.2 * z, z)),
    ("leaky_maximum", lambda z, a: jnp.maximum(z, z * 3)),
    ("leaky_maximum", lambda z, a: jnp.maximum(z, z * -0.5)),
    ("strict_leaky_relu", lambda z, a: jnp.where(z > 0, z, 0.1 * z)),
    ("strict_leaky_relu", lambda z, a: jnp.where(z <= 0, 0.1 * z, z)),
    # Another function, or another derivative at 0.
    ("", lambda z, a: z + jnp.sin(a * z) ** 2 / (a[::-1] + 1e-9)),
    ("", lambda z, a: z + jnp.sin(a * z) ** 2 / (a[:, None] + 1e-9)),
    ("", lambda z, a: z + jnp.sin(a * z) ** 2 / (a + 0.1)),
    ("", lambda z, a: jnp.where(z > 0, z, a * z)),
    ("", lambda z, a: jnp.maximum(z, 0.1)),
    ("", lambda z, a: jnp.maximum(z, a * z)),
    ("", lambda z, a: jnp.log(2 + jnp.exp(z))),
    ("", lambda z, a: z * sigmoid(1.702 * z)),
    ("", lambda z, a: jax.nn.elu(z, -1.0)),
]


@pytest.mark.parametrize(("kind", "activation"), SPELLINGS)
def test_spellings(kind, activation):
    def fn(x, w, a):
        return activation(conv(x, w), a)

    assert steps(fn, X, W, B) == kind
    assert steps(fn, *(array.astype(BF16) for array in (X, W, B))) == kind
    if kind:
        assert_same(fn, X, W, B)


KINKED = [(kind, activation) for kind, activation in SPELLINGS if "relu" in kind or "max" in kind]


@pytest.mark.parametrize(("kind", "activation"), KINKED)
def test_the_slope_at_the_kink_is_that_of_the_spelling(backend, kind, activation):
    def fn(x, w, a):
        return activation(conv(activation(x, a), w), a)

    # One sample is blank, so all of its values are at the kink, before and after the layer.
    assert_same(fn, X * (np.arange(4) > 0)[:, None, None, None].astype(X.dtype), W, B)


def channels_first(x):
    return x.transpose(0, 3, 1, 2)


def shuffled(z):
    return z.reshape(4, 4, 4, 2, 2).transpose(0, 1, 3, 2, 4).reshape(4, 8, 4, 2)


def with_closed_over_weights(x, w, b, r):
    y, same, _ = jax.jit(lambda x: (conv(x, jnp.asarray(W)), x, 1.0))(x)
    return relu(y + same)


PROGRAMS = {
    "residual_first": (lambda x, w, b, r: relu(r + (conv(x, w) + b)), "bias residual relu"),
    "residual_last": (lambda x, w, b, r: relu(conv(x, w) - b) + r, "bias relu residual"),
    "residual_made_later": (lambda x, w, b, r: conv(x, w) + jnp.cumsum(r, 1), "residual"),
    "residual_scaled": (lambda x, w, b, r: (0.1 * conv(x, w) + x) / 3, "scale residual scale"),
    "scaled_by_a_root": (lambda x, w, b, r: (conv(x, w) + x) / jnp.sqrt(2), "residual scale"),
    "scaled_by_a_traced_root": (lambda x, w, b, r: (conv(x, w) + x) / jnp.sqrt(b[0]), "residual"),
    "two_meet": (lambda x, w, b, r: relu(conv(x, w) + (conv(r, w) + b)), "bias, residual relu"),
    "two_meet_through_views": (
        lambda x, w, b, r: relu(conv(x, w)[None] + conv(r, w)[None]),
        ", residual relu",
    ),
    "film": (lambda x, w, b, r: conv(x, w) * r[:, :1, :1] + x[:, :1, :1], "scale bias"),
    "traced_scalar": (lambda x, w, b, r: conv(x, w) * b[0], "scale"),
    "by_sample_alone": (lambda x, w, b, r: conv(x, w) * b[:, None, None, None], "scale"),
    "too_many": (
        lambda x, w, b, r: sum([b] * (MAX_STEPS + 1), conv(x, w)),
        " ".join(["bias"] * MAX_STEPS),
    ),
    "subtracted_from": (lambda x, w, b, r: b - conv(x, w), ""),
    "along_a_row": (lambda x, w, b, r: conv(x, w) + b[:, None], ""),
    "shared_by_the_batch": (lambda x, w, b, r: conv(x, w) + r[:1], ""),
    "gate": (lambda x, w, b, r: conv(x, w) * r, ""),
    "transposed": (lambda x, w, b, r: channels_first(conv(x, w)) + b[:, None, None], "bias"),
    "transposed_across": (lambda x, w, b, r: relu(channels_first(conv(x, w)) + b), ""),
    "transposed_by_a_broadcast": (
        lambda x, w, b, r: (
            lax.broadcast_in_dim(conv(x, w), (1, *x.shape), (1, 2, 4, 3)) + b[:, None]
        ),
        "",
    ),
    "transposed_across_by_a_broadcast": (
        lambda x, w, b, r: lax.broadcast_in_dim(conv(x, w), (1, *x.shape), (1, 2, 4, 3)) + b,
        "",
    ),
    "bias_transposed_by_a_broadcast": (
        lambda x, w, b, r: conv(x, w) + lax.broadcast_in_dim(r[0, 0], x.shape, (3, 0)),
        "residual",
    ),
    "shuffled": (lambda x, w, b, r: relu(shuffled(conv(x, w)) + b[:2]), "bias relu"),
    "residual_transposed_for_us": (lambda x, w, b, r: channels_first(conv(x, w)) + r, ""),
    "residual_transposed_like_x": (
        lambda x, w, b, r: channels_first(conv(x.transpose(0, 2, 3, 1), w)) + r,
        "residual",
    ),
    "convolution_in_a_jit": (lambda x, w, b, r: relu(jax.jit(conv)(x, w) + b), "bias relu"),
    "steps_in_a_jit": (
        lambda x, w, b, r: jax.jit(lambda z: relu(z + b))(jax.jit(conv)(x, w)),
        "bias relu",
    ),
    "given_to_a_jit_that_ignores_it": (
        lambda x, w, b, r: jax.jit(lambda y, _: jnp.cumsum(y, 1))(relu(z := conv(x, w)), z),
        "relu",
    ),
    "jit_with_constants": (with_closed_over_weights, "residual relu"),
    "input_of_the_function": (lambda x, w, b, r: conv(silu(x), w), "input_silu"),
    "input_before_a_pad": (
        lambda x, w, b, r: conv(jnp.pad(sigmoid(x), [(0, 0), (2, 0), (0, 1), (0, 0)]), w),
        "input_sigmoid",
    ),
    "input_with_another_reader": (
        lambda x, w, b, r: (h := x * r) + conv(relu(h), w),
        "input_relu residual",
    ),
    "input_made_on_the_fly": (lambda x, w, b, r: conv(relu(x * r), w), ""),
    "input_activation_read_twice": (lambda x, w, b, r: (conv(h := relu(x), w), h), ""),
    "between_two": (lambda x, w, b, r: conv(relu(conv(x, w)), w), "relu, "),
    "then_a_sum": (lambda x, w, b, r: silu(conv(x, w) + b).sum(1), "bias"),
    "then_a_sum_with_nothing_saved": (lambda x, w, b, r: relu(conv(x, w)).sum(1), "relu"),
    "scale_then_more": (lambda x, w, b, r: jnp.sin(conv(x, w) * b), ""),
    "residual_then_more": (lambda x, w, b, r: jnp.sin(conv(x, w) + r), "residual"),
    "residual_made_on_the_fly": (lambda x, w, b, r: jnp.sin(conv(x, w) + r * r), ""),
}


@pytest.mark.parametrize(("fn", "expected"), PROGRAMS.values(), ids=PROGRAMS)
def test_programs(fn, expected):
    assert steps(fn, X, W, B, R) == expected
    assert_same(fn, X, W, B, R)


def wide_conv(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, 1, 1, None, F32)


CASTS = {
    "widened": (lambda x, w, b: relu(conv(x, w)).astype(F32), "relu", BF16),
    "float32_steps": (lambda x, w, b: relu(conv(x, w) + b), "bias relu", F32),
    "and_back": (lambda x, w, b: relu((conv(x, w) * b).astype(BF16)), "scale relu", BF16),
    "float32_steps_then_a_sum": (lambda x, w, b: (conv(x, w) + b).sum(1), "", BF16),
    "float32_alpha": (lambda x, w, b: ACTIVATIONS["snake"].function(conv(x, w), b), "snake", F32),
    "preferred": (lambda x, w, b: wide_conv(x, w) + b, "bias", F32),
    "preferred_and_back": (lambda x, w, b: (wide_conv(x, w) + x).astype(BF16), "residual", BF16),
    "another_type": (lambda x, w, b: relu(conv(x, w).astype(jnp.float16)), "", BF16),
}


@pytest.mark.parametrize(("fn", "expected", "written"), CASTS.values(), ids=CASTS)
def test_casts(fn, expected, written):
    args = X.astype(BF16), W.astype(BF16), B
    assert steps(fn, *args) == expected
    assert [problem.result_dtype for problem in problems_of(fn, *args)] == [written]
    assert_same(fn, *args, kind="bfloat16")


def test_a_float32_bias_has_a_float32_gradient():
    model = nn.Conv(4, (1, 1), dtype=BF16)
    x = np.ones((1, 1, 257, 4), np.float32)  # bfloat16 has no 257.
    variables = model.init(KEY, x)
    gradient = jax.grad(jcc.accelerate(lambda v: model.apply(v, x).astype(F32).sum()))
    np.testing.assert_array_equal(jax.jit(gradient)(variables)["params"]["bias"], 257)


@pytest.mark.ampere
@pytest.mark.parametrize(("cast", "read_as"), [(True, "bfloat16"), (False, "float32")])
def test_cudnn_is_given_a_rounded_bias_only_if_the_program_rounds_it(cast, read_as):
    x, w, bias = normal(0, 2, 8, 64, dtype=BF16), normal(1, 3, 64, 64, dtype=BF16), normal(2, 64)

    def layer(x, w, bias):
        z = lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
        return jax.nn.relu(z + (bias.astype(BF16) if cast else bias)).astype(BF16)

    (problem,) = problems_in(cuda_text(jcc.accelerate(layer), x, w, bias))
    assert f'["operand0","{read_as}"]' in problem


class Block(nn.Module):
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        layer = partial(nn.Conv, 4, (3, 3), dtype=self.dtype)
        x = layer()(x)
        time = nn.Dense(4, dtype=self.dtype)(x.mean((1, 2)))
        return x + layer()(nn.elu(layer()(nn.tanh(x)) + time[:, None, None]))


@pytest.mark.parametrize(("dtype", "ensemble"), [("bfloat16", False), ("float32", True)])
def test_flax_block(dtype, ensemble):
    model = Block(jnp.dtype(dtype))
    init, fn, key, x = model.init, model.apply, KEY, X
    if ensemble:
        init, fn, key, x = jax.vmap(init), jax.vmap(fn), jax.random.split(KEY), np.stack([X, R])
    shapes = jax.eval_shape(init, key, x)
    variables = jax.tree.map(lambda leaf: normal(5, *leaf.shape, scale=0.2), shapes)
    expected = [("bias",), ("input_tanh", "bias", "bias", "elu"), ("bias", "residual")]
    assert fused(fn, variables, x) == expected
    if ensemble:
        assert_same(fn, variables, x)


def test_equinox_block():
    layer = eqx.nn.Conv2d(4, 4, 3, padding=1, key=KEY)

    def fn(layer, x):
        return jax.vmap(lambda x: x + jax.nn.softplus(layer(jax.nn.leaky_relu(x, 0.2))))(x)

    assert steps(fn, layer, X) == "input_leaky_relu bias softplus residual"
    assert_same(fn, layer, X)


def test_steps_on_a_mesh():
    def fn(x, w, b):
        return jax.nn.softplus(relu(conv(relu(x), w) * b + x))

    expected, devices = "input_relu scale residual relu softplus", jax.devices("cpu")[:2]
    specs = {"in_specs": (P("d"), P(), P()), "out_specs": P("d")}
    with jax.default_device(devices[0]):
        mapped = jax.shard_map(fn, mesh=Mesh(devices, ("d",)), **specs)
        assert steps(mapped, X, W, B) == expected
        assert_same(mapped, X, W, B)
    with jax.set_mesh(Mesh(devices, ("d",), axis_types=(AxisType.Explicit,))):
        args = jax.device_put((X, W, B), (P("d"), P(), P()))
        assert steps(fn, *args) == expected
        assert_trees_close(*(jax.jit(f)(*args) for f in (jcc.accelerate(fn), fn)))
        for remembered in (templates._traced, templates.kinds_by_formula):
            remembered.cache_clear()
        assert steps(lambda *args: fn(*args), *args) == expected
    # The activations' formulas have now been made on that mesh.
    assert steps(fn, X, W, B) == expected


def test_a_residual_stream_that_nothing_reads_does_not_end_a_layer():
    def last_block(x, skips):
        y = conv(x, W) + B
        x = (x + y) * 0.5
        return relu(skips + y)

    assert steps(last_block, X, R) == "bias residual relu"
    assert_same(last_block, X, R)
