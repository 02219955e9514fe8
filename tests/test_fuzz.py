import pytest

from . import fuzz


@pytest.mark.parametrize("seed", range(96))
def test_random_case(backend, seed):
    fuzz.run(seed)
