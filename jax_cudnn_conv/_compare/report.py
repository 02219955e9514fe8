"""What `compare` returns."""

from dataclasses import dataclass
from statistics import median

from .._explain import tables
from .differences import Difference

_SHOWN = 3
_BAR_PIXELS = 240
_COLOURS = {"lax": "#8c8c8c", "accelerate": "#2a78d6"}


@dataclass(frozen=True)
class Side:
    """Times are in seconds.

    Attributes:
        samples: each measurement of a warm call.
        first_call: tracing, compiling, tuning and one run.
        memory: the bytes that the program needs beside its arguments and results.
    """

    samples: tuple[float, ...]
    first_call: float
    memory: int

    @property
    def step(self) -> float:
        return median(self.samples)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a table, and shows as a chart in a notebook."""

    device: str
    lax: Side
    accelerated: Side
    differences: tuple[Difference, ...]
    notes: tuple[str, ...] = ()

    @property
    def speed_up(self) -> float:
        return self.lax.step / self.accelerated.step

    def _verdict(self) -> str:
        lax, ours = (_typical(side.samples) for side in (self.lax, self.accelerated))
        if ours[0] <= lax[-1] and lax[0] <= ours[-1]:
            return f"On {self.device}, the two step times are within each other's noise."
        factor = max(self.speed_up, 1 / self.speed_up)
        way = "faster" if self.speed_up > 1 else "slower"
        return f"On {self.device}, a step is {factor:.2f}x {way} with accelerate."

    def _measures(self) -> dict[str, list[tuple[float, str]]]:
        sides = self.lax, self.accelerated
        return {
            "step": [(side.step, tables.duration(side.step)) for side in sides],
            "first call": [(side.first_call, tables.duration(side.first_call)) for side in sides],
            "temporary memory": [(side.memory, tables.size(side.memory)) for side in sides],
        }

    def _differences(self) -> tables.Table:
        rows = [
            (d.name, f"{d.absolute:.1e}", f"{d.largest:.1e}")
            for d in self.differences[:_SHOWN]
            if d.absolute
        ]
        if not rows:
            return [("The results are identical.",)]
        return [(f"of {len(self.differences)} results", "differs by", "its largest value"), *rows]

    def __repr__(self) -> str:
        rows = [(name, *(text for _, text in pair)) for name, pair in self._measures().items()]
        both = map(tables.as_text, ([("", *_COLOURS), *rows], self._differences()))
        return "\n\n".join([self._verdict(), *both, *self.notes])

    def _repr_html_(self) -> str:
        rows = (
            f"<tr>{tables.element('th', name)}<td>{_bars(pair)}</td></tr>"
            for name, pair in self._measures().items()
        )
        return tables.page(
            [
                tables.element("p", self._verdict()),
                f"<table>{''.join(rows)}</table>",
                tables.as_html(self._differences()),
                *(tables.element("p", note) for note in self.notes),
            ]
        )


def _typical(samples: tuple[float, ...]) -> list[float]:
    """Without the slowest, which is often some other process's doing."""
    return sorted(samples)[:-1]


def _bars(pair: list[tuple[float, str]]) -> str:
    longest = max(value for value, _ in pair) or 1
    return "".join(
        '<div style="text-align:left;white-space:nowrap"><span style="display:inline-block;'
        f'height:0.8em;width:{value / longest * _BAR_PIXELS:.0f}px;background:{colour}"></span>'
        f" {text}, {name}</div>"
        for (value, text), (name, colour) in zip(pair, _COLOURS.items())
    )
