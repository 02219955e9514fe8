"""Whole training steps with and without `accelerate`: time, first step and temporary memory."""

import argparse
import sys
from functools import partial
from statistics import geometric_mean
from typing import Any

import jax
import numpy as np

from .layer import Function
from .processes import Comparison, comparisons, host_noise
from .profile import kernel_times, table
from .training import TASKS, training_step

_MIB = 2**20
_ROUNDING = 2**-8  # Of bfloat16.
_HEADINGS = (
    f"{'':13}{'step, ms':^26}|{'temporary, MiB':^23}|{'first step, s':^21}|{'error':^18}\n"
    f"{'':13}    ours      lax    gain |   ours     lax  ratio |  cold   warm    lax |"
    "   loss  gradients"
)


def _outcome(step: Function, inputs: Any, noise: float) -> tuple[float, np.ndarray]:
    """The loss and the gradients, with each parameter off by about `noise` of itself."""
    parameters, batch = inputs
    shaken = jax.tree.map(
        lambda p: np.asarray(p) * (1 + host_noise(p.shape, p.dtype, 0, noise)), parameters
    )
    loss, gradients, _ = jax.device_get(step(shaken, batch))
    return float(loss), np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradients)])


def _errors(found: Any, expected: Any) -> np.ndarray:
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected)])


def _agreement(found: Comparison) -> tuple[np.ndarray, bool]:
    """A deep network magnifies rounding, so the bound is what one more rounding does to lax."""
    expected = found.lax.call(_outcome, 0)
    errors = _errors(found.ours.call(_outcome, 0), expected)
    sensitivity = _errors(found.lax.call(_outcome, _ROUNDING), expected)
    return errors, bool((errors <= 2 * (sensitivity + _ROUNDING)).all())


def _profile(step: Function, inputs: Any) -> str:
    return table(kernel_times(step, *inputs), 16)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TASKS)} (default: all)")
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--profile", action="store_true", help="list the kernels of both steps")
    parser.add_argument("--jobs", type=int, default=1, help="models that compile side by side")
    args = parser.parse_args()
    if unknown := set(args.names) - set(TASKS):
        parser.error(f"no model is named {sorted(unknown)}")
    builders = {name: partial(training_step, name, args.batch) for name in args.names or TASKS}
    print(_HEADINGS, flush=True)
    gains, all_agree = {}, True
    for found in comparisons(builders, args.jobs):
        times = found.microseconds()
        ours, lax = (found.temporary_bytes[name] / _MIB for name in ("ours", "lax"))
        errors, agrees = _agreement(found)
        gains[found.name], all_agree = times["lax"] / times["ours"], all_agree and agrees
        cells = (
            f"{times['ours'] / 1000:8.2f}{times['lax'] / 1000:9.2f}{gains[found.name]:7.2f}x",
            f"{ours:6.0f}{lax:8.0f}{ours / lax:7.2f}",
            "{cold:5.1f}{warm:7.1f}{lax:7.1f}".format(**found.first_call),
            f"{errors[0]:6.0e}{errors[1]:9.0e}{'' if agrees else ' WRONG'}",
        )
        print(f"{found.name:13}{' | '.join(cells)}", flush=True)
        for name in ("ours", "lax") if args.profile else ():
            print(f"{name}:\n{getattr(found, name).call(_profile)}", flush=True)
    if usual := [gain for name, gain in gains.items() if name != "wavenet"]:
        print(f"geometric mean without the WaveNet: {geometric_mean(usual):.2f}x")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
