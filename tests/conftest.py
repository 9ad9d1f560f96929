import os

import pytest
from hypothesis import settings

import tiny

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights."""
    return tiny.save(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def shared_data():
    if not (tiny.SHARED / "data").is_dir():
        pytest.skip("needs the public data in ../shared/data")
    return tiny.SHARED / "data"


def pytest_addoption(parser):
    parser.addoption("--only-gpu-skips", action="store_true", help="fail any test that skips, unless it needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)


def _refuse_skip(report, config):
    if report.skipped and config.getoption("--only-gpu-skips") and "needs a GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"This may not skip here: {report.longrepr}"
    return report
