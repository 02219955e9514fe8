import os
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import first_steps
from benchmarks.first_calls import Seconds, first_calls
from benchmarks.worker import WorkerError

CORES = sorted(os.sched_getaffinity(0))


def noting_its_surroundings(notes, contender):
    def step(x):
        mark = Path(os.environ["JAX_CUDNN_CONV_CACHE_DIR"], contender)
        with notes.open("a") as file:
            print(contender, mark.exists(), *os.sched_getaffinity(0), file=file)
        mark.touch()
        return x + 1

    return jax.jit(step), [np.zeros(2)]


def test_only_the_second_process_finds_a_cache_and_all_keep_to_their_cores(tmp_path):
    notes, core = tmp_path / "notes", CORES[-1]
    times = first_calls(partial(noting_its_surroundings, notes), [core])
    assert list(times) == ["cold", "warm", "lax"]
    expected = [f"ours False {core}", f"ours True {core}", f"lax False {core}"]
    assert notes.read_text().splitlines() == expected


def test_a_line_gives_each_sum_over_that_of_lax():
    times = {"cold": Seconds(2, 3, 10), "warm": Seconds(2, 3, 0), "lax": Seconds(1, 19, 0)}
    cells = first_steps.line("unet", times).split(" | ")
    assert [cell[-5:] for cell in cells[1:]] == ["0.75x", "0.25x", "1.00x"]


def test_a_networks_step_runs_on_its_inputs():
    step, (carry, batch) = first_steps._step("seeds", True, "ours")
    types = jax.tree.map(jax.typeof, carry)
    assert jax.tree.map(jax.typeof, step(carry, batch)[0]) == types


def test_a_failure_is_reported_and_the_other_networks_go_on(monkeypatch, capsys):
    def calls(build, cores):
        if build.args[0] == "gan":
            raise WorkerError(None, "a crash")
        return dict.fromkeys(["cold", "warm", "lax"], Seconds(1, 1, len(cores)))

    monkeypatch.setattr(first_steps, "first_calls", calls)
    assert first_steps.main(["gan", "unet", "--cores", "1"]) == 1
    failed, timed = capsys.readouterr().out.splitlines()[-2:]
    assert failed == "gan failed in a crash"
    assert timed.startswith("unet") and timed.endswith("1.0 = 1.00x")


@pytest.mark.parametrize("flags", [["--cores", "0"], ["--jobs", "2"], ["vgg"]])
def test_bad_arguments_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        first_steps.main(flags)
    assert "must be" in capsys.readouterr().err
