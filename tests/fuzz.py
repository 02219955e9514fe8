"""A differential fuzzer over geometry, steps, dtype, layout and transformation, against float64.

python -m tests.fuzz --first 0 --count 2000 --jobs 16
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc

from .support import norms
from .support.blocks import Block, random_block
from .support.cases import (
    as_if_borders_were_far_apart,
    as_if_copies_were_large,
    as_if_expansions_were_large,
    as_if_large,
    as_if_parts_were_large,
    assert_close,
    normal,
    random_case,
)

COPIES = 3
MODES = ("constant", "reflect", "wrap", "edge", "symmetric")


def gradient(case):
    case.check()


def first_layer(case):
    inputs = case.inputs()
    (y, *found), expected = jax.jit(case.first_step)(*inputs), case.expected(*inputs)
    case.compare((y, None, *found), (expected[0], None, *expected[2:]), inputs[3])


def cancelling(case):
    """dy alternates along one axis over level data, so dw and db are small differences of sums
    that 16 bits cannot hold."""
    case = case.but(activation="identity")
    if isinstance(case, Block):
        case = case.but(scale=None, constant=None, input_activation="identity", wide=())
    x, w, bias, dy = case.inputs()
    axis = 1 + sum(dy.shape) % case.rank
    signs = (-1.0) ** np.indices(dy.shape)[axis] * (dy.shape[axis] % 2 == 0)
    x, dy = np.ones_like(x), (64 * signs + np.round(2 * np.float64(dy)) / 2).astype(dy.dtype)
    _, _, dw, dbias = jax.jit(case.step)(x, w, bias, dy)
    _, _, exact_dw, exact_dbias = case.expected(x, w, bias, dy)
    # Every product and partial sum is exact in float32, so only the last rounding shows.
    for found, exact in zip(*(jax.tree.leaves(t) for t in ((dw, dbias), (exact_dw, exact_dbias)))):
        rounded = exact.astype(found.dtype)
        np.testing.assert_allclose(np.float64(found), np.float64(rounded), rtol=0, atol=1e-6)


def rematerialised(case):
    inputs = case.inputs()

    def step(x, w, bias, dy):
        y, pullback = jax.vjp(jax.checkpoint(case.layer), x, w, bias)
        return y, *pullback(dy)

    case.compare(jax.jit(step)(*inputs), case.expected(*inputs), inputs[3])


def _mapped(case, axes):
    """vmap of the gradient, over the inputs that `axes` marks and always over dy."""
    sets = [case.inputs(seed) for seed in range(COPIES)]
    sets = [
        [own if axis == 0 else first for own, first, axis in zip(s, sets[0], axes)] for s in sets
    ]
    sets = [(*s[:3], case.away_from_kink(*s)) for s in sets]
    stacked = [
        jax.tree.map(lambda *each: np.stack(each), *values) if axis == 0 else values[0]
        for values, axis in zip(zip(*sets), axes)
    ]
    found = jax.jit(jax.vmap(case.step, axes))(*stacked)
    for i, inputs in enumerate(sets):
        own = jax.tree.map(lambda value, i=i: np.asarray(value)[i], found)
        case.compare(own, case.expected(*inputs), inputs[3])


def per_example(case):
    _mapped(case, (0, None, None, 0))


def ensemble(case):
    _mapped(case, (None, 0, 0, 0))


def mapped_operands(case):
    _mapped(case, (None, None, 0, 0))


def mapped_samples(case):
    """The gradient of vmap, as Equinox takes it."""
    inputs = case.inputs()

    def step(x, w, bias, dy):
        def one(x, w, bias):
            return case.layer(
                x[None], w, jax.tree.map(lambda b, a: b if a is None else b[None], bias, axes)
            )[0]

        axes = jax.tree.map(lambda operand: 0 if operand.ndim > 1 else None, bias)
        y, pullback = jax.vjp(jax.vmap(one, (0, None, axes)), x, w, bias)
        return y, *pullback(dy)

    case.compare(jax.jit(step)(*inputs), case.expected(*inputs), inputs[3])


def forward_mode(case):
    *primals, _ = case.inputs()
    *dots, _ = case.inputs(seed=1)
    _, found = jax.jit(lambda *a: jax.jvp(case.layer, a[:3], a[3:]))(*primals, *dots)
    expected = case.tangent(primals, dots)
    keep = case.away_from_kink(*primals, np.ones_like(expected))
    assert_close(np.asarray(found, np.float64) * keep, expected * keep, case.kind, scale=2.0)


def normalised(case):
    """A norm, a residual, perhaps a layer norm, and a gate of a copy of x, through `accelerate`."""
    # Kernels sum moments only of whole vectors of channels, and streamed.cu only of many.
    channels = (case.x[-1], 8 * case.x[-1], 64 + 8 * case.x[-1])[case.features % 3]
    shape = (*case.x[:-1], channels)
    groups = (None, 1, channels)[sum(shape) % 3]
    copies = 1 + (case.dtype == "bfloat16" and not groups)  # With two, the norm is folded.

    def block(x, scale, shift):
        copy = jnp.eye(channels).reshape(*[1] * case.rank, channels, channels)
        y = norms.block(x, jnp.tile(copy, copies), scale, shift, groups=groups, centred=len(x) % 2)
        y = y + jnp.tile(x, copies)
        if case.features % 2 and channels > 2:
            # Over a few channels, the mean square less the squared mean can cancel, in lax too.
            y = (norms.normalised(y, -1, centred=channels < 8) * scale).astype(y.dtype)
        return y * jax.nn.sigmoid(y.mean(range(1, y.ndim - 1), keepdims=True))

    def step(fn, dy, *inputs):
        y, pullback = jax.vjp(fn, *inputs)
        return y, *pullback(dy)

    dy = normal(0, *shape[:-1], copies * channels, dtype=case.dtype)
    x = normal(1, *shape, dtype=case.dtype)
    inputs = dy, x, *(1 + normal(seed, copies * channels, scale=0.2) for seed in (2, 3))
    with jax.default_matmul_precision("highest"), as_if_expansions_were_large():
        found = jax.jit(partial(step, jcc.accelerate(block)))(*inputs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(partial(step, block))(*map(np.float64, inputs))
    noise = np.sqrt(x.size / channels)
    for value, wanted, scale in zip(found, expected, (1, 1, noise, noise), strict=True):
        assert_close(
            value, wanted, value.dtype.name if value.ndim > 1 else _sums(case), scale=scale
        )


def normalised_on_load(case):
    """A wide layer of this window with a scale and a shift of x, and no gradient."""
    channels, features = 64 + 8 * case.x[-1], 128 + 8 * case.features
    x = normal(0, *case.x[:-1], channels, dtype=case.dtype)
    w = normal(1, *case.window, channels, features, scale=(prod(case.window) * channels) ** -0.5)
    scale, shift = (normal(seed, len(x), channels) for seed in (2, 3))

    def layer(x, w, scale, shift):
        steps = {"input_scale": scale, "input_shift": shift, "input_activation": "silu"}
        return jcc.conv(x, w, dilation=case.dilation, dtype=x.dtype, **steps)

    with as_if_large():
        found = jax.jit(layer)(x, w, scale, shift)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(layer)(*map(np.float64, (x, w, scale, shift)))
    assert_close(found, expected, case.dtype)


def rearranged(case):
    """A wide layer of this window with a gate or depth-to-space, alone and with its gradients."""
    channels, features = 24 + 8 * case.x[-1], 64 * (1 + case.features % 3)
    x = normal(0, *case.x[:-1], channels, dtype=case.dtype)
    w = normal(1, *case.window, channels, features, scale=(prod(case.window) * channels) ** -0.5)
    gate = {"gate": ("tanh", "sigmoid"), "strides": case.strides, "dilation": case.dilation}
    last = gate if sum(case.x) % 3 else {"depth_to_space": 2, "activation": "silu"}

    def step(x, w, bias):
        def layer(x, w, bias):
            return jcc.conv(x, w, bias, dtype=x.dtype, **last)

        y, pullback = jax.vjp(layer, x, w, bias)
        return (
            layer(x, w, bias),
            y,
            *pullback(normal(3, *y.shape, dtype=case.dtype).astype(y.dtype)),
        )

    inputs = x, w, normal(2, features)
    with as_if_large():
        found = jax.jit(step)(*inputs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(step)(*map(np.float64, inputs))
    noise = np.sqrt(found[0].size / features)
    for value, wanted, scale in zip(found, expected, (1, 1, 1, noise, noise), strict=True):
        assert_close(value, wanted, case.dtype, scale=scale)


def _sums(case):
    """The scale and the shift are float32, and their gradients sum values of the data's dtype."""
    return "float32" if case.dtype == "float64" else case.dtype


TRANSFORMATIONS = (
    *[gradient] * 3,
    first_layer,
    cancelling,
    rematerialised,
    per_example,
    ensemble,
    mapped_operands,
    mapped_samples,
    forward_mode,
)


def with_large_depthwise_window(case, rng):
    """Which `random_case` is too small to draw."""
    if case.rank > 2 or case.dtype not in ("bfloat16", "float16"):
        return case
    window = rng.integers(7, 16, 2) if case.rank == 2 else rng.integers(15, 70, 1)
    sizes, channels = (
        window + rng.integers(0, 200 // case.rank**3, case.rank),
        8 * rng.integers(1, 6),
    )
    plain = {"strides": 1, "dilation": 1, "padding": str(rng.choice(["SAME", "VALID"]))}
    x = tuple(map(int, (case.x[0], *sizes, channels)))
    return case.but(x=x, window=tuple(window.tolist()), features=x[-1], groups=x[-1], **plain)


def run(seed):
    rng = np.random.default_rng(seed)
    case = random_block(rng) if rng.integers(4) else random_case(rng)
    transformation = TRANSFORMATIONS[rng.integers(len(TRANSFORMATIONS))]
    if seed % 12 == 11 and prod(case.x[1:-1]) >= 16:
        transformation = normalised
    elif seed % 24 == 17 and case.dtype in ("bfloat16", "float16"):
        transformation = normalised_on_load
    elif seed % 8 == 1 and case.dtype in ("bfloat16", "float16"):
        transformation = rearranged
    # Tuning takes most of the time, and choosing by rule has to be right too.
    options = jcc.options(autotune=bool(rng.integers(16) == 0))
    sizes = as_if_large() if rng.integers(2) else nullcontext()
    copies = as_if_copies_were_large() if rng.integers(2) else nullcontext()
    borders = as_if_borders_were_far_apart() if rng.integers(4) else nullcontext()
    crops = not isinstance(case.padding, str) and np.min(case.padding) < 0
    if rng.integers(4) == 0 and not (case.transposed or crops):
        case = case.but(modes=tuple(rng.choice(MODES, case.rank).tolist()))
    if seed % 4 == 2 and case.groups == 1 and case.rank < 3 and case.dtype != "float64":
        case = case.but(x=(*case.x[:-1], 24), parts=(16, 8))
    elif seed % 16 == 4:
        case = with_large_depthwise_window(case, rng)
    wide, parts = jax.enable_x64(case.dtype == jnp.float64.dtype), as_if_parts_were_large()
    try:
        with wide, options, sizes, copies, borders, parts:
            transformation(case)
    except Exception as error:
        error.add_note(f"{transformation.__name__} of {case}")
        error.add_note(_command(seed))
        raise


def _command(seed):
    return f"To reproduce: python -m tests.fuzz --first {seed} --count 1"


def _failure(seed):
    faulthandler.enable()
    try:
        run(seed)
    except Exception as error:
        return "".join(traceback.format_exception_only(error))
    finally:
        if seed % 16 == 0:
            jax.clear_caches()
    return None


# Compiling takes the time, so XLA times nothing and uses its older emitters for the CPU.
QUICK_XLA_FLAGS = (
    "--xla_gpu_autotune_level=0"
    " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)


def failures(seeds, jobs, attempt=_failure):
    """Yields None or a report for each seed. Each job has a process, so a crash has a seed."""
    own = threading.local()

    def in_process(seed):
        if not hasattr(own, "process"):
            own.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return own.process.submit(attempt, seed).result()
        except BrokenProcessPool:
            del own.process
            return f"The process crashed.\n{_command(seed)}\n"

    threads = ThreadPoolExecutor(jobs)
    try:
        for done in as_completed([threads.submit(in_process, seed) for seed in seeds]):
            yield done.result()
    finally:
        threads.shutdown(cancel_futures=True)


def main(doc=__doc__, attempt=_failure, module="tests.fuzz"):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1, help="processes, which share the GPU")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_FLAGS", QUICK_XLA_FLAGS)
    failed, seeds = 0, range(args.first, args.first + args.count)
    for done, failure in enumerate(failures(seeds, args.jobs, attempt), 1):
        if failure:
            failed += 1
            print(failure.replace("tests.fuzz", module), flush=True)
        if done % 100 == 0 or done == args.count:
            print(f"{done - failed} passed, {failed} failed", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
