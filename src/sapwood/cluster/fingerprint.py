"""Telling whether a node has the driver's model. Each loads its own copy, and a stale one would fail silently."""

import json
from hashlib import blake2b
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from sapwood.config.schema import Config
from sapwood.errors import ConfigError
from sapwood.model.codec import reading_model

# Other weights differ nearly everywhere, so a few stripes of each file will do.
STRIPES, STRIPE_BYTES = 64, 4096


def model_fingerprint(config: Config) -> str:
    """Of the weights alone. A hub's revision also changes with the model's card, even in the middle of a run."""
    digest = blake2b(digest_size=8)
    with reading_model(config.model):
        for file in _weight_files(str(config.model)):
            with file.open("rb") as stream:
                for offset in range(0, size := file.stat().st_size, size // STRIPES + 1):
                    stream.seek(offset)
                    digest.update(stream.read(STRIPE_BYTES))
    return digest.hexdigest()


def _weight_files(model: str) -> list[Path]:
    """Those that transformers loads, from a folder or the hub. If there are none, it is loading that says so."""

    def find(*names: str) -> list[Path]:
        found = (cached_file(model, name, _raise_exceptions_for_missing_entries=False) for name in names)
        return [Path(file) for file in found if file]

    return find(SAFE_WEIGHTS_NAME) or [
        shard
        for index in find(SAFE_WEIGHTS_INDEX_NAME)
        for shard in find(*sorted({*json.loads(index.read_bytes())["weight_map"].values()}))
    ]


def check_same_model(config: Config, expected: str) -> None:
    if (found := model_fingerprint(config)) != expected:
        raise ConfigError(
            f"model: {config.model} is {expected} on the driver, but {found} on a worker. Give all nodes the same copy."
        )
