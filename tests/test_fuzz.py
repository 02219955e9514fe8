import os

import pytest

from . import fuzz


# The last two crash cuDNN 9.19's heuristic B.
@pytest.mark.parametrize("seed", [*range(96), 342, 455])
def test_random_case(backend, seed):
    fuzz.run(seed)


def die_at_3(seed):
    if seed == 3:
        os._exit(1)


def test_a_crash_is_reported_with_its_seed_and_the_run_goes_on():
    reports = list(fuzz.failures(range(2, 5), 1, die_at_3))
    assert len(reports) == 3
    (crash,) = filter(None, reports)
    assert "--first 3 --count 1" in crash
