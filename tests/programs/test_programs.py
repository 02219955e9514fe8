import pytest

from . import comparing


@pytest.mark.parametrize("seed", range(18))
def test_drawn_program(seed):
    comparing.run(seed)
