"""The models benchmark as a whole, on a small network and with its workers in this process."""

import importlib
import json
import threading

import jax
import numpy as np
import pytest

from benchmarks import networks
from benchmarks.models import inputs, jax_runner, programs, race
from benchmarks.models.__main__ import main
from benchmarks.models.contenders import CHOICES
from benchmarks.models.step import first_gradients
from benchmarks.networks.workload import Workload, regression, squared_error
from benchmarks.worker import WorkerError

MILLISECONDS = {"ours": 2, "lax": 6, "lax_fused": 5}


def one_convolution(name, tiny):
    def loss(w, state, batch):
        return squared_error(jax.lax.conv(batch[0], w, (1,), "SAME"), batch[1]), state

    return Workload(
        lambda key: (jax.numpy.ones((2, 2, 3)), {"key": key}),
        regression((2, 2, 4), (2, 2, 4)),
        loss,
    )


@pytest.fixture
def faults(monkeypatch):
    """Calls fail if their (function, network, contender) is added to this set."""
    faults, one_at_a_time = set(), threading.Lock()

    class InProcess:
        def __init__(self, module, environment):
            self.module, self.running = importlib.import_module(module), (None, None)

        def call(self, function, *args, seconds=None):
            if function == "compile_step":
                self.running = args[0], args[2]
            elif function in ("begin", "profile"):
                self.running = args[0], args[2].name.split(".")[1]
            if (function, *self.running) in faults:
                raise WorkerError(self, "made to fail")
            if function == "seconds":
                return args[0] * MILLISECONDS[self.running[1]] / 1000
            with one_at_a_time:
                return getattr(self.module, function)(*args)

        def close(self):
            pass

    monkeypatch.setattr(race, "Worker", InProcess)
    monkeypatch.setattr(networks, "build", one_convolution)
    monkeypatch.setattr(jax_runner, "launches", lambda step: [])
    return faults


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


def run(command, folder, path):
    code = main([*command.split(), "--reuse", str(folder), "--json", str(path)])
    return code, json.loads(path.read_text())["networks"]


def test_programs_are_reused_until_the_network_changes(faults, tmp_path, monkeypatch):
    path, seconds = programs.compile_step("seeds", True, "lax", tmp_path)
    assert seconds is not None
    assert programs.compile_step("seeds", True, "lax", tmp_path) == (path, None)
    monkeypatch.setitem(globals(), "squared_error", lambda a, b: abs(a - b).mean())
    assert programs.compile_step("seeds", True, "lax", tmp_path)[0] != path


def test_a_step_donates_its_carry_and_shows_its_gradients(faults, folder, tmp_path):
    program = programs.load("seeds", True, programs.compile_step("seeds", True, "lax", folder)[0])
    inputs.write_inputs("seeds", True, tmp_path / "inputs")
    carry, batch = inputs.read_inputs(tmp_path / "inputs", program.types)
    expected, _ = jax.grad(one_convolution("", True).loss, has_aux=True)(carry.params, {}, batch)
    after, _ = program.run(carry, batch)
    assert carry.params.is_deleted()
    np.testing.assert_allclose(first_gradients(after), 0.1 * expected, atol=1e-3)


@pytest.mark.parametrize("stage", ["compile_step", "begin", "seconds"])
def test_a_failure_loses_nothing_else(faults, folder, tmp_path, stage):
    faults.add((stage, "seeds", "ours"))
    code, rows = run("seeds codec --contenders ours lax", folder, tmp_path / "results.json")
    assert code == 1
    assert rows["seeds"].pop("ours")["failure"] == "made to fail"
    times = [entry["milliseconds"] for row in rows.values() for entry in row.values()]
    assert sorted(times) == pytest.approx([2, 6, 6])


def test_stored_results_stand_in_for_contenders_that_do_not_run(faults, folder, tmp_path, capsys):
    earlier = tmp_path / "earlier.json"
    run("seeds --contenders ours lax", folder, earlier)
    faults.add(("compile_step", "seeds", "lax"))
    code, rows = run(f"seeds --contenders ours --stored {earlier}", folder, tmp_path / "later.json")
    assert code == 0
    assert rows["seeds"]["lax"]["stored"] and "stored" not in rows["seeds"]["ours"]
    assert "6.00*" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        run(f"seeds --tiny --stored {earlier}", folder, tmp_path / "tiny.json")


def test_a_run_cut_short_keeps_what_it_has(faults, folder, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(jax_runner, "profile", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("seeds --contenders lax", folder, tmp_path / "results.json")
    rows = json.loads((tmp_path / "results.json").read_text())["networks"]
    assert rows["seeds"]["lax"]["milliseconds"] == pytest.approx(6)


def test_nothing_compiles_beyond_the_limit(faults, tmp_path):
    command = "seeds --contenders lax --compile-seconds 0"
    code, rows = run(command, tmp_path / "programs", tmp_path / "results.json")
    assert code == 1
    assert "out of time" in rows["seeds"]["lax"]["failure"]
    assert not (tmp_path / "programs").exists()


def test_each_way_of_choosing_engines_has_its_own_program(faults, gpu_lowering, tmp_path):
    paths = {programs.compile_step("seeds", True, "ours", tmp_path, way)[0] for way in CHOICES}
    assert len(paths) == len(CHOICES)
