import pytest

from . import comparing


# The last two give a jit a value that a layer replaces.
@pytest.mark.parametrize("seed", [*range(18), 49, 115])
def test_drawn_program(seed):
    comparing.run(seed)
