"""The benchmarks' arithmetic, on timers that report made-up seconds."""

from functools import partial
from itertools import permutations

import pytest

from benchmarks.timing import interleaved


@pytest.mark.parametrize("order", [*permutations(["ours", "lax", "hot"])], ids="-".join)
def test_equal_contenders_tie_though_a_third_slows_whoever_follows_it(order):
    turns = [None, None]

    def timer(name, calls):
        if turns[-1] != name:
            turns.append(name)
        return 1e-3 + calls * (220e-6 if turns[-2] == "hot" else 200e-6)

    times = interleaved({name: partial(timer, name) for name in order})
    assert times == pytest.approx({"ours": 210, "lax": 210, "hot": 200})
