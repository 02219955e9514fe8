"""Settings that steer the choice of engines."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax

_FORCIBLE = ("fprop", "dgrad", "wgrad", "backward")
_DETERMINISTIC_FLAG = re.compile(r"--xla_gpu_deterministic_ops(?:=(\S*))?(?!\S)")


@dataclass(frozen=True)
class Options:
    autotune: bool = True
    deterministic: bool | None = None
    workspace_limit: int | None = None
    engines: tuple[tuple[str, str], ...] = ()

    def engine(self, operation: str) -> str:
        return dict(self.engines).get(operation, "")


# A user context is part of jit's cache key.
_context = jax.make_user_context(Options())


def current_options() -> Options:
    chosen: Options = _context.value
    if chosen.deterministic is not None:
        return chosen
    values = _DETERMINISTIC_FLAG.findall(os.environ.get("XLA_FLAGS", ""))
    return replace(chosen, deterministic=bool(values) and values[-1].lower() in ("", "true", "1"))


@contextmanager
def options(
    *,
    autotune: bool | None = None,
    deterministic: bool | None = None,
    workspace_limit: int | None = None,
    engines: Mapping[str, str] | None = None,
) -> Iterator[None]:
    """Steers the convolutions traced inside the block, and their backward passes.

    Blocks nest, and a setting left as None keeps its outer value.

    Args:
        autotune: whether to time the engines (the default) or choose by rule.
        deterministic: give the same bits in every run and process on the same GPU and versions.
            Engines are then chosen by rule. On by default under `--xla_gpu_deterministic_ops`.
        workspace_limit: the most scratch memory, in bytes, that a convolution may use.
        engines: the engine to run for "fprop", "dgrad", "wgrad" or "backward", by the name that
            `explain` prints.
    """
    chosen: Options = _context.value
    for name, flag in (("autotune", autotune), ("deterministic", deterministic)):
        if flag is not None and not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")
    if autotune is not None:
        chosen = replace(chosen, autotune=autotune)
    if deterministic is not None:
        chosen = replace(chosen, deterministic=deterministic)
    if workspace_limit is not None:
        chosen = replace(chosen, workspace_limit=_checked_limit(workspace_limit))
    if engines is not None:
        merged = dict(chosen.engines) | _checked_engines(engines)
        chosen = replace(chosen, engines=tuple(sorted(merged.items())))
    with _context(chosen):
        yield


def _checked_limit(limit: int) -> int:
    if isinstance(limit, bool) or not hasattr(limit, "__index__"):
        raise TypeError(f"workspace_limit must be an int, in bytes, got {limit!r}")
    if limit < 0:
        raise ValueError(f"workspace_limit must be 0 or more bytes, got {limit}")
    return int(limit)


def _checked_engines(engines: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(engines, Mapping):
        raise TypeError(f"engines must be a dict such as {{'wgrad': name}}, got {engines!r}")
    for operation, name in engines.items():
        if operation not in _FORCIBLE:
            raise ValueError(f"engines takes the keys {_FORCIBLE}, got {operation!r}")
        if not isinstance(name, str) or not name:
            raise TypeError(
                f"engines[{operation!r}] must be a name that explain prints, got {name!r}"
            )
    return dict(engines)
