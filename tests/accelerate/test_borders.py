"""Reflect, circular and edge pads before a convolution become its padding."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import elu

from ..support.cases import normal
from ..support.norms import assert_same, normalised, problems_of

pytestmark = pytest.mark.usefixtures("gpu_lowering")

KEY = jax.random.key(0)
X, W = normal(0, 2, 6, 6, 6), normal(1, 3, 3, 6, 6, scale=0.2)
ZEROS = "constant"


def conv(x, w, padding="VALID"):
    return lax.conv_general_dilated(x, w, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC"))


def pad(x, mode, rows=(1, 1), columns=(1, 1), channels=(0, 0)):
    return jnp.pad(x, [(0, 0), rows, columns, channels], mode)


def by_hand(x, *parts):
    return jnp.concatenate([x[:, :, part] for part in parts], 2)


def rows(*parts):
    return jnp.concatenate(parts, 1)


def doubled(x):
    return x.repeat(2, 1).repeat(2, 2)


def described(fn, *args):
    (problem,) = problems_of(fn, *args)
    return problem.op, *(axis.mode for axis in problem.geometry.axes)


ALL, NONE = slice(None), (0, 0)
# What comes before the convolution, and the modes that it then has.
BEFORE = {
    "reflect": (lambda x: pad(x, "reflect", (2, 1)), "reflect", "reflect"),
    "wrap": (lambda x: pad(x, "wrap", NONE, (0, 3)), ZEROS, "wrap"),
    "edge": (lambda x: pad(x, "edge", (3, 1), (1, 2)), "edge", "edge"),
    "symmetric": (lambda x: pad(x, "symmetric", (2, 2), NONE), "symmetric", ZEROS),
    "beyond_the_input": (lambda x: pad(x, "wrap", (7, 0), NONE), "wrap", ZEROS),
    "globe": (lambda x: pad(pad(x, "wrap", NONE), ZEROS, columns=NONE), ZEROS, "wrap"),
    "globe_zeros_first": (lambda x: pad(pad(x, ZEROS, columns=NONE), "wrap", NONE), ZEROS, "wrap"),
    "by_hand": (lambda x: by_hand(x, slice(5, 6), ALL, slice(1)), ZEROS, "wrap"),
    "tiled_edge": (lambda x: rows(jnp.tile(x[:, :1], (2, 1, 1)), x), "edge", ZEROS),
    "indexed_edge": (lambda x: rows(x, x[:, -1][:, None]), "edge", ZEROS),
    "tiled_pair": (lambda x: rows(jnp.tile(x[:, :2], (2, 1, 1)), x), ZEROS, ZEROS),
    "after_a_norm": (lambda x: pad(normalised(x, (1, 2)), "reflect"), "reflect", "reflect"),
    "of_a_slice": (lambda x: pad(x[:, 1:], "wrap"), "wrap", "wrap"),
    "then_zeros": (lambda x: pad(pad(x, "wrap"), ZEROS), ZEROS, ZEROS),
    "two_modes_on_an_axis": (lambda x: by_hand(x, slice(5, 6), ALL, slice(5, 6)), ZEROS, ZEROS),
    "other_columns": (lambda x: by_hand(x, slice(3, 4), ALL), ZEROS, ZEROS),
    "another_array": (lambda x: jnp.concatenate([-x[:, :, 5:], x], 2), ZEROS, ZEROS),
    "flipped_halo": (lambda x: jnp.concatenate([x[:, ::-1, 5:], x], 2), ZEROS, ZEROS),
    "channels": (lambda x: pad(x[..., :4], "wrap", NONE, NONE, (1, 1)), ZEROS, ZEROS),
}


@pytest.mark.parametrize("name", BEFORE)
def test_spellings(name):
    before, *modes = BEFORE[name]

    def fn(x, w):
        return jnp.tanh(conv(before(x), w))

    assert described(fn, X, W) == ("fprop", *modes)
    assert_same(fn, X, W)


@pytest.mark.parametrize(("fill", "height"), [(0, 6), (1, 9)])
def test_concatenated_zeros(fill, height):
    def fn(x, w):
        ends = jnp.full((2, 2, 6, 6), fill, x.dtype), jnp.zeros_like(x[:, :1])
        return conv(rows(ends[0], elu(x), ends[1]), w)

    (problem,) = problems_of(fn, X, W)
    assert problem.geometry.axes[0].x == height
    assert_same(fn, X, W)


@pytest.mark.parametrize(("padding", "mode"), [("REFLECT", "reflect"), ("CIRCULAR", "wrap")])
def test_flax_with_an_activation_before_the_pad(padding, mode):
    model, x = nn.Conv(6, (4,), padding=padding), X[0]

    def fn(variables, x):
        return model.apply(variables, elu(x))

    (problem,) = problems_of(fn, variables := model.init(KEY, x), x)
    assert (problem.geometry.axes[0].mode, problem.prologue[0].kind) == (mode, "elu")
    assert_same(fn, variables, x)


@pytest.mark.parametrize(
    ("given", "mode"), [("REFLECT", "reflect"), ("CIRCULAR", "wrap"), ("REPLICATE", "edge")]
)
def test_equinox(given, mode):
    model = eqx.nn.Conv2d(6, 4, 5, padding=2, padding_mode=given, key=KEY)

    def fn(model, x):
        return jax.vmap(model)(x)

    assert described(fn, model, X) == ("fprop", mode, mode)
    assert_same(fn, model, X)


@pytest.mark.parametrize(
    ("mode", "amount", "op"),
    [("reflect", 1, "dgrad"), ("reflect", 2, "fprop"), ("wrap", 3, "dgrad"), ("edge", 2, "dgrad")],
)
def test_upsampling_folds_through_a_pad_that_keeps_in_step_with_it(mode, amount, op):
    def fn(x, w):
        return conv(pad(doubled(elu(x)), mode, (amount, 1), (0, amount)), w)

    assert described(fn, X, W)[0] == op
    assert_same(fn, X, W)


@pytest.mark.parametrize("read", ["padded", "half_padded", "activated"])
def test_a_value_with_another_reader_is_still_made(read):
    def fn(x, w):
        values = {"activated": elu(x)}
        values["half_padded"] = pad(values["activated"], "wrap", NONE)
        values["padded"] = pad(values["half_padded"], "wrap", columns=NONE)
        return conv(values["padded"], w), values[read]

    assert described(fn, X, W).count("wrap") == ["padded", "half_padded", "activated"].index(read)
    assert_same(fn, X, W)


def test_a_convolution_that_adds_zeros_around_the_pad_keeps_both():
    def fn(x, w):
        return conv(pad(x, "reflect"), w, "SAME")

    assert described(fn, X, W) == ("fprop", ZEROS, ZEROS)
    assert_same(fn, X, W)


@pytest.mark.parametrize("mode", [None, "edge", "wrap"])
def test_an_input_that_is_a_literal(mode):
    """As the gradient of a critic's one score is."""

    def fn(w):
        one = jnp.ones((1, 1, 1, 1))
        return conv(pad(one, mode) if mode else one, w, "SAME" if mode is None else "VALID")

    assert_same(fn, W[:, :, :1])
