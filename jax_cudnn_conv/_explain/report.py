"""What `explain` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from .._model.geometry import Shape

_HEADINGS = (
    "operation",
    "shapes",
    "dtype",
    "implementation",
    "engine",
    "fused",
    "workspace",
    "time",
    "reason",
)


@dataclass(frozen=True)
class Row:
    """One step of a convolution.

    Attributes:
        operation: "fprop", "dgrad", "wgrad", "bias_grad" (with the activation's derivative) or
            "backward" (the last three in one kernel).
        shapes: of x, w and y, channel-last, as the engine sees them after any rewrite. Of dy alone
            for "bias_grad", and of the operands and the result as written for a lax convolution.
        implementation: "cudnn", "kernel" (this package's) or "xla".
        engine: the name that `options(engines=...)` takes.
        fused: what the call does beside the convolution.
        workspace: the scratch memory that the engine uses, in bytes.
        time: the tuner's measurement in microseconds, or None if it was not timed.
        reason: why it runs in lax, or None.
    """

    operation: str
    shapes: tuple[Shape, ...]
    dtype: str
    implementation: str
    engine: str
    fused: tuple[str, ...] = ()
    workspace: int = 0
    time: float | None = None
    reason: str | None = None

    def _cells(self) -> tuple[str, ...]:
        return (
            self.operation,
            " ".join("x".join(map(str, shape)) for shape in self.shapes),
            self.dtype,
            self.implementation,
            self.engine,
            "+".join(self.fused),
            f"{self.workspace / 1024:,.0f} KiB" if self.workspace else "",
            "" if self.time is None else f"{self.time:.1f} us",
            self.reason or "",
        )


@dataclass(frozen=True, repr=False)
class Report(Sequence[Row]):
    """Prints as a table, and is a sequence of rows in program order."""

    rows: tuple[Row, ...]

    def __getitem__(self, index):  # type: ignore[no-untyped-def]
        return self.rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def _table(self) -> list[tuple[str, ...]]:
        columns = zip(_HEADINGS, *(row._cells() for row in self.rows))
        return list(zip(*(column for column in columns if any(column[1:]))))

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        return "\n".join(lines) or "no convolutions"

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
            for tag, cells in zip(["th", *["td"] * len(self)], self._table())
        )
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"<table>{body}</table>" if body else "<p>no convolutions</p>"
