"""What the route needs to know of each kind of GPU."""

from typing import NamedTuple

from .dtypes import GPU_DTYPES

_KIB = 1024
_OLDEST = 70  # That our kernels are written for.


class Architecture(NamedTuple):
    capability: int  # As in sm_90.
    shared_bytes: int  # The most that one block can have.
    multiprocessors: int  # Of the largest chip.
    tensor_speed: int  # Of 16-bit products over float32 ones, on the commonest card.
    tensor_cores: tuple[str, ...] = ("bfloat16", "float16", "float32")  # float32 as TF32.
    cudnn_dtypes: tuple[str, ...] = GPU_DTYPES
    workspace_mib: int = 64  # What cuDNN's best engines need for a large dense layer,
    tf32_copies: bool = True  # and whether those for TF32 also copy the operands.
    tma_and_wgmma: bool = False  # What hopper.cu is written in.

    @property
    def runs_kernels(self) -> bool:
        return self.capability >= _OLDEST


ARCHITECTURES = {
    row.capability: row
    for row in (
        # The cuDNN versions that we accept have no tensor-core engine left for Volta.
        Architecture(70, 96 * _KIB, 84, 8, tensor_cores=(), cudnn_dtypes=()),
        Architecture(
            75, 64 * _KIB, 72, 8, ("float16",), ("float16", "float32", "float64"), workspace_mib=72
        ),
        Architecture(80, 163 * _KIB, 128, 16),
        Architecture(86, 99 * _KIB, 84, 2),
        Architecture(89, 99 * _KIB, 144, 2),
        Architecture(
            90, 227 * _KIB, 144, 14, workspace_mib=24, tf32_copies=False, tma_and_wgmma=True
        ),
        Architecture(100, 227 * _KIB, 160, 28, workspace_mib=96, tf32_copies=False),
        Architecture(120, 99 * _KIB, 192, 2),
    )
}

# For a program whose GPU is not known. What is stated for Hopper runs in cuDNN on the others,
PORTABLE = ARCHITECTURES[90]
# so an export, which may meet any of them, has their room.
EXPORTED = PORTABLE._replace(workspace_mib=96, tf32_copies=True)


def architecture_of(capability: int) -> Architecture:
    """A card that has no row takes the one before it. One before the first runs only lax."""
    earlier = [known for known in ARCHITECTURES if known <= capability]
    if not earlier:
        return ARCHITECTURES[_OLDEST]._replace(capability=capability)
    return ARCHITECTURES[max(earlier)]
