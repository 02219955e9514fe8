import itertools
from math import inf

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._compare import timing
from jax_cudnn_conv._compare.differences import Difference, differences
from jax_cudnn_conv._compare.report import Comparison, Side

from ..accelerate.test_accelerate import BIAS, W, X, exact, layer  # noqa: F401
from ..support import stand_in
from ..support.platforms import ON_GPU

pytestmark = pytest.mark.usefixtures("exact")


@pytest.fixture
def calls_by_side(monkeypatch, cpu_custom_calls):
    """In place of the timing, notes which of our calls each program makes."""
    found = []

    def samples(programs):
        for program in programs:
            stand_in.calls.clear()
            jax.block_until_ready(program())
            found.append([(p["op"], len(p["epilogue"])) for p, _ in stand_in.calls])
        return [[3.0, 4.0, 9.0], [1.0, 2.0, 2.0]]

    monkeypatch.setattr("jax_cudnn_conv._compare.running.samples", samples)
    return found


def loss(w, x):
    return layer(x, w, BIAS).sum()


def test_it_measures_both_sides():
    found = jcc.compare(lambda x, *, name: {name: layer(x, W, BIAS), "label": name}, X, name="y")
    for side in (found.lax, found.accelerated):
        assert side.step > 0 and side.first_call > 0 and len(side.samples) >= 4
    (difference,) = found.differences
    assert difference.name == "result['y']"
    assert difference.largest == pytest.approx(abs(layer(X, W, BIAS)).max())
    assert difference.relative < 1e-5
    assert ("no NVIDIA GPU" in str(found)) != ON_GPU


def test_a_sharded_step_that_donates_its_weights():
    step = jax.jit(lambda w, x: w - jax.grad(jcc.accelerate(loss))(w, x), donate_argnums=0)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])):
        w = jnp.asarray(W)
        found = jcc.compare(step, w, jax.device_put(X, jax.P("batch")))
    assert found.differences[0].relative < 1e-5
    assert not w.is_deleted()


def test_only_one_side_is_routed(calls_by_side):
    found = jcc.compare(loss, W, X)
    assert calls_by_side == [[], [("fprop", 2)]]
    assert found.speed_up == 2


def test_an_accelerate_inside_is_turned_off_even_if_jit_has_seen_it(calls_by_side):
    step = jax.jit(jax.grad(jcc.accelerate(loss)))
    step(W, X)
    found = jcc.compare(step, W, X)
    assert calls_by_side[0] == [] and ("fprop", 2) in calls_by_side[1]
    assert "own gradient" not in str(found)
    stand_in.calls.clear()
    jax.block_until_ready(step(W, X))
    assert stand_in.calls


def test_it_says_what_makes_the_comparison_unfair(calls_by_side):
    assert "own gradient" in str(jcc.compare(jax.grad(loss), W, X))
    assert "alike on both sides" in str(jcc.compare(jcc.conv, X, W))


def test_what_cannot_be_measured_is_refused():
    ref = jax.new_ref(jnp.zeros(()))
    for args, message in [
        ((X,), "takes a function"),
        ((loss, W, jax.ShapeDtypeStruct(X.shape, X.dtype)), "not shapes"),
        ((lambda: ref.__setitem__(..., loss(W, X)),), "Ref"),
    ]:
        with pytest.raises(TypeError, match=message):
            jcc.compare(*args)
    for transform in (jax.jit, jax.grad):
        with pytest.raises(TypeError, match="outside jit"):
            transform(lambda w: jcc.compare(loss, w, X))(W)
    assert ref[...] == 0


def test_differences_of_every_kind_of_array():
    pairs = {
        "same_nan": ([np.nan, inf, 2.0], [np.nan, inf, 1.5]),
        "new_nan": ([np.nan], [1.0]),
        "unsigned": (np.uint8([1]), np.uint8([4])),
        "complex": ([1j], [0j]),
        "empty": ([], []),
    }
    found, expected = ({name: jnp.array(pair[i]) for name, pair in pairs.items()} for i in (0, 1))
    found["key"] = expected["key"] = jax.random.key(0)
    assert [(d.name[8:-2], d.absolute, d.relative) for d in differences(found, expected)] == [
        ("new_nan", inf, inf),
        ("unsigned", 3, 0.75),
        ("complex", 1, inf),
        ("same_nan", 0.5, 0.5 / 1.5),
        ("empty", 0, 0),
        ("key", 0, 0),
    ]


def test_programs_take_turns_and_a_sample_is_the_time_of_one_call(monkeypatch):
    clock, order = [0.0], []

    def program(name, seconds):
        def run():
            clock[0] += seconds
            order.append(name)

        return run

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    quick, slow = timing.samples([program("q", 2**-10), program("s", 1.0)])
    assert (quick, slow) == ([2**-10] * 4, [1.0] * 4)
    assert "".join(name for name, _ in itertools.groupby(order)) == "qsqsqsq"


def comparison(lax, ours, name="result"):
    sides = Side(lax, 1.0, 2**21), Side(ours, 4.0, 2**20)
    return Comparison("H100", *sides, (Difference(name, 0.25, 8.0),))


@pytest.mark.parametrize(
    ("lax", "ours", "verdict"),
    [
        ((2, 2, 2, 2), (1, 1, 1, 5), "2.00x faster"),
        ((2, 2, 2, 2), (3, 3, 3, 3), "1.50x slower"),
        ((2, 3, 4, 4), (1, 2, 3, 3), "noise"),
    ],
)
def test_the_verdict(lax, ours, verdict):
    assert verdict in str(comparison(lax, ours)).splitlines()[0]


def test_it_is_a_table_in_a_terminal_and_a_chart_in_a_notebook():
    found = comparison((0.004,) * 4, (0.001,) * 4, name="<b>\n")
    assert [" ".join(line.split()) for line in str(found).splitlines()[3:]] == [
        "step 4.00 ms 1.00 ms",
        "first call 1.00 s 4.00 s",
        "temporary memory 2.0 MiB 1.0 MiB",
        "",
        "of 1 results differs by its largest value",
        "<b>\\n 2.5e-01 8.0e+00",
    ]
    html = found._repr_html_()
    widths = [part.partition("px")[0] for part in html.split("width:")[1:]]
    assert widths == ["240", "60", "60", "240", "240", "120"]
    assert "<b>" not in html and "&lt;b&gt;" in html
