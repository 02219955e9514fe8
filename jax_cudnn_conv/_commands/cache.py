"""Lists and clears the disk cache, whose keys docs/formats.md describes."""

import json
import re
from collections import defaultdict

from .._runtime import native

_PLAN = re.compile(r"plan \d+ (?P<setting>.*) sources \d+\n(?P<problem>\{.*\})")
_CHOICE = re.compile(r"(?P<engine>.*)\n(?P<nanoseconds>\d+)\n")


def list_cache() -> bool:
    choices, kernels = defaultdict(list), 0
    entries = native().cache_summaries()
    for _, *texts in entries:
        key, value = (text.decode(errors="replace") for text in texts)
        kernels += key.startswith("kernel ")
        if (plan := _PLAN.fullmatch(key)) and (choice := _CHOICE.match(value)):
            choices[plan["setting"]].append(_line(plan["problem"], choice))
    for setting, lines in sorted(choices.items()):
        print(setting, *sorted(lines), sep="\n  ")
    count = sum(map(len, choices.values()))
    unknown = len(entries) - count - kernels
    others = f", {unknown} unreadable" if unknown else ""
    print(f"{_where()}: {count} choices, {kernels} kernels{others}, {_size(entries)}")
    return True


def clear_cache() -> bool:
    entries = native().cache_summaries()
    native().cache_trim(0)
    left = native().cache_summaries()
    if left:
        print(f"{_where()}: {len(left)} entries could not be deleted, or were written meanwhile")
    else:
        print(f"{_where()}: deleted {len(entries)} entries, {_size(entries)}")
    return not left


def _line(problem: str, choice: re.Match[str]) -> str:
    try:
        p = json.loads(problem)
        x = "x".join(map(str, (p["batch"], *p["x_size"], p["channels"])))
        w = "x".join(map(str, (*p["window"], p["channels"] // p["groups"], p["features"])))
        layer = f"{p['op']:9}{p['dtype']:9}x {x:20} w {w:16}"
    except (ValueError, KeyError):
        layer = "(damaged)"
    microseconds = int(choice["nanoseconds"]) / 1000
    return f"{layer} {choice['engine']}" + (f", {microseconds:.1f} us" if microseconds else "")


def _where() -> str:
    return native().cache_folder() or "no cache folder"


def _size(entries: list[tuple[int, bytes, bytes]]) -> str:
    return f"{sum(size for size, _, _ in entries) / 2**20:.1f} MiB"
