"""The disk cache, whatever has happened to its folder. Reading and writing it needs no GPU."""

import os
import random
import signal
import stat
import time

import pytest

from jax_cudnn_conv._runtime import native

from ..support.platforms import finish, run_python, start_python

PRELUDE = "from jax_cudnn_conv._runtime import native; cache = native()\n"
VALUE = bytes(range(256)) * 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_CONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/v1"


def test_entries_come_back_and_are_private(folder):
    assert native().cache_load("key") is None
    native().cache_store("key", VALUE)
    assert native().cache_load("key") == VALUE
    assert native().cache_load("key of another GPU") is None
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]


def test_an_entry_of_version_1_is_read(folder):
    folder.mkdir(0o700, parents=True)
    (folder / "3dc94a19365b10ec").write_bytes(
        b"jax_cudnn_conv cache 1\n3\nkey\nvalue41b1ea0f3234edea"
    )
    assert native().cache_load("key") == b"value"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"JAX_CUDNN_CONV_CACHE_DIR": "/a", "XDG_CACHE_HOME": "/b"}, "/a/v1"),
        ({"JAX_CUDNN_CONV_CACHE_DIR": "", "XDG_CACHE_HOME": "/b"}, ""),
        ({"XDG_CACHE_HOME": "/b", "HOME": "/c"}, "/b/jax_cudnn_conv/v1"),
        ({"XDG_CACHE_HOME": "relative", "HOME": "/c"}, "/c/.cache/jax_cudnn_conv/v1"),
    ],
)
def test_where_it_is(monkeypatch, settings, expected):
    monkeypatch.delenv("JAX_CUDNN_CONV_CACHE_DIR")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert native().cache_folder() == expected


def test_an_empty_setting_keeps_nothing(monkeypatch):
    monkeypatch.setenv("JAX_CUDNN_CONV_CACHE_DIR", "")
    native().cache_store("key", VALUE)
    assert native().cache_load("key") is None


def test_no_mutation_of_an_entry_is_taken_for_it(folder):
    native().cache_store("key", VALUE)
    (entry,) = folder.iterdir()
    whole, rng = entry.read_bytes(), random.Random(0)
    mutants = [whole[:length] for length in range(len(whole))]
    for _ in range(3000):
        start = rng.randrange(rng.choice([40, len(whole)]))
        mutants.append(
            whole[:start] + rng.randbytes(rng.randrange(4)) + whole[start + rng.randrange(4) :]
        )
    for mutant in mutants:
        entry.write_bytes(mutant)
        assert native().cache_load("key") == (VALUE if mutant == whole else None)


def damage_entries(folder):
    for entry in folder.iterdir():
        entry.write_bytes(b"garbage")


def replace_entries_with_folders(folder):
    for entry in folder.iterdir():
        entry.unlink()
        entry.mkdir()


def put_a_file_in_its_place(folder):
    folder.rename(folder.with_name("moved"))
    folder.touch(0o600)


@pytest.mark.parametrize(
    ("spoil", "warning", "recovers"),
    [
        (damage_entries, "damaged cache entry", True),
        (replace_entries_with_folders, "cannot write the cache", False),
        (put_a_file_in_its_place, "cannot write the cache", False),
        (lambda folder: folder.chmod(0o777), "other users can write", False),
    ],
)
def test_a_spoiled_folder_costs_one_warning(folder, spoil, warning, recovers):
    for key in "ab":
        native().cache_store(key, VALUE)
    spoil(folder)
    out, err = run_python(
        PRELUDE
        + "for key in 'ab': print(cache.cache_load(key), cache.cache_store(key, b'new'))\n"
        + "print(cache.cache_load('a'))"
    )
    assert out.split() == ["None"] * 4 + ["b'new'" if recovers else "None"]
    assert err.count("jax_cudnn_conv warning") == err.count(warning) == 1


def test_a_cache_that_cannot_be_written_is_still_read(folder):
    native().cache_store("key", b"old")
    # Permissions do not stop root, but this limit does.
    out, err = run_python(
        PRELUDE
        + "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
        + "for k in ('key', 'other'): cache.cache_store(k, b'new'); print(cache.cache_load(k))"
    )
    assert out.split() == ["b'old'", "None"]
    assert err.count("jax_cudnn_conv warning") == err.count("cannot write the cache") == 1
    assert len(list(folder.iterdir())) == 1


def test_writers_that_race_and_are_killed_leave_a_whole_entry(folder):
    size = 2**20
    code = PRELUDE + "print(flush=True)\nwhile True: cache.cache_store('key', bytes([{}]) * {})"
    writers = [start_python(code.format(i, size)) for i in range(3)]
    whole = [bytes([i]) * size for i in range(3)]
    native().cache_store("key", whole[0])
    try:
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            for _ in range(30):
                assert native().cache_load("key") in whole
            writer.send_signal(signal.SIGKILL)
    finally:
        for writer in writers:
            writer.kill()
            assert "warning" not in writer.communicate()[1]
    assert native().cache_load("key") in whole
    native().cache_trim(0)
    assert not list(folder.iterdir())


def test_trimming_drops_the_least_recently_used_and_nothing_foreign(folder):
    for key in "abc":
        native().cache_store(key, VALUE)
    (folder / "notes.txt").write_text("mine")
    for entry in folder.iterdir():
        os.utime(entry, (time.time() - 100,) * 2)
    native().cache_load("a")
    native().cache_trim(len(VALUE) + 100)
    assert [native().cache_load(key) for key in "abc"] == [VALUE, None, None]
    assert (folder / "notes.txt").exists()


def test_storing_keeps_it_within_its_bound(folder):
    folder.mkdir(0o700, parents=True)
    old = folder / ("0" * 16)
    with old.open("wb") as sparse:
        sparse.truncate(2**30)
    os.utime(old, (0, 0))
    finish(start_python(PRELUDE + "cache.cache_store('key', b'new')"))
    assert not old.exists()
    assert native().cache_load("key") == b"new"
