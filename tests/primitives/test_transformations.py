"""JAX's transformations of every public operation."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import TARGETS

from ..support.cases import Case, assert_close, assert_trees_close, normal
from ..support.platforms import cuda_calls, run_python

# Every size differs and is above 1, so that a wrong order of folding cannot pass.
X, W, BIAS, Y = (2, 9, 4), (3, 2, 6), (6,), (2, 5, 6)
KEYWORDS = {"strides": 2, "groups": 2, "precision": "highest"}
OPERATIONS = {
    "linear": (partial(jcc.conv, **KEYWORDS), X, W),
    "sigmoid": (partial(jcc.conv_bias_sigmoid, **KEYWORDS), X, W, BIAS),
    "gelu": (partial(jcc.conv, activation="gelu", **KEYWORDS), X, W, BIAS),
    "recomputed": (
        partial(jcc.conv, activation="silu", groups=4, precision="highest"),
        X,
        (3, 1, 4),
        (4,),
    ),
    "transposed": (partial(jcc.conv_transpose, activation="tanh", **KEYWORDS), X, W, BIAS),
    "dgrad": (partial(jcc.conv_dgrad, x_shape=X, **KEYWORDS), Y, W),
    "wgrad": (partial(jcc.conv_wgrad, w_shape=W, **KEYWORDS), X, Y),
    "bias_grad": (jcc.bias_grad, Y),
}
every_operation = pytest.mark.parametrize("name", OPERATIONS)
SMALL = Case((3, 6, 5, 8), (3, 3), 8)


def operation(name, dtype="float32"):
    function, *shapes = OPERATIONS[name]
    return function, [normal(i, *shape, dtype=dtype, scale=0.5) for i, shape in enumerate(shapes)]


def in_lax(x, w, bias):
    specs = ("NHWC", "HWIO", "NHWC")
    z = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=specs, precision="highest")
    return jax.nn.sigmoid(z + bias)


def compare_with_lax(transform, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(transform(in_lax))(*args)
    assert_trees_close(jax.jit(transform(SMALL.layer))(*args), expected)


@every_operation
def test_two_orders_in_both_modes_match_finite_differences(backend, name):
    with jax.enable_x64(True):
        function, args = operation(name, "float64")
        check_grads(jax.jit(function), tuple(map(jnp.asarray, args)), order=2)


def test_third_order(backend):
    with jax.enable_x64(True):
        function, (x, w, bias) = operation("gelu", "float64")
        check_grads(jax.jit(lambda w: function(x, w, bias)), (jnp.asarray(w),), 3, ["rev"])


def _penalty(layer):
    def penalty(x, w, bias):
        return jnp.sum(jax.grad(lambda x: layer(x, w, bias).sum())(x) ** 2)

    return jax.grad(penalty, (0, 1, 2))


def _linearized(layer):
    return lambda *args: jax.linearize(layer, *args)[1](*args)


def _hessian(layer):
    return lambda x, w, bias: jax.hessian(lambda w, b: layer(x[:1], w, b).sum(), (0, 1))(w, bias)


def _jacobians(layer):
    return lambda x, w, b: [
        jacobian(layer)(x[:1, :3, :2], w, b) for jacobian in (jax.jacfwd, jax.jacrev)
    ]


def _scanned(layer):
    def loss(x, w, bias):
        return lax.scan(lambda x, w: (layer(x, w, bias), None), x, jnp.stack([w, -w, 2 * w]))[
            0
        ].sum()

    return jax.grad(loss, (0, 1, 2))


def _scanned_with_hoisting(layer):
    def loss(x, w, bias):
        body = jax.checkpoint(
            lambda total, _: (total + layer(x, w, bias) * layer(total, w, bias), None)
        )
        return lax.scan(body, x, length=2)[0].sum()

    return lambda *args: jax.jvp(jax.grad(loss, (0, 1, 2)), args, args)


def _looped(layer):
    def run(x, w, bias):
        return lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, layer(s[1], w, bias)), (0, x)
        )[1]

    return lambda *args: jax.jvp(run, args, args)


def _branched(layer):
    return jax.grad(
        lambda x, *rest: lax.cond(x.size > x.sum(), layer, lambda x, *_: x, x, *rest).sum(), 1
    )


@pytest.mark.parametrize(
    "transform",
    [
        _penalty,
        _linearized,
        _hessian,
        _jacobians,
        _scanned,
        _scanned_with_hoisting,
        _looped,
        _branched,
    ],
)
def test_same_as_lax_under(backend, transform):
    compare_with_lax(transform, *SMALL.inputs()[:3])


def test_a_linear_convolution_can_be_transposed(backend):
    function, (x, w) = operation("linear")
    dy = normal(5, *Y)
    assert_close(
        jax.linear_transpose(lambda x: function(x, w), x)(dy)[0], OPERATIONS["dgrad"][0](dy, w)
    )


@every_operation
def test_vmap_over_any_arguments_and_axes(backend, name):
    function, args = operation(name)

    def step(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(y)

    for mapped in list(product((False, True), repeat=len(args)))[1:]:
        axes = [
            (i + 1) % (arg.ndim + 1) if on else None
            for i, (arg, on) in enumerate(zip(args, mapped))
        ]
        sets = [[arg * (1 + n * on) for arg, on in zip(args, mapped)] for n in range(7)]
        stacked = [a[0] if axis is None else np.stack(a, axis) for a, axis in zip(zip(*sets), axes)]
        assert set(cuda_calls(jax.vmap(function, tuple(axes)), *stacked).values()) == {1}
        expected = jax.tree.map(lambda *parts: np.stack(parts), *(step(*one) for one in sets))
        assert_trees_close(jax.jit(jax.vmap(step, tuple(axes)))(*stacked), expected)


@pytest.mark.parametrize("weights_outside", [False, True])
def test_gradient_of_nested_vmap(backend, weights_outside):
    x, w, bias = normal(0, 4, *SMALL.x), normal(1, 7, 3, 3, 8, 8, scale=0.1), normal(2, 8)
    order = [(0, None, None), (None, 0, None)][:: 1 if weights_outside else -1]

    def transform(layer):
        nested = jax.vmap(jax.vmap(layer, order[0]), order[1])
        return jax.value_and_grad(lambda *args: jnp.sum(nested(*args) ** 2), (0, 1, 2))

    assert set(cuda_calls(transform(SMALL.layer), x, w, bias).values()) == {1}
    compare_with_lax(transform, x, w, bias)


@pytest.mark.parametrize("groups", [1, 8])
def test_vmap_over_samples_is_the_batched_call(groups):
    case = SMALL.but(groups=groups)
    mapped = jax.vmap(lambda x, w, bias: case.layer(x[None], w, bias)[0], (0, None, None))

    def rows(layer):
        step = jax.grad(lambda *args: layer(*args).sum(), (0, 1, 2))
        return [(row.operation, row.shapes) for row in jcc.explain(step, *case.inputs()[:3])]

    assert rows(mapped) == rows(case.layer)


def test_vmap_of_size_zero(backend):
    function, (x, w, bias) = operation("sigmoid")
    assert jax.vmap(jax.grad(lambda w: function(x, w, bias).sum()))(w[None][:0]).shape == (0, *W)


@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
@pytest.mark.parametrize(("saved", "forwards"), [((), 2), (("jax_cudnn_conv",), 1)])
def test_checkpoint_saves_a_convolution_by_name(backend, activation, saved, forwards):
    case = SMALL.but(activation=activation)
    layer = jax.checkpoint(case.layer, policy=jax.checkpoint_policies.save_only_these_names(*saved))

    def step(x, w, bias, dy):
        y, pullback = jax.vjp(layer, x, w, bias)
        return y, *pullback(dy)

    inputs = case.inputs()
    assert sum(row.operation == "fprop" for row in jcc.explain(step, *inputs)) == forwards
    case.compare(jax.jit(step)(*inputs), case.expected(*inputs), inputs[3])


def test_eager_calls_compile_once(backend, caplog):
    inputs = jax.device_put(SMALL.inputs())
    SMALL.step(*inputs)
    with jax.log_compiles():
        SMALL.step(*inputs)
    assert [r.message for r in caplog.records if "Compiling" in r.message] == []


def test_with_jit_disabled(backend):
    inputs = SMALL.inputs()
    with jax.disable_jit():
        SMALL.compare(SMALL.step(*inputs), SMALL.expected(*inputs), inputs[3])


def test_export_round_trip(backend):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS.values()]
    inputs = SMALL.inputs()
    exported = jax.export.export(jax.jit(SMALL.step), disabled_checks=allowed)(*inputs)
    assert ("jax_cudnn_conv_fprop_v1" in exported.mlir_module()) == (backend != "lax")
    restored = jax.export.deserialize(exported.serialize())
    SMALL.compare(restored.call(*inputs), SMALL.expected(*inputs), inputs[3])


def test_the_persistent_compilation_cache_hits_in_a_second_process(tmp_path):
    code = """
        import contextlib, jax
        from tests.support import platforms, stand_in
        from tests.primitives.test_transformations import SMALL
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        with contextlib.nullcontext() if platforms.ON_GPU else stand_in.installed():
            SMALL.check()
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert "cache_misses" in run_python(code, **settings)[0]
    second = run_python(code, **settings)[0]
    assert "cache_hits" in second
    assert "cache_misses" not in second
