"""A run's results, saved as they come."""

import json
import threading
from pathlib import Path
from typing import Any

from .contenders import LAX_CONTENDERS

# What is known of each contender on one network.
Row = dict[str, dict[str, Any]]


class Record:
    def __init__(self, tiny: bool, path: Path | None = None) -> None:
        self.tiny, self._path = tiny, path
        self.rows: dict[str, Row] = {}
        self._writing = threading.Lock()

    @classmethod
    def read(cls, path: Path) -> "Record":
        stored = json.loads(path.read_text())
        record = cls(stored["tiny"])
        record.rows = stored["networks"]
        return record

    def add(self, network: str, contender: str, **fields: Any) -> None:
        with self._writing:
            self.rows.setdefault(network, {}).setdefault(contender, {}).update(fields)
            if self._path:
                unfinished = self._path.with_name(f"{self._path.name}.unfinished")
                unfinished.write_text(json.dumps({"tiny": self.tiny, "networks": self.rows}))
                unfinished.replace(self._path)


def timed(row: Row) -> Row:
    return {name: entry for name, entry in row.items() if "milliseconds" in entry}


def best_lax(row: Row) -> str | None:
    names = [name for name in LAX_CONTENDERS if name in timed(row)]
    return min(names, key=lambda name: row[name]["milliseconds"], default=None)
