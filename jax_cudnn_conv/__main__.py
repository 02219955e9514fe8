"""`python -m jax_cudnn_conv`: checks the installation, writes a report, or manages the cache."""

import argparse
import sys
from collections.abc import Sequence

from ._commands.cache import clear_cache, list_cache
from ._commands.checks import check, report


def main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m jax_cudnn_conv", description="Checks the installation against lax."
    )
    commands = parser.add_mutually_exclusive_group()
    for flag, command, text in (
        ("--report", report, "check and time many layers, for a bug report; takes a few minutes"),
        ("--cache", list_cache, "list the stored choices and kernels"),
        ("--clear-cache", clear_cache, "delete them"),
    ):
        commands.add_argument(flag, dest="command", action="store_const", const=command, help=text)
    try:
        return 0 if (parser.parse_args(arguments).command or check)() else 1
    except RuntimeError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
