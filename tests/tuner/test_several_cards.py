"""Several devices and processes, on stand-in cards whose timings are slow and random."""

import pytest

from ..support.driver import answer_of, run_on_stand_ins, small_call, start_on_stand_ins

SLOW = {"LAP_MICROSECONDS": 3000}
CALLS = [small_call(), small_call("backward")]

# XLA's stages, with a thread for each device: prepare, start NCCL, initialise.
PROGRAM = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    def run(cards):
        at_nccl = []
        nccl = threading.Barrier(len(cards), lambda: at_nccl.append(native.progress()[:2]))

        def replica(card):
            for call in asked["calls"]:
                native.prepare(card, call)
            nccl.wait()
            engines = [native.initialize(card, call) for call in asked["calls"]]
            finished, total, _ = native.progress()
            return engines, total - finished

        with ThreadPoolExecutor(len(cards)) as pool:
            engines, unfinished = zip(*pool.map(replica, cards))
        laps = [driver.laps_on(card) for card in range(8)]
        return {"at_nccl": at_nccl[0], "engines": engines, "unfinished": unfinished, "laps": laps}
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """The entries of a cache that has the kernels and no choices."""
    folder = tmp_path_factory.mktemp("kernels")
    run_on_stand_ins(PROGRAM + "    answer(run([0]))", in_folder(folder), calls=CALLS)
    entries = {path.name: path.read_bytes() for path in folder.glob("v1/*")}
    return {name: content for name, content in entries.items() if b"\nkernel " in content[:40]}


@pytest.fixture
def settings(kernels, tmp_path):
    (tmp_path / "v1").mkdir(0o700)
    for name, content in kernels.items():
        (tmp_path / "v1" / name).write_bytes(content)
    return in_folder(tmp_path) | SLOW


def in_folder(folder):
    return {"JAX_CUDNN_CONV_CACHE_DIR": folder}


def test_replicas_share_one_tuning_that_starts_after_nccl_and_ends_for_all_at_once(settings):
    found = run_on_stand_ins(PROGRAM + "    answer(run(range(8)))", settings, calls=CALLS)
    assert found["at_nccl"] == [0, 0]
    assert found["engines"] == found["engines"][:1] * 8
    assert found["unfinished"] == [0] * 8
    # The two calls, and the backward pass's dgrad and wgrad.
    assert 1 <= sum(laps > 0 for laps in found["laps"]) <= 4


def test_a_device_that_has_its_plans_waits_for_those_that_lack_them(settings):
    code = PROGRAM + "    answer([run([0]), run(range(4))])"
    alone, together = run_on_stand_ins(code, settings, calls=CALLS)
    assert together["unfinished"] == [0] * 4
    assert together["engines"] == alone["engines"] * 4
    assert together["laps"] == alone["laps"]


def test_replicas_agree_without_a_cache():
    code = PROGRAM + "    answer(run(range(3)))"
    found = run_on_stand_ins(code, in_folder("") | SLOW, calls=CALLS[:1])
    assert found["engines"] == found["engines"][:1] * 3
    assert sum(laps > 0 for laps in found["laps"]) == 1


def test_processes_that_share_a_folder_tune_once(settings):
    settings |= {"LAP_MICROSECONDS": 30000}
    code = PROGRAM + "    answer(run([0]))"
    processes = [start_on_stand_ins(code, settings, calls=CALLS[:1]) for _ in range(4)]
    answers = list(map(answer_of, processes))
    assert [found["engines"] for found in answers] == [answers[0]["engines"]] * 4
    assert sum(found["laps"][0] > 0 for found in answers) == 1


def test_a_process_that_dies_while_it_tunes_holds_nobody_up(settings):
    tuning = """
    threading.Thread(target=run, args=([0],)).start()
    while not driver.laps_on(0):
        threading.Event().wait(0.01)
    answer("tuning")
    """
    stuck = start_on_stand_ins(
        PROGRAM + tuning, settings | {"LAP_MICROSECONDS": 10**9}, calls=CALLS[:1]
    )
    try:
        assert "tuning" in stuck.stdout.readline()
        waiting = start_on_stand_ins(PROGRAM + "    answer(run([0]))", settings, calls=CALLS[:1])
    finally:
        stuck.kill()
        stuck.communicate()
    waiting.wait(timeout=120)  # Before it would have lost patience.
    assert answer_of(waiting)["laps"][0] > 0
