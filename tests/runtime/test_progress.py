"""The line that shows a long tuning."""

import io
import os
import sys
import threading

import pytest

from jax_cudnn_conv import _progress

from ..support.cases import Case
from ..support.driver import run_on_stand_ins, small_call
from ..support.platforms import cuda_text


def test_a_long_tuning_is_shown_and_a_short_one_is_not(capsys):
    readings = [(0, 0, 900), (1, 5, 1), (5, 5, 4), (2, 9, 2), (3, 9, 4), (8, 11, 7), (11, 11, 8)]
    meter = _progress.Meter(iter([*readings, (11, 11, 9)]).__next__)
    for _ in range(len(readings) + 1):
        meter.update()
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), err[-1]) == ("", 1, "\n")
    assert [line.strip() for line in err.split("\r")[1:]] == [
        "jax_cudnn_conv: tuning convolutions, 3 of 9, 4 s",
        "jax_cudnn_conv: tuning convolutions, 8 of 11, 7 s",
        "jax_cudnn_conv: tuned convolutions in 7 s",
    ]


def test_it_is_for_terminals_and_notebooks_unless_turned_off(monkeypatch):
    from ipykernel.iostream import OutStream

    def wanted_on(stream):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            return _progress.is_wanted()

    monkeypatch.delenv("JAX_CUDNN_CONV_PROGRESS", raising=False)
    cell = type("Cell", (io.StringIO,), {"__module__": OutStream.__module__})()
    (ours, theirs), (reader, writer) = os.openpty(), os.pipe()
    with open(theirs, "w") as terminal, open(writer, "w") as pipe, open(ours), open(reader):
        assert [wanted_on(s) for s in (terminal, cell, pipe, None)] == [True, True, False, False]
        monkeypatch.setenv("JAX_CUDNN_CONV_PROGRESS", "0")
        assert [wanted_on(s) for s in (terminal, cell)] == [False, False]


@pytest.mark.parametrize("wanted", [True, False])
def test_lowering_for_a_gpu_leaves_one_thread_watching(monkeypatch, wanted):
    polled = threading.Event()
    meter = _progress.Meter(lambda: polled.set() or (0, 0, 0))
    monkeypatch.setattr(_progress, "_meter", meter)
    monkeypatch.setattr(_progress, "is_wanted", lambda: wanted)
    monkeypatch.setattr(_progress, "is_nvidia", lambda device: True)
    before = set(threading.enumerate())
    case = Case((1, 5, 8), (3,), 8)
    cuda_text(lambda *inputs: case.step(*inputs), *case.inputs())
    assert polled.wait(60) if wanted else set(threading.enumerate()) == before
    meter._replaced.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_the_native_module_counts_each_batch_of_plans():
    code = """
        counts = []
        for batch in asked["batches"]:
            for call in batch:
                native.prepare(0, call)
            for call in batch:
                native.initialize(0, call)
            counts.append(native.progress()[:2])
        answer(counts)
    """
    a, b, c = (small_call(autotune=False, workspace=size) for size in range(3))
    assert run_on_stand_ins(code, batches=[[a, b, a], [a], [b, c]]) == [[2, 2], [2, 2], [1, 1]]
