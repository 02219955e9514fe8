"""A gate, in each engine that can be given one."""

import json

import jax
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import native

from ..support import calls, emulator, reference
from ..support.cards import as_if_on
from ..support.cases import as_if_large, normal
from ..support.platforms import cuda_text, kernels_for, problems_in

# The family, the dtype, x's channels and the gate's, whether it trains, and other arguments.
CASES = {
    "wavenet": ("hopper", "bfloat16", 32, 32, False, {"gate": ("tanh", "sigmoid")}),
    "trained": ("hopper", "float16", 32, 96, True, {"gate": (None, "sigmoid")}),
    "tf32": ("hopper", "float32", 16, 48, True, {"gate": (("leaky_relu", 0.3), None)}),
    "activated": ("hopper", "bfloat16", 32, 64, False, {"input_activation": "relu"}),
    "wide": ("streamed", "bfloat16", 128, 160, False, {}),
    "wide_tf32": ("streamed", "float32", 96, 80, True, {"strides": 2}),
    "upsampled": ("streamed", "float16", 128, 64, True, {"upsample": 2}),
}


def call_for(name, **changes):
    _, dtype, channels, width, trains, keywords = CASES[name]

    def layer(x, w, bias):
        given = {"gate": ("elu", "sigmoid")} | keywords
        residual = jcc.conv(x, w, implementation="xla", **given | {"gate": None})
        return jcc.conv(x, w, bias, residual=residual if trains else None, **given)

    def with_tangent(x, w, bias):
        return jax.jvp(lambda bias: layer(x, w, bias), (bias,), (bias,))

    shapes = (2, 5, 9, channels), (3, 3, channels, 2 * width), (2 * width,)
    with as_if_large(), as_if_on(90), jax.default_matmul_precision("default"):
        inputs = (normal(0, *shape, dtype=dtype) for shape in shapes)
        texts = problems_in(cuda_text(with_tangent if trains else layer, *inputs))
    (problem,) = (problem for problem in map(json.loads, texts) if "gate" in problem)
    assert len(problem["outputs"]) == 1 + trains
    return json.dumps(problem | changes)


def inputs_for(text):
    inputs = calls.random_inputs(text)
    return inputs | {"w": inputs["w"] / inputs["w"].dtype.type(8)}


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_our_kernels_on_the_emulator(name):
    family = CASES[name][0]
    text = call_for(name, families=[family])
    inputs, kernel = inputs_for(text), kernels_for(text, family, multiprocessors=8)[0]
    calls.assert_solves(text, inputs, getattr(emulator, f"run_{family}")(text, kernel, inputs))


@pytest.mark.parametrize("name", ["wavenet", "tf32"])
def test_the_pass_after_cudnn_and_the_tuners_reference_on_the_emulator(name):
    inputs = inputs_for(text := call_for(name))
    z = reference.solve(calls.described(text), inputs)["y"].astype(CASES[name][1], order="C")
    calls.assert_solves(text, inputs, emulator.run_gate_pass(text, z))
    calls.assert_solves(text, inputs, emulator.run_direct(text, inputs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate": [{"kind": "tanh"}]}, "two steps"),
        ({"features": 48}, "multiple of 64 bytes"),
        ({"groups": 2}, "dense"),
        ({"gate": []}, "gated has no place"),
    ],
)
def test_malformed_calls(changes, message):
    with pytest.raises(ValueError, match=message):
        native().upgraded(call_for("wavenet", **changes))


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    family = CASES[name][0]
    found = native().survey(call_for(name, families=[family, "split", "gating"]))
    assert len({engine.partition(":")[0] for engine, _, _ in found}) == 2
    assert {fault for _, _, fault in found} == {""}
