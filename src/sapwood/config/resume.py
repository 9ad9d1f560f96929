"""The config that a run keeps in its folder, and the changes to it that a resume allows."""

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock
from ruamel.yaml import YAML

from sapwood.atomic import replacing
from sapwood.config.schema import Config
from sapwood.config.secrets import without_secrets
from sapwood.errors import ConfigError

SETTINGS, FINGERPRINTS = "config.yaml", "fingerprints.json"
OR_AFRESH = "to resume, or set another output to start afresh."
MAY_CHANGE = (
    # Where and how fast the run goes, and for how long.
    *("output", "mode", "device", "precision", "trust_remote_code", "cluster*", "sampler*", "monitor.*", "eval.*"),
    *("train.steps", "train.epochs", "train.tokens_per_pass", "train.save_every", "train.keep_checkpoints"),
    *("rollout.memory_gb", "rollout.on_failure", "buffer.capacity", "buffer.keep_steps", "buffer.max_refills"),
    *("train.max_steps", "control.total_steps", "control.workers", "control.buffer_gb", "control.eval_*"),
    *("*isolate", "*token_env", "*timeout", "*retries", "*concurrency", "*url", "*api_key*"),
    # The rows themselves are compared, so their files may move.
    *("data.train*", "data.eval*", "data.demonstrations*"),
)
MEASURE = ("eval.rows", "eval.samples", "eval.temperature")
"""They may not change while `keep_best` or `patience` compares new evaluations with earlier ones."""


def check_resume(config: Config, rows: Mapping[str, str] | None = None) -> None:
    """Refuse what would make the run in `config.output` a mixture of two. `rows` has each dataset's fingerprint."""
    output = config.output
    if not (output / SETTINGS).exists():
        if (output / "model").exists():
            raise ConfigError(f"output: {output} holds a model that this run did not make. Choose another.")
        return
    if not has_checkpoint(output):
        if (output / "model").exists():
            raise ConfigError(f"output: {output} holds a finished model, but no checkpoint. Restore one {OR_AFRESH}")
        if not (output / "run.db").exists():
            return
    problems = [
        f"{key}: the run in {output} was started with {before!r}, not {now!r}. Change it back {OR_AFRESH}"
        for key, (before, now) in changes(config).items()
    ]
    if rows and (output / FINGERPRINTS).exists():
        earlier = json.loads((output / FINGERPRINTS).read_text())["rows"]
        problems += [
            f"data.{split}: these are not the rows that the run in {output} was started with. Restore them {OR_AFRESH}"
            for split, fingerprint in rows.items()
            if earlier.get(split, fingerprint) != fingerprint
        ]
    if problems:
        raise ConfigError(*problems)


def changes(config: Config) -> dict[str, tuple[Any, Any]]:
    """The saved and the present value of each key that has changed and may not."""
    if not (saved := config.output / SETTINGS).exists():
        return {}
    before, now = dict(_flatten(YAML(typ="safe").load(saved))), dict(_flatten(resolved(config)))
    fixed = MEASURE if config.eval.selects else ()
    return {
        key: (before[key], now[key])
        for key in before
        # A key that only one side has is new to this version, or lies under a section that is reported itself.
        if key in now and before[key] != now[key]
        if key in fixed or not any(fnmatchcase(key, free) for free in MAY_CHANGE)
    }


def has_checkpoint(output: Path) -> bool:
    return any(output.glob("checkpoints/step-*"))


def save_config(config: Config, rows: Mapping[str, str] | None = None) -> None:
    with FileLock(config.output / ".config.lock"):  # The explore and the train process both come here.
        check_resume(config, rows)
        if rows:
            with replacing(config.output / FINGERPRINTS) as draft:
                draft.write_text(json.dumps({"format": 1, "rows": rows}))
        with replacing(config.output / SETTINGS) as draft:
            YAML().dump(resolved(config), draft)


def resolved(config: Config) -> dict[str, Any]:
    """Every setting as plain data, with secrets hidden."""
    settings = config.model_dump(mode="json", fallback=lambda value: type(value).__name__)
    for judge in settings["judges"]:
        judge["args"], judge["url"] = without_secrets([judge["args"], judge["url"]])
    for section, key in (("eval", "base_url"), ("data_processor", "data_processor_url")):
        if settings[section]:
            settings[section][key] = without_secrets(settings[section][key])
    if control := settings["control"]:
        control["env_args"] = without_secrets(control["env_args"])
    if sandbox := (settings["agent"] or {}).get("sandbox"):
        sandbox["env"] = without_secrets(sandbox["env"])
    return settings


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
