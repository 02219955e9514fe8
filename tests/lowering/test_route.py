"""The route follows from the problem and the architecture's row."""

import jax.numpy as jnp
import pytest
from jax import lax

from jax_cudnn_conv._lowering.route import route
from jax_cudnn_conv._model.architectures import ARCHITECTURES, architecture_of
from jax_cudnn_conv._model.geometry import Axis, Geometry
from jax_cudnn_conv._model.options import current_options
from jax_cudnn_conv._model.problem import Problem


def problem(channels, groups=1, capability=90):
    g = Geometry(64, channels, channels, (Axis(56, 56, 3, pad_low=1),) * 2, groups)
    settings = jnp.dtype("bfloat16"), lax.Precision.DEFAULT, None, current_options()
    return Problem("fprop", g, *settings, architecture=architecture_of(capability))


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_only_hopper_is_offered_its_kernels(capability):
    for channels in (64, 512):
        families = route(problem(channels, capability=capability)).families
        assert ("hopper" in families) == (capability == 90)
    assert route(problem(64, 64, capability)).families[0] == "stencil"


def test_the_weights_must_fit_the_rows_shared_memory():
    narrow = problem(64)
    cramped = narrow.but(architecture=narrow.architecture._replace(shared_bytes=99 * 1024))
    assert [route(one).hopper for one in (narrow, cramped, problem(512))] == [True, False, False]


def test_a_card_without_a_row_takes_the_one_before():
    assert architecture_of(87) is ARCHITECTURES[86]
    assert architecture_of(121) is ARCHITECTURES[120]
