"""Everything static about one convolution: the parameter of the primitives."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import lax

from .architectures import PORTABLE, Architecture
from .dtypes import GPU_DTYPES, VECTOR_BYTES, sum_dtype
from .geometry import Geometry, Role, Shape
from .options import Options
from .rivals import why_lax_wins
from .steps import Step, Steps

Op = Literal["fprop", "dgrad", "wgrad"]

LARGE_PIXELS = 2**15
LARGE_RESULT = 2**22  # A tile of streamed.cu for each multiprocessor.
# The depthwise layers for which stencil.cu has a kernel in every pass, and so needs no cuDNN.
_MAX_LONE_MULTIPLIER = 2
_MAX_MULTIPLIER = 32

# One trilinear form gives all three: each makes one of x, w and y from the other two.
_ROLES: dict[Op, tuple[Role, Role, Role]] = {
    "fprop": ("x", "w", "y"),
    "dgrad": ("y", "w", "x"),
    "wgrad": ("x", "y", "w"),
}


@dataclass(frozen=True)
class Junction:
    """What the input's gradient goes through for the layer's neighbours."""

    carries: bool = True  # That of the input's other readers is added to it.
    made_by: Steps = ()  # The input is this activation's result, whose derivative comes last.


@dataclass(frozen=True)
class Problem:
    op: Op
    geometry: Geometry
    dtype: jnp.dtype  # In which the operands are multiplied.
    precision: lax.Precision
    implementation: str | None
    options: Options
    # Those of x, w and y that are stored in another dtype, as float32 weights of 16-bit data are.
    stored: tuple[tuple[Role, jnp.dtype], ...] = ()
    prologue: Steps = ()  # Without operands, except in the call that `_primitives/fed.py` makes.
    prologue_of: Role = "x"
    epilogue: Steps = ()
    saved_at: int | None = None  # Which of the epilogue's values the derivatives are given.
    junction: Junction | None = None  # Only the derivatives have one.
    # The channels of the arrays that this side concatenates. Only rounding depends on it.
    parts: Shape = ()
    parts_of: Role = "x"
    declined: str | None = None  # Why `implementation` was made "xla", if the user did not.
    architecture: Architecture = PORTABLE  # Lowering puts the device's here.

    @property
    def operands(self) -> tuple[Role, Role]:
        return _ROLES[self.op][:2]

    @property
    def result(self) -> Role:
        return _ROLES[self.op][2]

    @property
    def result_shape(self) -> Shape:
        return self.geometry.shape(self.result)

    @property
    def result_dtype(self) -> jnp.dtype:
        return self.dtype_of(self.result)

    @property
    def wide(self) -> bool:
        """Whether 16-bit operands give a float32 result."""
        return self.result_dtype.itemsize > self.dtype.itemsize

    @property
    def keeps(self) -> bool:
        """Whether the saved value is a second result."""
        return self.saved_at is not None and self.saved_at < len(self.epilogue)

    @property
    def carries(self) -> bool:
        return bool(self.junction and self.junction.carries)

    @property
    def made_by(self) -> Steps:
        return self.junction.made_by if self.junction else ()

    @property
    def tensor_cores(self) -> bool:
        exact = self.dtype == jnp.float32 and self.precision == lax.Precision.HIGHEST
        return self.dtype.name in self.architecture.tensor_cores and not exact

    @property
    def channelwise(self) -> bool:
        """Whether it runs as a depthwise layer. With many features for each channel, as in an
        ensemble's stem for grey images, it is faster as one with groups."""
        g = self.geometry
        few = g.group_features <= _MAX_MULTIPLIER or not self.tensor_cores
        return g.depthwise and g.groups > 1 and few

    @property
    def vector(self) -> int:
        """Elements in the 16 bytes that the tensor-core engines load at once."""
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def large(self) -> bool:
        """Whether it fills a GPU. If not, launches count for more than efficient tiles."""
        g = self.geometry
        return max(g.size("x") // g.channels, g.size("y") // g.features) >= LARGE_PIXELS

    @property
    def has_large_result(self) -> bool:
        return self.geometry.size(self.result) >= LARGE_RESULT

    @property
    def lax_reason(self) -> str | None:
        """Why this runs in lax even on an NVIDIA GPU."""
        if self.implementation == "xla":
            return self.declined or 'implementation="xla"'
        if self.options.engine(self.op) == "xla":
            return "forced by options"
        impossible = unsupported(self.dtype, self.geometry.rank) or self._beyond_the_card()
        if impossible or self.steered:
            return impossible
        return why_lax_wins(self.geometry, self.dtype, self.tensor_cores)

    @property
    def steered(self) -> bool:
        """Whether the user asked for something that lax would not heed."""
        return bool(self.implementation or self.options.engines or self.options.deterministic)

    def _beyond_the_card(self) -> str | None:
        card, g = self.architecture, self.geometry
        if not card.runs_kernels:
            return f"sm_{card.capability} is older than this package's kernels"
        stencil_alone = (
            self.implementation is None
            and self.dtype != jnp.float64
            and g.depthwise
            and g.groups > 1
            and g.group_features <= _MAX_LONE_MULTIPLIER
        )
        if self.dtype.name in card.cudnn_dtypes or stencil_alone:
            return None
        return f"cuDNN has no fast {self.dtype.name} engines on sm_{card.capability}"

    def dtype_of(self, role: Role) -> jnp.dtype:
        return dict(self.stored).get(role, self.dtype)

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def storing(self, role: Role, dtype: jnp.dtype) -> Self:
        stored = dict(self.stored) | {role: dtype}
        return self.but(stored=tuple(sorted(s for s in stored.items() if s[1] != self.dtype)))

    def with_wide_dw(self) -> Self:
        """For a dw that is only a part of a sum, and so must not be rounded yet."""
        return self.storing("w", sum_dtype(self.dtype))

    def multiplying_in(self, dtype: jnp.dtype) -> Self:
        """With x, w and y stored as before."""
        stored = [(role, self.dtype_of(role)) for role in sorted(_ROLES[self.op])]
        return self.but(dtype=dtype, stored=tuple(s for s in stored if s[1] != dtype))

    def until(self, value: int) -> Self:
        """The problem whose result is this value of the epilogue."""
        return self.but(epilogue=self.epilogue[:value], saved_at=None)

    def making(self, result: Role) -> Self:
        """The bare convolution of this geometry whose result is `result`."""
        op = next(op for op, roles in _ROLES.items() if roles[2] == result)
        return self.until(0).but(op=op, prologue=(), prologue_of="x", junction=None)

    def input_gradient(self) -> Self:
        """The convolution that gives the input's gradient from dz, through the prologue and the
        junction. `lax_steps.operands_back` has its operands."""
        steps = [replace(step, pulls_back=True) for step in self.prologue]
        steps += [Step("add")] * self.carries
        steps += [replace(step, pulls_back=True, at_output=True) for step in self.made_by]
        full = tuple(replace(step, extent="full", dtype=self.dtype) for step in steps)
        return self.making(self.operands[0]).but(epilogue=full)

    def weight_gradient(self) -> Self:
        side = self.operands[0] if self.prologue else "x"
        return self.making("w").but(prologue=self.prologue, prologue_of=side)

    def for_gradients(self) -> Self:
        """A float32 result's gradient is rounded to the data's dtype, unless that loses range or
        precision that was asked for."""
        exact = self.dtype == jnp.float16 or self.precision == lax.Precision.HIGHEST
        if self.wide and exact:
            return self.multiplying_in(self.result_dtype)
        return self.storing(self.result, self.dtype)


def unsupported(dtype: jnp.dtype, rank: int) -> str | None:
    if dtype.name not in GPU_DTYPES:
        return f"cuDNN does not take {dtype.name}"
    if not 1 <= rank <= 3:
        return f"cuDNN takes 1 to 3 spatial axes, not {rank}"
    return None
