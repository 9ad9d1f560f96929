"""The store and the lock, against real processes."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import stored
from sapwood.errors import ConfigError, RunError
from sapwood.store import RunStore
from sapwood.store.lock import claim


@contextmanager
def process(code, *arguments):
    command = [sys.executable, "-uc", f"import os, sys, time\n{code}", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(stored.__file__).parent) as child:
        try:
            yield child
        finally:
            child.kill()


WRITER = """
import stored
from sapwood.store import RunStore
trunk = stored.node(None, "Be brief. ", "prompt")
with RunStore(sys.argv[1]) as store:
    for step in range(store.last_batch() + 1, 10**6):
        store.record_batch(step, [stored.group(2 * step + n, trunk=trunk, step=step) for n in range(2)])
        print(step)
"""


def test_a_killed_writer_loses_no_saved_batch_and_leaves_no_half_one(tmp_path):
    moments = random.Random(0)
    for _ in range(4):
        with process(WRITER, tmp_path / "run.db") as child:
            first = child.stdout.readline()
            time.sleep(moments.uniform(0, 0.03))
            child.kill()
            saved = int([first, *child.stdout][-1])
        with RunStore(tmp_path / "run.db", read_only=True) as store:
            assert store.last_batch() in (saved, saved + 1)
            assert [len(group.items) for group in store.open_groups()] == [2, 2] * store.last_batch()


def test_two_processes_create_and_write_one_file(tmp_path):
    code = """
import stored
from sapwood.store import RunStore
with RunStore(sys.argv[1]) as store:
    for id in range(int(sys.argv[2]), 200, 2):
        store.save([stored.group(id, [(str(id), 1.0)])])
"""
    with process(code, tmp_path / "run.db", 0) as even, process(code, tmp_path / "run.db", 1) as odd:
        assert (even.wait(), odd.wait()) == (0, 0)
    with RunStore(tmp_path / "run.db") as store:
        replies = [bytes(group.items[0].rollout.response_ids) for group in store.open_groups()]
    assert replies == [str(id).encode() for id in range(200)]


def test_a_reader_does_not_hold_up_a_writer(tmp_path):
    with RunStore(tmp_path / "run.db") as store, RunStore(tmp_path / "run.db", read_only=True) as viewer:
        with viewer.reading() as reader:
            assert not reader.db.execute("SELECT * FROM groups").fetchall()
            store.save([stored.group(0)])
            assert not reader.db.execute("SELECT * FROM groups").fetchall()
        assert len(viewer.open_groups()) == 1
        with pytest.raises(RunError, match="readonly"):
            viewer.save([stored.group(1)])


def test_a_full_disk_is_explained_and_spoils_nothing(tmp_path):
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
try:
    exec({WRITER!r})
except RuntimeError as error:
    print(type(error).__name__, error)
"""
    with process(code, tmp_path / "run.db") as child:
        *_, saved, message = child.stdout
    assert message.startswith("RunError") and "Free some space" in message
    with RunStore(tmp_path / "run.db") as store:
        assert store.database.connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert len(store.open_groups()) == 2 * store.last_batch() == 2 * int(saved)


def test_a_save_that_found_no_room_works_once_there_is_some(tmp_path):
    group = stored.group(0, [("long " * 10_000, 1.0)])
    with RunStore(tmp_path / "run.db") as store:
        store.database.connection.execute("PRAGMA max_page_count = 1")
        with pytest.raises(RunError, match=r"full.*buffer\.keep_steps"):
            store.save([group])
        assert group.prompt.id is None
        store.database.connection.execute("PRAGMA max_page_count = 100000")
        store.save([group])
        assert stored.plain(store.open_groups()) == stored.plain([group])


def test_a_role_is_held_by_one_run(tmp_path):
    with claim(tmp_path, ["train"]):
        with pytest.raises(ConfigError, match="another run is using"), claim(tmp_path):
            pass
        with claim(tmp_path, ["explore"]):
            pass
    with claim(tmp_path):
        pass


def test_a_killed_run_frees_its_folder_though_a_forked_worker_lives_on(tmp_path):
    code = """
from sapwood.store.lock import claim
with claim(sys.argv[1]):
    if not os.fork():
        print(os.getpid())
    time.sleep(60)
"""
    with process(code, tmp_path) as run:
        worker = int(run.stdout.readline())
        try:
            with pytest.raises(ConfigError), claim(tmp_path):
                pass
            run.kill()
            run.wait()
            with claim(tmp_path):
                pass
        finally:
            os.kill(worker, signal.SIGKILL)
