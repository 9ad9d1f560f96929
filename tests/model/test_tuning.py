import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from sapwood.support import tuning

FORKING = """
import multiprocessing, torch
from sapwood.support.tuning import dismiss_helper_threads

torch.set_num_threads(3)
torch.ones(10**6).exp()
child = multiprocessing.get_context("fork").Process(target=dismiss_helper_threads, daemon=True)
child.start()
child.join(120)
dismiss_helper_threads()
print(child.exitcode, torch.get_num_threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_dismissing_helper_threads_neither_hangs_a_forked_child_nor_changes_their_number():
    assert subprocess.check_output([sys.executable, "-c", FORKING], text=True).split() == ["0", "3"]


def test_freed_memory_goes_back_only_once_the_process_has_grown(monkeypatch):
    returned, guard = [], tuning.CreepGuard()
    for step, resident in enumerate([100, 104, 90, 106, 120, 125, 127, 60, 125, 127]):
        monkeypatch.setattr(psutil.Process, "memory_info", lambda _, rss=resident: SimpleNamespace(rss=rss))
        monkeypatch.setattr(tuning, "return_freed_memory", partial(returned.append, step))
        guard.check()
    assert returned == [3, 6, 9]
