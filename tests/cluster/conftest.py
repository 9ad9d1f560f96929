"""A test that takes `cluster` runs in one process beside a two-node Ray cluster, inside `loopback.isolated`."""

import inspect
import runpy
import shutil
from multiprocessing.connection import Pipe
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Only a hang takes this long, however slow the machine.
MOST_SECONDS = 900


@pytest.fixture(scope="session")
def cluster():
    pytest.importorskip("ray")
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    ours, theirs = Pipe()
    isolated = runpy.run_path(HERE / "loopback.py")["isolated"]
    with isolated([HERE / "inside.py", str(theirs.fileno())], pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield ours


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "cluster" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pipe = arguments.pop("cluster")
    pipe.send((pyfuncitem.path.stem, pyfuncitem.originalname, arguments))
    if not pipe.poll(MOST_SECONDS):
        pipe.close()
        pytest.fail(f"It did not end in {MOST_SECONDS} s.")
    if failure := pipe.recv():
        pytest.fail(failure, pytrace=False)
    return True
