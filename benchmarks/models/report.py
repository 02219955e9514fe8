"""The tables of a run, and whether it found anything wrong."""

from collections.abc import Mapping
from statistics import geometric_mean

from ..networks import EXTRAS, NETWORKS, YARDSTICK
from . import agreement
from .contenders import CONTENDERS
from .record import Row, best_lax, timed

_MIB = 2**20
_HEADINGS = (
    f"{'':13}{'step, ms':^32}{'gain over':^14}|{'kernels, ms':^28}|"
    f"{'temporary, MiB':^21}|{'error':^16}\n"
    f"{'':13}   ours     lax   fused   torch     lax  torch|    all   ours  XLA's  lax's|"
    "   ours    lax  ratio|    loss    grad"
)


def _errors(row: Row, contender: str) -> dict[str, float]:
    if all("outcome" in row.get(name, {}) for name in (contender, "lax")):
        return agreement.errors(row[contender]["outcome"], row["lax"]["outcome"])
    return {}


def _mismatch(network: str, row: Row, contender: str) -> str | None:
    """How the contender is known to differ from lax or, lacking that, from ours."""
    entry, reference = row[contender], timed(row).get("lax") or timed(row).get("ours") or {}
    for field in ("parameters", "device"):
        if field in entry and entry[field] != reference.get(field, entry[field]):
            return f"{field}: {entry[field]}, not {reference[field]}"
    errors = _errors(row, contender)
    if errors and not agreement.agrees(errors, row["lax"]["sensitivity"], NETWORKS[network]):
        return "differs from lax: " + ", ".join(
            f"{name} by {error:.1e} (rounding: {row['lax']['sensitivity'][name]:.1e})"
            for name, error in errors.items()
        )
    return None


def faults(network: str, row: Row) -> dict[str, str]:
    found = {name: row[name].get("failure") or _mismatch(network, row, name) for name in row}
    return {name: fault for name, fault in found.items() if fault}


def passed(rows: Mapping[str, Row]) -> bool:
    """XLA's fusion is experimental, so its faults are only reported."""
    return all(set(faults(network, row)) <= {"lax_fused"} for network, row in rows.items())


def _comparable(network: str, row: Row) -> Row:
    """Without the peers that compute something else."""
    return {
        name: entry
        for name, entry in timed(row).items()
        if name == "ours" or not _mismatch(network, row, name)
    }


def _gains(network: str, row: Row) -> dict[str, float]:
    row = _comparable(network, row)
    peers = {"lax": best_lax(row), "torch": "torch"}
    return {
        peer: row[name]["milliseconds"] / row["ours"]["milliseconds"]
        for peer, name in peers.items()
        if name is not None and name in row and "ours" in row
    }


def _cell(value: float | None, form: str, width: int = 7) -> str:
    return ("-" if value is None else format(value, form)).rjust(width)


def _time_cell(entry: Mapping) -> str:
    if "failure" in entry and "milliseconds" not in entry:
        return " failed "
    return _cell(entry.get("milliseconds"), ".2f") + ("*" if entry.get("stored") else " ")


def _kernel_sum(entry: Mapping) -> float | None:
    kernels = entry.get("kernels", {})
    return kernels["ours"] + kernels["xla"] if kernels.get("longest") else None


def _line(network: str, row: Row) -> str:
    ours, lax = row.get("ours", {}), row.get(best_lax(_comparable(network, row)) or "lax", {})
    gains, errors = _gains(network, row), _errors(row, "ours")
    times = [_time_cell(row.get(name, {})) for name in CONTENDERS]
    times += [_cell(gains.get(peer), ".2f") for peer in ("lax", "torch")]
    parts = ours["kernels"] if _kernel_sum(ours) else {}
    kernels = (_kernel_sum(ours), parts.get("ours"), parts.get("xla"), _kernel_sum(lax))
    sizes = [entry.get("temporary_bytes") for entry in (ours, lax)]
    memory = [_cell(size and size / _MIB, ".0f") for size in sizes]
    memory.append(_cell(sizes[0] / sizes[1] if sizes[0] and sizes[1] else None, ".2f"))
    differences = (errors.get("loss"), errors.get("gradients", errors.get("output")))
    groups = (
        times,
        [_cell(value, ".2f") for value in kernels],
        memory,
        [_cell(value, ".0e", 8) for value in differences],
    )
    wrong = " WRONG" if "ours" in row and _mismatch(network, row, "ours") else ""
    return f"{network:13}{'|'.join(map(''.join, groups))}{wrong}"


def _means(rows: Mapping[str, Row]) -> list[str]:
    gains = [_gains(network, row) for network, row in rows.items()]
    return [
        f"geometric mean gain over {peer}: {geometric_mean(values):.2f} ({len(values)} measured)"
        for peer in ("lax", "torch")
        if (values := [found[peer] for found in gains if peer in found])
    ]


def _notes(rows: Mapping[str, Row]) -> list[str]:
    notes = []
    if any(entry.get("stored") for row in rows.values() for entry in row.values()):
        notes.append("* from an earlier run")
    for network, row in rows.items():
        for name, fault in faults(network, row).items():
            notes.append(f"{network}, {name}: {fault.splitlines()[0][:160]}")
    return notes


def summary(rows: Mapping[str, Row]) -> str:
    entries = [entry for row in rows.values() for entry in row.values()]
    devices = sorted({entry["device"] for entry in entries if "device" in entry})
    lines = [", ".join(devices), _HEADINGS]
    for group in (YARDSTICK, EXTRAS):
        if present := {network: rows[network] for network in group if network in rows}:
            lines += [*(_line(*item) for item in present.items()), *_means(present), ""]
    return "\n".join(lines + _notes(rows)).rstrip()


def longest_kernels(rows: Mapping[str, Row], count: int) -> str:
    lines = []
    for network, row in rows.items():
        for name, entry in row.items():
            if longest := entry.get("kernels", {}).get("longest", [])[:count]:
                lines.append(f"{network}, {name}:")
                lines += [f"{ms:8.3f} ms  {owner:5}{kernel[:100]}" for ms, owner, kernel in longest]
    return "\n".join(lines)
