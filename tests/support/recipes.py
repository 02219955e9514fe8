"""Runs the programs in docs/libraries.md."""

import re
from unittest.mock import patch

import jax
import numpy as np

import jax_cudnn_conv as jcc

from . import stand_in
from .cases import assert_trees_close
from .platforms import ON_GPU, ROOT

PAGE = ROOT / "docs/libraries.md"
RECIPES = dict(re.findall(r"^## (\w+)\n.*?```python\n(.*?)```", PAGE.read_text(), re.S | re.M))


def check_recipe(library):
    """Needs the fixture `gpu_lowering`."""

    def run():
        names = {"__name__": __name__}
        stand_in.calls.clear()
        with patch("jax_cudnn_conv._lowering.custom_call.compile_ahead") as lowered:
            exec(RECIPES[library], names)
        leaves = jax.tree.leaves([names["value"], names["state"], names.get("gradients")])
        # Joined, since the gradient of a bias before a norm is only rounding.
        results = np.concatenate(list(map(np.ravel, leaves)), dtype="float32")
        # Only the stand-in records the calls that ran, which they have once the results are here.
        return results, lowered.call_count if ON_GPU else len(stand_in.calls)

    found, calls = run()
    with patch.object(jcc, "accelerate", lambda fn: fn):
        expected, none = run()
    assert calls >= 4 and not none
    assert_trees_close(found, expected)
