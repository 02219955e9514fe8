"""Times whole steps of stock networks with `accelerate`, in lax and in PyTorch, and checks them."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..networks import NETWORKS
from . import report
from .contenders import CHOICES, CONTENDERS
from .race import Race
from .record import Record, timed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of {', '.join(NETWORKS)} (default: all)")
    add("--contenders", nargs="*", choices=CONTENDERS, default=CONTENDERS, help="default: all")
    add("--engines", choices=CHOICES, default="tuned", help="how ours chooses them")
    add("--reuse", type=Path, metavar="FOLDER", help="keep compiled programs here; they are code")
    add("--stored", type=Path, metavar="JSON", help="take the other contenders' results from here")
    add("--json", type=Path, help="write the results here, as they come")
    add("--kernels", type=int, default=0, metavar="COUNT", help="list each step's longest kernels")
    add("--jobs", type=int, default=5, help="networks that a contender compiles side by side")
    add(
        "--compile-seconds",
        type=float,
        default=3600,
        metavar="LIMIT",
        help="then go on with what has compiled",
    )
    add("--tiny", action="store_true", help="sizes for a CPU")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    if unknown := set(args.names) - set(NETWORKS):
        parser.error(f"no network is named {sorted(unknown)}")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent}")
    networks = [*dict.fromkeys(args.names or NETWORKS)]
    contenders = [name for name in CONTENDERS if name in args.contenders]

    record = Record(args.tiny, args.json)
    if args.stored:
        try:
            stored = Record.read(args.stored)
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"{args.stored} holds no results of this benchmark: {error!r}")
        if stored.tiny != args.tiny:
            parser.error(
                f"{args.stored} was measured {'with' if stored.tiny else 'without'} --tiny"
            )
        for network in networks:
            for name, entry in timed(stored.rows.get(network, {})).items():
                if name not in contenders:
                    record.add(network, name, **entry | {"stored": True})

    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.reuse or Path(scratch, "programs")).resolve()
        race = Race(networks, contenders, record, folder, Path(scratch), args.engines)
        race.run(args.jobs, args.compile_seconds)
    if args.kernels:
        print(report.longest_kernels(record.rows, args.kernels))
    print(report.summary(record.rows))
    return 0 if report.passed(record.rows) else 1


if __name__ == "__main__":
    sys.exit(main())
