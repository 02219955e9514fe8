"""A custom call on its own: its buffers, inputs for it, and a check of its outputs."""

import json
from unittest import mock

from jax_cudnn_conv._runtime import native

from . import reference
from .cases import assert_close, normal
from .platforms import cuda_text, problems_in


def described(text):
    """The problem in today's format, as the native module reads it."""
    return json.loads(native().upgraded(text))


def buffers(text):
    """The inputs and the outputs, each as {role: (shape, dtype)}."""
    problem = described(text)
    return [
        {role: (tuple(shape), dtype) for (role, dtype), shape in zip(problem[key], shapes)}
        for key, shapes in zip(("inputs", "outputs"), native().buffer_shapes(text))
    ]


def problems_of(case, apart=True):
    """The step's own calls and, if `apart`, the passes of a backward that may run as one."""

    inputs = case.inputs()
    texts = [cuda_text(case.step, *inputs)]
    if apart:
        with mock.patch(
            "jax_cudnn_conv._primitives.derivatives.one_pass_takes", return_value=False
        ):
            texts.append(cuda_text(lambda *inputs: case.step(*inputs), *inputs))
    return list(dict.fromkeys(problem for text in texts for problem in problems_in(text)))


def with_moments(text, extent):
    problem = json.loads(text)
    outputs = [*problem["outputs"], ["moments", "float32"]]
    return json.dumps(problem | {"moments": extent, "outputs": outputs})


def random_inputs(text, scale=0.5):
    return {
        role: normal(seed, *shape, dtype=dtype, scale=scale)
        for seed, (role, (shape, dtype)) in enumerate(buffers(text)[0].items())
    }


def assert_solves(text, inputs, found, what=""):
    problem = described(text)
    expected = reference.solve(problem, inputs)
    assert found.keys() <= expected.keys()
    for role, value in found.items():
        if role == "moments":
            own = reference.moments(problem, found[problem["outputs"][0][0]])
            assert_close(value, own, "float32", f"the moments of {what} for {text}")
            continue
        exact = value.dtype != problem["dtype"] and not problem["prologue"]
        kind = "wide" if exact and problem["op"] != "backward" else problem["dtype"]
        assert_close(value, expected[role], kind, f"{role} of {what} for {text}", scale=1)
