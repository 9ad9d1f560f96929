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
