import subprocess
import sys

import pytest

FORKING = """
import multiprocessing, torch
from sapwood.model.hardware import dismiss_helper_threads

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
