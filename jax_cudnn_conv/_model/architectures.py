"""What the route needs to know of each kind of GPU."""

from typing import NamedTuple

_KIB = 1024
_SINCE_AMPERE = ("bfloat16", "float16", "float32")  # float32 as TF32.


class Architecture(NamedTuple):
    shared_bytes: int  # The most that one block can have.
    multiprocessors: int  # Of the largest chip.
    tensor_cores: tuple[str, ...] = _SINCE_AMPERE
    tma_and_wgmma: bool = False  # What hopper.cu is written in.


# By compute capability, as in sm_90.
ARCHITECTURES = {
    80: Architecture(163 * _KIB, 128),
    86: Architecture(99 * _KIB, 84),
    89: Architecture(99 * _KIB, 144),
    90: Architecture(227 * _KIB, 144, tma_and_wgmma=True),
    100: Architecture(227 * _KIB, 160),
    120: Architecture(99 * _KIB, 192),
}

# For a program whose GPU is not known. What is stated for Hopper runs in cuDNN on the others.
PORTABLE = ARCHITECTURES[90]


def architecture_of(capability: int) -> Architecture:
    """A card that has no row takes the one before it."""
    earlier = [known for known in ARCHITECTURES if known <= capability]
    return ARCHITECTURES[max(earlier, default=min(ARCHITECTURES))]
