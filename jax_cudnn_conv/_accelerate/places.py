"""Where in a user's program an equation was written."""

import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

PACKAGE = Path(__file__).parents[1]
_EXPLAIN = str(PACKAGE / "_explain")
_JAX = Path(jax.__file__).parent
_STANDARD = Path(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}


class Line(NamedTuple):
    file: Path
    number: int
    function: str

    def __str__(self) -> str:
        if self.file.parent.name.startswith("ipykernel_"):  # The file's name is a cell's hash.
            return f"{self.function} (line {self.number} of its cell)"
        # A library's file comes with its package, since a name such as nn.py says little.
        inside = takewhile(lambda part: part not in _INSTALLED, reversed(self.file.parts))
        name = "/".join(reversed(list(inside))) if self.is_installed else self.file.name
        return f"{name}:{self.number}"

    @property
    def is_installed(self) -> bool:
        return not _INSTALLED.isdisjoint(self.file.parts)


def lines_of(eqn: JaxprEqn) -> tuple[Line, ...]:
    """The calls that led to it inside the explained function, from the innermost."""
    frames = getattr(eqn.source_info.traceback, "frames", ())
    inside = takewhile(lambda frame: not frame.file_name.startswith(_EXPLAIN), frames)
    return tuple(
        Line(file, frame.line_num, frame.function_name)
        for frame in inside
        if (file := _file_of_the_model(frame.file_name))
    )


@lru_cache(maxsize=1024)
def _file_of_the_model(name: str) -> Path | None:
    file = Path(name)
    standard = file.is_relative_to(_STANDARD) and _INSTALLED.isdisjoint(file.parts)
    return None if standard or file.is_relative_to(_JAX) or file.is_relative_to(PACKAGE) else file


def best_line(lines: Iterable[Line]) -> str | None:
    """The user's own, or else a library's."""
    best = min(lines, key=lambda line: line.is_installed, default=None)
    return str(best) if best else None
