"""Compares a drawn program's values and gradients with and without `accelerate`."""

import faulthandler
import traceback
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc

from ..support.cases import as_if_large, as_if_parts_were_large, assert_close, normal
from ..support.norms import compiled
from . import drawing

# The tolerances are for one layer, and a program rounds in several.
LAYERS = 8


def with_gradients(fn):
    def results(*args):
        outputs, pullback = jax.vjp(fn, *args)
        cotangents = (normal(i, *y.shape).astype(y.dtype) for i, y in enumerate(outputs))
        return outputs, pullback(tuple(cotangents))

    return results


def compare(fast, reference, dtype, seed):
    args = drawing.inputs(seed)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = reference(*args)
    for what, found, wanted in zip(("a value", "a gradient"), fast(*args), expected):
        # A parameter's gradient is a sum that may cancel, of terms as large as the others.
        largest = max(1, *(np.abs(leaf).max() for leaf in jax.tree.leaves(wanted)))
        for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
            assert_close(ours, theirs, dtype, what, scale=LAYERS * largest)


def check(seed):
    rng = np.random.default_rng([seed, 0])
    dtype = str(rng.choice(["float32", "float32", "float32", "float16", "bfloat16"]))
    fn = drawing.program(seed, jnp.dtype(dtype), smooth=dtype != "float32")
    reference = compiled(with_gradients(drawing.program(seed, jnp.float32, dtype != "float32")))
    outside = with_gradients(jcc.accelerate(fn))
    inside = jcc.accelerate(with_gradients(fn))
    # Outside jit other jaxprs are opened, but each operation is compiled on its own, which is slow.
    fast = rng.choice([compiled(outside), compiled(inside), outside], p=[0.7, 0.25, 0.05])
    args = drawing.inputs(0)
    assert jax.eval_shape(fast, *args)[0] == jax.eval_shape(fn, *args)
    try:
        compare(fast, reference, dtype, 0)
    except AssertionError:
        # A value within rounding of a kink is an accident of the inputs. A wrong rewrite is not.
        compare(fast, reference, dtype, 1)


def run(seed):
    try:
        exact = jax.default_matmul_precision("highest")
        size = as_if_large() if seed % 2 else nullcontext()
        with exact, size, jcc.options(autotune=False), as_if_parts_were_large():
            check(seed)
    except Exception as error:
        error.add_note(f"To reproduce: python -m tests.programs --first {seed} --count 1")
        raise


def failure(seed):
    faulthandler.enable()
    try:
        run(seed)
    except Exception as error:
        return "".join(traceback.format_exception_only(error))
    finally:
        if seed % 64 == 0:
            jax.clear_caches()
    return None
