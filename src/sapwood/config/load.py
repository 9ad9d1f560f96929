"""From a YAML file and `key.path=value` overrides to a checked config."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError

from sapwood.config.schema import Config
from sapwood.errors import ConfigError

MAX_CONFIG_BYTES = 1 << 20
Model = TypeVar("Model", bound=BaseModel)


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """The file may be in the native layout or in Trinity-RFT's. Overrides are in the layout of the file."""
    from sapwood.config import trinity  # It builds on this module.

    path = Path(path)
    settings = read_yaml(path)
    is_trinity = trinity.recognises(settings)
    for override in overrides:
        apply_override(settings, override)
    if is_trinity:
        return trinity.translate(settings, f"{path}: ")
    settings.setdefault("output", f"runs/{path.stem}")
    return validate(Config, settings, path.resolve().parent, f"{path}: ")


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML 1.2 mapping, in which `1e-5` is a number and `no` is text."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: a config may have {MAX_CONFIG_BYTES:,} bytes at most. Is this a data file?")
        settings = YAML(typ="safe").load(path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from error
    except (YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected settings as 'key: value' lines.")
    return settings


def apply_override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"{override!r}: write an override as key.path=value, such as train.steps=20.")
    *parents, last = key.split(".")
    section: Any = settings
    try:
        for name in parents:
            if isinstance(section, dict) and section.get(name) is None:
                section[name] = {}
            section = section[int(name) if isinstance(section, list) else name]
        section[int(last) if isinstance(section, list) else last] = YAML(typ="safe").load(text)
    except (LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{override!r}: the config has no section or list entry {key!r}.") from error
    except YAMLError as error:
        raise ConfigError(f"{override!r}: the value is not valid YAML. Put it in quotes.") from error


def validate(schema: type[Model], settings: Mapping[str, Any], folder: Path | None = None, place: str = "") -> Model:
    """Check `settings`, with paths taken relative to `folder`. Each problem starts with `place`."""
    try:
        return schema.model_validate(settings, context={"folder": folder or Path.cwd()})
    except ValidationError as error:
        raise ConfigError(*(place + problem for problem in _problems(error))) from None


def with_changes(config: Config, **changes: Any) -> Config:
    """A copy, unchecked. A mapping changes some keys of a section."""
    for key, change in changes.items():
        if isinstance(change, dict):
            changes[key] = getattr(config, key).model_copy(update=change)
    return config.model_copy(update=changes)


def _problems(error: ValidationError) -> Iterator[str]:
    for detail in error.errors():
        key = ".".join(str(part) for part in detail["loc"] if isinstance(part, int) or part.isidentifier())
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] not in ("value_error", "missing"):
            message += "." if key.endswith(("api_key", "token")) else f", not {detail['input']!r:.80}."
        for line in message.splitlines():
            yield f"{key}: {line}" if key else line
