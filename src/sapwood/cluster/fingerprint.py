"""Telling whether a node has the driver's model. Each loads its own copy, and a stale one would fail silently."""

from hashlib import blake2b
from pathlib import Path

from transformers.utils import cached_file

from sapwood.config.schema import Config
from sapwood.errors import ConfigError
from sapwood.model.codec import reading_model

# Other weights differ nearly everywhere, so a few stripes of each file will do.
STRIPES, STRIPE_BYTES = 64, 4096


def model_fingerprint(config: Config) -> str:
    """A hub model's revision, or a digest of a folder's weights."""
    if not (folder := Path(str(config.model))).is_dir():
        with reading_model(config.model):
            return Path(str(cached_file(str(config.model), "config.json"))).parent.name
    digest = blake2b(digest_size=8)
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as stream:
            for offset in range(0, size := file.stat().st_size, size // STRIPES + 1):
                stream.seek(offset)
                digest.update(stream.read(STRIPE_BYTES))
    return digest.hexdigest()


def check_same_model(config: Config, expected: str) -> None:
    if (found := model_fingerprint(config)) != expected:
        raise ConfigError(
            f"model: {config.model} is {expected} on the driver, but {found} on a worker. Give all nodes the same copy."
        )
