"""norm.cu, on the emulator and on a GPU."""

import jax
import jax.numpy as jnp
import pytest

from jax_cudnn_conv._model.norm import Norm, Spread
from jax_cudnn_conv._model.steps import Step
from jax_cudnn_conv._primitives import norm as primitives
from jax_cudnn_conv._primitives.common import OTHER_FORMS
from jax_cudnn_conv._runtime import native

from ..support import calls, emulator
from ..support.cases import assert_trees_close, normal
from ..support.norms import with_gradients
from ..support.platforms import cuda_text, problems_in

AFFINE = tuple(
    Step(kind, extent="channel", dtype=jnp.dtype("float32")) for kind in ("scale", "add")
)
LAYER = Spread(True, 1e-5)
# The shape, with the copies first, the dtypes of x and y, the spread and the steps.
CASES = {
    "four_lanes": ((1, 3, 37, 96), "bfloat16", "bfloat16", LAYER, AFFINE),
    "one_vector": ((2, 1, 300, 8), "float16", "float32", Spread(False, 0.0), ()),
    "idle_lanes": ((3, 1, 21, 136), "float16", "float16", LAYER, (*AFFINE, Step("gelu"))),
    "clamped": ((1, 2, 40, 20), "float32", "float32", Spread(False, 0.25, True), AFFINE[:1]),
    "widest": ((1, 1, 11, 1024), "bfloat16", "bfloat16", LAYER, (*AFFINE, Step("silu"))),
}


def stated(name):
    shape, dtype, result, spread, steps = CASES[name]
    operands = [normal(i + 1, shape[0], shape[-1]) for i, step in enumerate(steps) if step.extent]
    return Norm(spread, steps, jnp.dtype(result)), (normal(0, *shape, dtype=dtype), *operands)


def step_of(norm):
    return with_gradients(lambda x, *operands: primitives.normalise(norm, x, operands))


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    norm, inputs = stated(name)
    forward, backward = problems_in(cuda_text(step_of(norm), *inputs))
    for text in (forward, backward):
        inputs = calls.random_inputs(text)
        calls.assert_solves(text, inputs, emulator.run_norm(text, inputs))
    assert native().compile(native().norm_kernel(backward), 75).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("repeats", [1, 2000], ids=["few_rows", "several_rounds"])
def test_on_the_gpu(name, repeats):
    norm, (x, *operands) = stated(name)
    inputs = jnp.tile(x, (1, repeats, 1, 1)), *operands
    in_lax = with_gradients(lambda *args: OTHER_FORMS[primitives.norm_p](*args, norm=norm)[0])
    assert_trees_close(jax.jit(step_of(norm))(*inputs), jax.jit(in_lax)(*inputs), x.dtype.name)
