"""Times kinds of program that JAX's users have reported as slow, with and without `accelerate`."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_cudnn_conv as jcc

from .first_calls import host_noise

_conv = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME")
_channel_last = partial(_conv, dimension_numbers=("NHWC", "HWIO", "NHWC"))


class Program(NamedTuple):
    function: Callable[[Array, Array], Array]
    x: tuple[int, ...]
    w: tuple[int, ...]
    dtype: str
    gradients: tuple[int, ...] = ()  # Of which arguments.
    deterministic: bool = False  # On our side.


def _ten_wide_layers(x: Array, weights: Array) -> Array:
    for w in weights:
        x = _conv(x, w, window_strides=(1,), dimension_numbers=("NWC", "WIO", "NWC")) + w[0, 0]
    return x


def _position_embedding(x: Array, w: Array) -> Array:
    return _conv(x, w, window_strides=(1,), padding=[(64, 64)], feature_group_count=16)


def _upsampled(x: Array, w: Array) -> Array:
    return _channel_last(x.repeat(2, 1).repeat(2, 2), w)


def _member(x: Array, w: Array) -> Array:
    return jax.nn.relu(_channel_last(x, w) + w[0, 0, 0])


def _padded(mode: str, x: Array, w: Array) -> Array:
    return _channel_last(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode), w, padding="VALID")


def _gated(x: Array, w: Array) -> Array:
    z = _conv(x, w, window_strides=(1,), dimension_numbers=("NWC", "WIO", "NWC")) + w[0, 0]
    first, second = jnp.split(z, 2, -1)
    return jnp.tanh(first) * jax.nn.sigmoid(second)


def _shuffled(x: Array, w: Array) -> Array:
    n, height, width, _ = x.shape
    blocks = _member(x, w).reshape(n, height, width, 2, 2, -1)
    return blocks.swapaxes(2, 3).reshape(n, 2 * height, 2 * width, -1)


_NARROW_GATE = (16, 16384, 64), (3, 64, 128), "bfloat16"
_WIDE_GATE = (32, 4096, 192), (5, 192, 384), "bfloat16"
_SHUFFLE = (16, 96, 96, 64), (3, 3, 64, 256), "bfloat16"
_IMAGES = (16, 256, 256, 64), (3, 3, 64, 64), "float32", (0, 1)
PROGRAMS = {
    "ten_wide_1d": Program(_ten_wide_layers, (16, 512, 2048), (10, 3, 2048, 2048), "float16"),
    "long_groups": Program(_position_embedding, (44, 768, 49), (768, 48, 128), "float16", (1,)),
    "deterministic": Program(
        partial(_conv, rhs_dilation=(2, 2)), (32, 512, 32, 32), (64, 512, 3, 3), "float32", (), True
    ),
    "upsampled": Program(_upsampled, (4, 256, 256, 256), (3, 3, 256, 256), "float16"),
    "ensemble": Program(jax.vmap(_member), (10, 256, 32, 32, 3), (10, 3, 3, 3, 64), "float32"),
    "zero_padded": Program(partial(_padded, "constant"), *_IMAGES),
    "reflect_padded": Program(partial(_padded, "reflect"), *_IMAGES),
    "circular_padded": Program(partial(_padded, "wrap"), *_IMAGES),
    "gate": Program(_gated, *_NARROW_GATE),
    "gate_train": Program(_gated, *_NARROW_GATE, (0, 1)),
    "wide_gate": Program(_gated, *_WIDE_GATE),
    "wide_gate_train": Program(_gated, *_WIDE_GATE, (0, 1)),
    "shuffle": Program(_shuffled, *_SHUFFLE),
    "shuffle_train": Program(_shuffled, *_SHUFFLE, (0, 1)),
    "complex": Program(
        partial(_channel_last, padding="VALID"),
        (32, 128, 256, 2),
        (5, 5, 2, 8),
        "complex64",
        (0, 1),
    ),
}


def step_of(program: Program) -> Callable[[Array, Array], Any]:
    """The result, and then the gradients, for which the result serves as its own."""
    function = jcc.accelerate(program.function)

    def step(x: Array, w: Array) -> Any:
        with jcc.options(deterministic=program.deterministic):
            y, pullback = jax.vjp(function, x, w)
        gradients = pullback(lax.optimization_barrier(y))
        return y, *(gradients[i] for i in program.gradients)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help=", ".join(PROGRAMS))
    names = parser.parse_args().names
    if unknown := set(names) - set(PROGRAMS):
        parser.error(f"no program is named {sorted(unknown)}")
    print(f"{'':16}   ours us    lax us   gain  ours MiB   lax MiB  difference")
    for name in names:
        program = PROGRAMS[name]
        x, w = host_noise(program.x, program.dtype, 0), host_noise(program.w, program.dtype, 1)
        found = jcc.compare(step_of(program), x, w / 80)
        ours, theirs = found.accelerated, found.lax
        print(
            f"{name:16}{ours.step * 1e6:10.0f}{theirs.step * 1e6:10.0f}{found.speed_up:7.2f}"
            f"{ours.memory >> 20:10}{theirs.memory >> 20:10}{found.differences[0].relative:12.0e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
