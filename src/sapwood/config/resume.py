"""The config that a run keeps in its folder, and the changes to it that a resume allows."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from ruamel.yaml import YAML

from sapwood.config.schema import Config
from sapwood.errors import ConfigError

MAY_CHANGE = (
    # Where and how fast the run goes, and for how long.
    *("output", "mode", "device", "precision", "trust_remote_code", "cluster*", "sampler*", "monitor.*", "eval.*"),
    *("train.steps", "train.epochs", "train.tokens_per_pass", "train.save_every", "train.keep_checkpoints"),
    *("rollout.memory_gb", "rollout.on_failure", "buffer.capacity", "buffer.keep_steps", "buffer.max_refills"),
    "train.max_steps",
    *("control.total_steps", "control.workers", "control.buffer_gb", "control.eval_*"),
    *("*isolate", "*token_env", "*timeout", "*retries", "*concurrency", "*url", "*api_key*"),
    # The rows themselves are compared, so their files may move.
    *("data.train*", "data.eval*", "data.demonstrations*"),
)


def check_resume(config: Config) -> None:
    """Refuse settings that would make the run in `config.output` a mixture of two different ones."""
    path = config.output / "config.yaml"
    if not path.exists():
        if (config.output / "model").exists():
            raise ConfigError(f"output: {config.output} holds a model that this run did not make. Choose another.")
        return
    if not any((config.output / name).exists() for name in ("run.db", "checkpoints", "model")):
        return
    before, now = dict(_flatten(YAML(typ="safe").load(path))), dict(_flatten(resolved(config)))
    problems = [
        f"{key}: the run in {config.output} was started with {before[key]!r}, not {now[key]!r}. "
        "Change it back to resume, or set another output to start afresh."
        for key in before
        # A key that only one side has is new to this version, or lies under a section that is reported itself.
        if key in now and before[key] != now[key] and not any(fnmatchcase(key, free) for free in MAY_CHANGE)
    ]
    if problems:
        raise ConfigError(*problems)


def save_config(config: Config, checked: bool = False) -> None:
    if not checked:
        check_resume(config)
    config.output.mkdir(parents=True, exist_ok=True)
    partial = config.output / f".config-{config.mode}.yaml"
    YAML().dump(resolved(config), partial)
    partial.replace(config.output / "config.yaml")


def resolved(config: Config) -> dict[str, Any]:
    """Every setting as plain data, with secrets hidden."""
    return config.model_dump(mode="json", fallback=lambda value: type(value).__name__)


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        yield key, f"{len(value)} entries"
        for index, entry in enumerate(value):
            yield from _flatten(entry, f"{key}.{index}")
    elif isinstance(value, dict):
        yield key, sorted(value) if key.endswith(("args", "arguments")) else "this section"
        for name, entry in value.items():
            yield from _flatten(entry, f"{key}.{name}" if key else name)
    else:
        yield key, value
