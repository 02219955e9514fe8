"""What a GPU would be asked to run. None of this needs one."""

import json
import re

import jax
import jax.numpy as jnp
import pytest

import jax_cudnn_conv as jcc

from ..support.cases import Case, assert_close, normal
from ..support.platforms import cuda_calls, cuda_text, problems_in, run_python

DENSE = Case((4, 16, 16, 64), (3, 3), 64, dtype="bfloat16")
DEPTHWISE = DENSE.but(groups=64)


def gradient(case, argnums=(0, 1, 2)):
    return jax.grad(lambda *args: case.layer(*args).sum(), argnums)


def problems(fn, *args):
    return {p["op"]: p for p in map(json.loads, problems_in(cuda_text(fn, *args)))}


@pytest.mark.ampere
@pytest.mark.parametrize(
    ("argnums", "expected"),
    [((0, 1, 2), ["dgrad", "wgrad"]), (0, ["dgrad"]), (1, ["wgrad"]), (2, [])],
)
def test_only_the_gradients_asked_for_are_computed(argnums, expected):
    calls = cuda_calls(gradient(DENSE, argnums), *DENSE.inputs()[:3])
    assert calls == dict.fromkeys(["fprop", "bias_grad", *expected], 1)


def test_a_gradient_dropped_later_is_not_computed():
    found = problems(lambda *args: gradient(DEPTHWISE)(*args)[1], *DEPTHWISE.inputs()[:3])
    assert set(found) == {"fprop", "backward"}
    assert found["backward"]["outputs"] == [["dw", "bfloat16"]]


@pytest.mark.parametrize("bias", [True, False])
def test_depthwise_backward_is_one_call(bias):
    case = DEPTHWISE.but(bias=bias, activation="sigmoid" if bias else "identity")
    assert cuda_calls(case.step, *case.inputs()) == {"fprop": 1, "backward": 1}


@pytest.mark.ampere
def test_cudnn_leaves_our_kernels_out():
    case = DEPTHWISE.but(implementation="cudnn")
    found = problems(case.step, *case.inputs())
    assert set(found) == {"fprop", "bias_grad", "dgrad", "wgrad"}
    assert {name for p in found.values() for name in p.get("families", ())} == {
        "cudnn",
        "cudnn_fused",
    }


def test_xla_has_no_custom_call():
    case = DENSE.but(implementation="xla")
    assert cuda_calls(case.step, *case.inputs()) == {"convolution": 3}


def test_grad_runs_the_custom_vjp_rule(monkeypatch):
    from jax_cudnn_conv._primitives import layer

    assert "custom_vjp" in str(jax.make_jaxpr(DENSE.layer)(*DENSE.inputs()[:3]))
    rule = layer.backward
    monkeypatch.setattr(
        layer, "backward", lambda p, wanted, dy, kept: rule(p, wanted, 0 * dy, kept)
    )
    case = Case((1, 7, 5), (2,), 3)
    assert not gradient(case, 0)(*case.inputs()[:3]).any()
    jax.clear_caches()


@pytest.mark.ampere
@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "silu", "gelu"])
def test_what_is_saved_for_the_backward_pass(activation):
    case = DENSE.but(activation=activation, features=128)
    x, w, bias, dy = case.inputs()
    assert "saved_at" not in problems(case.layer, x, w, bias)["fprop"]
    kept = "saved_at" in problems(case.step, x, w, bias, dy)["fprop"]
    assert kept == (activation in ("silu", "gelu"))
    _, pullback = jax.eval_shape(lambda *args: jax.vjp(case.layer, *args), x, w, bias)
    assert sorted(leaf.size for leaf in jax.tree.leaves(pullback)) == [x.size, w.size, dy.size]


def test_a_short_depthwise_window_is_recomputed_rather_than_saved():
    case = Case((2, 64, 32), (4,), 32, padding="CAUSAL", groups=32, activation="silu")
    found = problems(case.step, *case.inputs())
    assert [role for role, _ in found["backward"]["inputs"]] == ["y", "x", "w", "operand0"]
    assert "saved_at" not in found["fprop"]


@pytest.mark.ampere
def test_conv_transpose_is_a_dgrad_with_its_epilogue():
    case = DENSE.but(transposed=True, strides=2, activation="relu")
    text = cuda_text(case.layer, *case.inputs()[:3])
    (problem,) = map(json.loads, problems_in(text))
    assert (problem["op"], [s["kind"] for s in problem["epilogue"]]) == ("dgrad", ["add", "relu"])
    assert problem["y_size"] == [16, 16]


@pytest.mark.ampere
def test_options_reach_the_backward_pass_and_jit_s_key():
    inputs = DENSE.inputs()[:3]

    def loss(*args):
        with jcc.options(autotune=False, deterministic=True, workspace_limit=4096):
            return DENSE.layer(*args).sum()

    wgrad = problems(jax.grad(loss, 1), *inputs)["wgrad"]
    assert (wgrad["deterministic"], wgrad["workspace"], "autotune" in wgrad) == (True, 4096, False)
    layer = jax.jit(DENSE.layer)
    assert "engine" not in problems(layer, *inputs)["fprop"]
    with jcc.options(engines={"fprop": "direct"}), jcc.options(engines={"wgrad": "other"}):
        assert problems(layer, *inputs)["fprop"]["engine"] == "direct"


@pytest.mark.ampere
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_gpu_deterministic_ops", True),
        ("--a --xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xla_s_flag_makes_deterministic_the_default(monkeypatch, flags, expected):
    inputs = DENSE.inputs()[:3]
    jnp.zeros(1)  # XLA reads its flags once, and must not see these.
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert ("deterministic" in problems(lambda *a: DENSE.layer(*a), *inputs)["fprop"]) == expected


def test_lowering_is_the_same_in_every_process_and_loads_no_cudnn():
    out, _ = run_python(
        """
        from pathlib import Path
        from tests.lowering.test_lowering import DENSE, cuda_text
        def loaded():
            return "libcudnn" in Path("/proc/self/maps").read_text()
        before = loaded()  # JAX's own CUDA plugin loads it.
        print(cuda_text(DENSE.step, *DENSE.inputs()), end="")
        assert loaded() == before
        """,
        PYTHONHASHSEED=7,
    )
    assert out == cuda_text(DENSE.step, *DENSE.inputs())


def buffers_without_barriers(case):
    """As (operation, role). XLA may pass those in place, inside a larger array."""
    found = set()
    for function in cuda_text(gradient(case), *case.inputs()[:3]).split("func.func"):
        barriers = dict(re.findall(r"(%\w+) = stablehlo.optimization_barrier (%[\w#]+)", function))
        calls = re.findall(r"(%\w+):\d = stablehlo.custom_call @jax_cudnn\w+\((.*?)\)", function)
        for (name, operands), text in zip(calls, problems_in(function), strict=True):
            p = json.loads(text)
            values = [*operands.split(", "), *(f"{name}#{i}" for i in range(len(p["outputs"])))]
            held = barriers.keys(), barriers.values()
            for i, ((role, _), value) in enumerate(zip(p["inputs"] + p["outputs"], values)):
                if value not in held[i >= len(p["inputs"])]:
                    found.add((p["op"], role))
    return found


def test_only_kept_activations_of_whole_vectors_are_passed_in_place():
    assert buffers_without_barriers(DEPTHWISE) == {("backward", "x"), ("backward", "saved")}
    assert not buffers_without_barriers(Case((4, 16, 16, 3), (3, 3), 3, groups=3))


@pytest.mark.gpu
def test_slices_of_flat_arrays_at_any_offset():
    def layer(flat, implementation):
        x, w, bias = flat[1:4097], flat[4099:4291], flat[4301:4365]
        x, w = x.reshape(1, 64, 64), w.reshape(3, 1, 64)
        y = jcc.conv(x, w, bias, groups=64, implementation=implementation)
        return jax.lax.dynamic_update_slice(-flat, y.ravel(), (3,))

    found, expected = (jax.jit(layer, static_argnums=1)(normal(0, 5000), i) for i in (None, "xla"))
    assert_close(found, expected, "tf32")
