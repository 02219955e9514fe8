"""Where in a user's program an equation was written."""

import sysconfig
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

PACKAGE = Path(__file__).parents[1]
_JAX = Path(jax.__file__).parent
_STANDARD = Path(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}


class Line(NamedTuple):
    file: Path
    number: int

    def __str__(self) -> str:
        """A library's file comes with its package, since a name such as nn.py says little."""
        inside = takewhile(lambda part: part not in _INSTALLED, reversed(self.file.parts))
        name = "/".join(reversed(list(inside))) if self.is_installed else self.file.name
        return f"{name}:{self.number}"

    @property
    def is_installed(self) -> bool:
        return not _INSTALLED.isdisjoint(self.file.parts)


def lines_of(eqn: JaxprEqn) -> tuple[Line, ...]:
    """The calls that led to it inside the explained function, from the innermost."""
    frames = getattr(eqn.source_info.traceback, "frames", ())
    lines = (Line(Path(frame.file_name), frame.line_num) for frame in frames)
    inside = takewhile(lambda line: line.file.parent != PACKAGE / "_explain", lines)
    return tuple(filter(_is_of_the_model, inside))


def _is_of_the_model(line: Line) -> bool:
    standard = line.file.is_relative_to(_STANDARD) and not line.is_installed
    return not (standard or line.file.is_relative_to(_JAX) or line.file.is_relative_to(PACKAGE))


def best_line(lines: Iterable[Line]) -> str | None:
    """The user's own, or else a library's."""
    best = min(lines, key=lambda line: line.is_installed, default=None)
    return str(best) if best else None
