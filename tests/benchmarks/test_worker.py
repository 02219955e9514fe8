"""A worker's failures stay its own."""

import os
import signal

import pytest

from benchmarks.worker import Worker, WorkerError


@pytest.fixture
def worker():
    worker = Worker("os", {"GIVEN_TO_THE_WORKER": "yes"})
    yield worker
    worker.close()


def test_calls_share_a_process_with_its_own_environment(worker):
    assert worker.call("getpid") == worker.call("getpid") != os.getpid()
    assert worker.call("getenv", "GIVEN_TO_THE_WORKER") == "yes"
    assert "GIVEN_TO_THE_WORKER" not in os.environ


@pytest.mark.parametrize(
    ("call", "message"), [(("chdir", ""), "FileNotFoundError"), (("_exit", 7), "code 7")]
)
def test_a_failure_is_reported_and_the_next_call_gets_a_new_process(worker, call, message):
    first = worker.call("getpid")
    with pytest.raises(WorkerError, match=message):
        worker.call(*call)
    assert worker.call("getpid") != first


def test_a_hang_is_ended():
    with pytest.raises(WorkerError, match="out of time"):
        Worker(signal.__name__).call("pause", seconds=0.01)
