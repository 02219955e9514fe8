"""Where a compiled function's time goes on the GPU, kernel by kernel."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_CALLS = 2


def kernel_times(function: Callable[..., Any], *args: Any) -> dict[str, float]:
    """Microseconds a call, longest first."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_CALLS):
                jax.block_until_ready(function(*args))
        (path,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(path))
    totals: dict[str, float] = defaultdict(float)
    for plane in data.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    totals[event.name.rstrip("_0123456789")] += event.duration_ns / 1000 / _CALLS
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def table(times: dict[str, float], shown: int = 12) -> str:
    return "\n".join(f"{time:12.1f} us  {name[:110]}" for name, time in [*times.items()][:shown])
