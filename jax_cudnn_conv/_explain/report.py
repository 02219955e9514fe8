"""What `explain` and `plan` return."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from . import tables
from .cards import Card
from .row import Row

_HEADINGS = ("layer", "runs", "operation", "shapes", "dtype", "engine", "fused", "time", "floor")
_SMALL = 3  # Microseconds.


@dataclass(frozen=True, repr=False)
class Report(Sequence[Row]):
    """A sequence of rows in program order. It prints as a table, with repeated rows folded."""

    rows: tuple[Row, ...]
    card: Card | None = field(default=None, compare=False)
    planned: bool = field(default=False, compare=False)

    def __getitem__(self, index):  # type: ignore[no-untyped-def]
        return self.rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def time(self) -> float | None:
        """Microseconds in all the runs of the rows that were timed."""
        return _total((row.time, row.runs) for row in self.rows)

    @property
    def floor(self) -> float | None:
        """Microseconds in all the runs of every row."""
        return _total((row.floor, row.runs) for row in self.rows)

    def _notes(self) -> dict[str, str]:
        """Each text, and the mark that the table has for it."""
        texts = dict.fromkeys(text for row in self.rows for text in _remarks(row))
        return {text: f"[{number}]" for number, text in enumerate(texts, 1)}

    def _table(self) -> tables.Table:
        alike: dict[tuple[Row, str | None, float | None], list[Row]] = {}
        for row in self.rows:
            alike.setdefault((row, row.stopped, row.floor), []).append(row)
        marks = self._notes()
        lines = (
            (*_cells(rows), "".join(marks[text] for text in _remarks(rows[0])))
            for rows in alike.values()
        )
        columns = zip((*_HEADINGS, "notes"), *lines)
        return list(zip(*(column for column in columns if any(column[1:]))))

    def _paragraphs(self) -> list[str]:
        return [*(f"{mark} {text}" for text, mark in self._notes().items()), *self._summary()]

    def _summary(self) -> Iterator[str]:
        floored = [row for row in self.rows if row.floor is not None]
        if count := sum(row.runs for row in floored if row.dtype == "float32"):
            yield f"Runs in float32: {count}. In 16 bits their floor would be half or less."
        if count := sum(row.runs for row in floored if (row.floor or 0) < _SMALL):
            yield (
                f"Runs with a floor under {_SMALL} us: {count}. Launching those costs as much as "
                "their work, so try a larger batch."
            )
        yield from self._totals()

    def _totals(self) -> Iterator[str]:
        runs = sum(row.runs for row in self.rows)
        in_lax = sum(row.runs for row in self.rows if row.implementation == "xla")
        fused = sum(row.runs for row in self.rows if row.fused)
        yield f"Runs in all: {runs}. With fused steps: {fused}. Left to XLA: {in_lax}."
        if self.card is None:
            yield 'For the plan on a GPU, call jcc.plan("H100", fn, *args) with your card\'s name.'
            return
        if self.planned:
            yield f"Planned for {self.card.name}. Nothing ran, and tuning may choose other engines."
        if self.floor is None:
            yield f"There are no floors, since the peak rates of {self.card.name} are not known."
        else:
            yield f"Floor of all runs on {self.card.name}: {_duration(self.floor)}."
        if self.time:
            timed = [row for row in self.rows if row.time]
            floor = _total((row.floor, row.runs) for row in timed)
            ratio = f", {self.time / floor:.2f}x their floor" if floor else ""
            yield (
                f"Time of the {sum(row.runs for row in timed)} timed runs: "
                f"{_duration(self.time)}{ratio}. The rest of a step, which jcc.compare times, is "
                "XLA's."
            )

    def __repr__(self) -> str:
        if not self.rows:
            return "no convolutions"
        paragraphs = map(tables.printable, self._paragraphs())
        return "\n".join([tables.as_text(self._table()), "", *paragraphs])

    def _repr_html_(self) -> str:
        if not self.rows:
            return "<p>no convolutions</p>"
        paragraphs = (tables.element("p", text) for text in self._paragraphs())
        return tables.page([tables.as_html(self._table()), *paragraphs])


def _total(pairs: Iterable[tuple[float | None, int]]) -> float | None:
    known = [value * runs for value, runs in pairs if value is not None]
    return sum(known) if known else None


def _duration(microseconds: float | None) -> str:
    return "" if microseconds is None else tables.duration(microseconds / 1e6)


def _remarks(row: Row) -> Iterator[str]:
    if row.reason:
        yield f"Left to XLA: {row.reason}."
    if row.stopped:
        yield " ".join(filter(None, (row.stopped, row.advice)))


def _cells(rows: list[Row]) -> tuple[str, ...]:
    first, others = rows[0], len({row.layer for row in rows}) - 1
    return (
        (first.layer or "") + (f" and {others} more" if others else ""),
        str(sum(row.runs for row in rows) or "within"),
        first.operation,
        " ".join("x".join(map(str, shape)) for shape in first.shapes),
        first.dtype,
        first.engine,
        "+".join(first.fused),
        _duration(first.time),
        _duration(first.floor),
    )
