"""Everything static about one convolution: the parameter of the primitives."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import lax

from .geometry import Geometry, Role
from .options import Options

Op = Literal["fprop", "dgrad", "wgrad"]

GPU_DTYPES = ("bfloat16", "float16", "float32", "float64")
LARGE_PIXELS = 2**15

# One trilinear form gives all three: each makes one of x, w and y from the other two.
_ROLES: dict[Op, tuple[Role, Role, Role]] = {
    "fprop": ("x", "w", "y"),
    "dgrad": ("y", "w", "x"),
    "wgrad": ("x", "y", "w"),
}


@dataclass(frozen=True)
class Problem:
    op: Op
    geometry: Geometry
    dtype: jnp.dtype
    precision: lax.Precision
    implementation: str | None
    options: Options
    activation: str = "identity"
    keep_preactivation: bool = False

    @property
    def operands(self) -> tuple[Role, Role]:
        return _ROLES[self.op][:2]

    @property
    def result(self) -> Role:
        return _ROLES[self.op][2]

    @property
    def tensor_cores(self) -> bool:
        exact = self.precision == lax.Precision.HIGHEST
        return self.dtype.itemsize == 2 or (self.dtype == jnp.float32 and not exact)

    @property
    def vector(self) -> int:
        """Elements in the 16 bytes that the tensor-core engines load at once."""
        return 16 // self.dtype.itemsize

    @property
    def large(self) -> bool:
        """Whether it fills a GPU. If not, launches count for more than efficient tiles."""
        g = self.geometry
        return max(g.size("x") // g.channels, g.size("y") // g.features) >= LARGE_PIXELS

    @property
    def lax_reason(self) -> str | None:
        """Why this runs in lax even on an NVIDIA GPU."""
        if self.implementation == "xla":
            return 'implementation="xla"'
        if self.options.engine(self.op) == "xla":
            return "forced by options"
        return unsupported(self.dtype, self.geometry.rank)

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def making(self, result: Role) -> Self:
        """The bare convolution of this geometry whose result is `result`."""
        op = next(op for op, roles in _ROLES.items() if roles[2] == result)
        return self.but(op=op, activation="identity", keep_preactivation=False)


def unsupported(dtype: jnp.dtype, rank: int) -> str | None:
    if dtype.name not in GPU_DTYPES:
        return f"cuDNN does not take {dtype.name}"
    if not 1 <= rank <= 3:
        return f"cuDNN takes 1 to 3 spatial axes, not {rank}"
    return None
