"""Where a compiled function's time goes on the GPU, kernel by kernel."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

_CALLS = 2


class Launch(NamedTuple):
    kernel: str
    microseconds: float  # Over the number of calls profiled.

    @property
    def family(self) -> str:
        """XLA numbers its kernels of one kind."""
        return self.kernel.rstrip("_0123456789")


def launches_in(profile: Any, calls: int) -> list[Launch]:
    return [
        Launch(event.name, event.duration_ns / 1000 / calls)
        for plane in profile.planes
        for line in plane.lines
        if plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
        for event in line.events
    ]


def launches(function: Callable[..., Any], *args: Any) -> list[Launch]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_CALLS):
                jax.block_until_ready(function(*args))
        (path,) = Path(folder).rglob("*.xplane.pb")
        return launches_in(jax.profiler.ProfileData.from_file(str(path)), _CALLS)


def kernel_times(function: Callable[..., Any], *args: Any) -> dict[str, float]:
    """Microseconds a call, longest first."""
    totals: dict[str, float] = defaultdict(float)
    for launch in launches(function, *args):
        totals[launch.family] += launch.microseconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def table(times: dict[str, float], shown: int = 12) -> str:
    return "\n".join(f"{time:12.1f} us  {name[:110]}" for name, time in [*times.items()][:shown])
