"""The steps around a convolution: their values under each transformation, and their arguments."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_cudnn_conv as jcc

from .. import fuzz
from ..support.blocks import Block
from ..support.cases import as_if_large, assert_close, assert_trees_close, normal
from ..support.platforms import cuda_calls, cuda_text, problems_in

DENSE = Block((3, 6, 8, 16), (3, 3), 24, activation="relu", dtype="bfloat16")
STEPS = {
    "residual_before": {"residual": "before"},
    "residual_after": {"residual": "after", "activation": "hard_swish"},
    "by_sample": {"bias": "sample", "scale": "sample", "activation": "silu"},
    "snake": {"activation": "snake", "scale": "channel"},
    "prologue": {"input_activation": "gelu_exact", "activation": "leaky_relu", "constant": 0.2},
    "prologue_moves_zero": {"input_activation": "sigmoid", "activation": "identity"},
    "float32_parameters": {"wide": ("w", "operands"), "activation": "identity"},
    "float32_result": {"wide": ("y",), "activation": "elu", "residual": "before"},
}
SHAPES = {
    "dense": {},
    "depthwise": {"groups": 16, "features": 16},
    "stem": {"x": (2, 12, 16, 3), "window": (7, 7), "features": 16, "strides": 2},
    "transposed": {"transposed": True, "strides": 2, "layout": ("NC01", "OI01", "NC01")},
    "long_dilation": {"x": (2, 300, 8), "window": (3,), "dilation": 100, "dtype": "float16"},
}
every_step = pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)


@every_step
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_values_and_gradients(backend, steps, shape):
    with as_if_large(), jcc.options(autotune=False):
        DENSE.but(**shape, **steps).check()


@every_step
@pytest.mark.parametrize("transformation", fuzz.TRANSFORMATIONS[4:])
def test_transformations(backend, steps, transformation):
    with jcc.options(autotune=False):
        transformation(DENSE.but(**steps))


@pytest.mark.parametrize("late", [False, True])
def test_second_derivatives(backend, late):
    case = Block(
        (2, 5, 3),
        (3,),
        4,
        activation="snake",
        input_activation="tanh",
        bias="sample",
        scale="channel",
        residual="after" if late else "before",
        dtype="float64",
    )
    with jax.enable_x64(), jcc.options(autotune=False):
        check_grads(jax.jit(case.layer), jax.tree.map(jnp.asarray, case.inputs()[:3]), order=2)


def test_transposing_in_the_data_and_the_added_operands(backend):
    case = DENSE.but(activation="identity", residual="before", bias="sample", dtype="float32")
    x, w, operands, dy = case.inputs()
    found = jax.linear_transpose(lambda x, added: case.layer(x, w, added), x, operands)(dy)
    _, dx, _, of_operands = case.expected(x, w, operands, dy)
    assert_trees_close(found, (dx, of_operands))


@pytest.mark.parametrize("activation", ["identity", "snake"])
@pytest.mark.parametrize("name", ["scale", "bias", "residual"])
def test_the_gradient_of_one_operand_alone(backend, name, activation):
    case = DENSE.but(activation=activation, scale="sample", residual="before", dtype="float32")
    x, w, operands, dy = case.inputs()
    _, pullback = jax.vjp(lambda one: case.layer(x, w, operands | {name: one}), operands[name])
    assert_close(pullback(dy)[0], case.expected(x, w, operands, dy)[3][name])


def large_ops(text):
    """What XLA is left to do to tensors of the result's size, apart from reshaping them."""
    lines = [line for line in text.splitlines() if "6x8x24x" in line.rpartition(" : ")[2]]
    found = {word for line in lines for word in line.split() if word.startswith("stablehlo.")}
    free = "reshape", "custom_call", "broadcast_in_dim", "optimization_barrier"
    return found - {f"stablehlo.{op}" for op in free}


@pytest.mark.ampere
@pytest.mark.parametrize("steps", ["residual_before", "by_sample", "snake", "float32_parameters"])
def test_the_steps_leave_no_pass_to_xla(steps):
    case = DENSE.but(**STEPS[steps])
    assert large_ops(cuda_text(case.step, *case.inputs())) == set()
    assert large_ops(cuda_text(lambda *a: -case.layer(*a), *case.inputs()[:3]))


@pytest.mark.ampere
def test_float32_gradients_come_from_the_calls_themselves():
    case = DENSE.but(wide=("w", "operands", "y"), precision="default")
    problems = map(json.loads, problems_in(cuda_text(case.step, *case.inputs())))
    outputs = {(p["op"], *output) for p in problems for output in p["outputs"]}
    assert outputs >= {
        ("fprop", "y", "float32"),
        ("wgrad", "w", "float32"),
        ("bias_grad", "gradient0", "float32"),
        ("dgrad", "x", "bfloat16"),
    }


X, W = normal(0, 2, 5, 6, 3), normal(1, 3, 3, 3, 4)


@pytest.mark.parametrize(
    ("spelling", "plain"),
    [
        ("LeakyReLU", jax.nn.leaky_relu),
        (("leaky-relu", 0.3), partial(jax.nn.leaky_relu, negative_slope=0.3)),
        (partial(jax.nn.elu, alpha=0.5), lambda z: jax.nn.elu(z, 0.5)),
        (partial(jax.nn.gelu, approximate=False), lambda z: jax.nn.gelu(z, False)),
        ("Hardswish", jax.nn.hard_silu),
        (jax.nn.hard_silu, jax.nn.hard_swish),
        ("ReLU6", jax.nn.relu6),
        ("swish", jax.nn.silu),
    ],
)
def test_other_spellings_are_fused(spelling, plain):
    layer = partial(jcc.conv, activation=spelling, precision="highest")
    assert_close(layer(X, W), plain(jcc.conv(X, W, precision="highest")))
    assert len(json.loads(problems_in(cuda_text(layer, X, W))[0])["epilogue"]) == 1


def test_a_function_that_cannot_be_fused_keeps_its_place():
    exact = partial(jcc.conv, precision="highest")
    residual = normal(2, 2, 5, 6, 4)
    layer = partial(exact, activation=jnp.sin, input_activation=jnp.cos, residual=residual)
    bare = exact(jnp.cos(X), W)
    assert_close(layer(X, W), jnp.sin(bare + residual))
    assert_close(layer(X, W, residual_after_activation=True), jnp.sin(bare) + residual)
    assert cuda_calls(layer, X, W) == {"fprop": 1}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"residual": np.ones((2, 5, 6, 3))}, ValueError, r"residual must .* \(2, 5, 6, 4\)"),
        ({"residual": np.ones(4)}, ValueError, "residual must have the result's shape"),
        ({"residual": "x"}, TypeError, "residual"),
        ({"scale": np.ones(3)}, ValueError, r"scale must have shape \(4,\)"),
        ({"bias": np.ones((3, 4))}, ValueError, r"bias must .* \(2, 4\)"),
        ({"activation": "snake"}, ValueError, "needs its parameter"),
        ({"activation": ("snake", np.ones(5))}, ValueError, "parameter must have shape"),
        ({"input_activation": ("snake", np.ones(4))}, ValueError, r"shape \(3,\)"),
        ({"activation": ("relu", 0.1)}, ValueError, "takes no parameter"),
        ({"activation": ("elu", np.ones(4))}, TypeError, "static number"),
        ({"input_activation": "rleu"}, ValueError, "input_activation must be one of"),
        ({"residual_after_activation": "yes"}, TypeError, "residual_after_activation"),
        ({"dtype": "int8"}, TypeError, "dtype"),
        ({"preferred_element_type": "int32"}, TypeError, "preferred_element_type"),
    ],
)
@pytest.mark.parametrize("function", [jcc.conv, jcc.conv_transpose])
def test_bad_arguments_are_refused_when_traced(function, keywords, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(partial(function, **keywords), X, W)
