"""Tables for a terminal and for a notebook. Cells may hold a user's text, which stays text."""

from collections.abc import Iterable, Sequence
from html import escape

Table = Sequence[Sequence[str]]  # The headings come first.


def printable(text: str) -> str:
    """A line break or a terminal's escape code is spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(table: Table) -> str:
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def element(tag: str, text: str) -> str:
    return f'<{tag} style="text-align:left">{escape(printable(text))}</{tag}>'


def as_html(table: Table) -> str:
    rows = ("".join(element("td" if i else "th", c) for c in row) for i, row in enumerate(table))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def page(parts: Iterable[str]) -> str:
    """A notebook would otherwise typeset whatever lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def size(count: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count:.0f} B"
