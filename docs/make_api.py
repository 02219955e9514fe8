"""Writes api.md from the public functions' docstrings: python -m docs.make_api"""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax_cudnn_conv as jcc

PAGE = Path(__file__).with_name("api.md")
_HEAD = """# API reference

Made from the docstrings by `python -m docs.make_api`. [interface.md](interface.md) has the
examples, numerics and limits.
"""


def _signature(name: str, function: Callable[..., Any]) -> str:
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    text = f"{name}{inspect.Signature(bare)}".replace("Ellipsis", "...")
    return textwrap.fill(text, 100, subsequent_indent="    ")


def _markdown(docstring: str) -> str:
    """A section such as `Args:` becomes a list."""

    def section(found: re.Match[str]) -> str:
        body = textwrap.dedent(found[2])
        if found[1] == "Args":
            body = re.sub(r"^([\w*]+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"**{found[1]}**\n\n{body}"

    return re.sub(r"^(\w+):\n((?:    .*\n?)+)", section, docstring, flags=re.MULTILINE)


def text() -> str:
    parts = [_HEAD]
    for name in jcc.__all__:
        function = getattr(jcc, name)
        body = _markdown(inspect.cleandoc(function.__doc__))
        parts.append(f"## {name}\n\n```text\n{_signature(name, function)}\n```\n\n{body}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text())
