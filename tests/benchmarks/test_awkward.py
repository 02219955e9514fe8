import jax
import pytest

from benchmarks.awkward import PROGRAMS, step_of

from ..support.platforms import cuda_calls


@pytest.mark.ampere
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_no_convolution_is_left_to_lax(program):
    types = (jax.ShapeDtypeStruct(shape, program.dtype) for shape in (program.x, program.w))
    calls = cuda_calls(step_of(program), *types)
    assert calls and "convolution" not in calls
