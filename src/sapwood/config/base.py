"""What every section of the config is made of."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationInfo
from pydantic import model_validator as validator

from sapwood.errors import suggestion


class Section(BaseModel):
    """A mapping of settings. A field's docstring is its entry in the config reference."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            known = cls.model_fields
            unknown = [f"unknown key {key!r}. {suggestion(str(key), known)}" for key in given if key not in known]
            if unknown:
                raise ValueError("\n".join(unknown))
        return given


def _beside_config(path: str | Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", Path.cwd())
    return (folder / Path(path).expanduser()).resolve()


def _path_or_hub_name(name: Any, info: ValidationInfo) -> Any:
    if not isinstance(name, str | Path):
        return name
    path = _beside_config(name, info)
    return str(path) if path.exists() else str(name)


def _locate_code(reference: Any, info: ValidationInfo) -> Any:
    if isinstance(reference, str) and ".py:" in reference:
        file, _, name = reference.rpartition(":")
        return f"{_beside_config(file, info)}:{name}"
    return reference


def code_name(code: str | Callable[..., Any]) -> str:
    """How a function is written in a saved config."""
    if isinstance(code, str):
        return code
    named = getattr(code, "func", code)
    return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}"


LocalPath = Annotated[Path, AfterValidator(_beside_config)]
"""A path, relative to the config file."""

PathOrHubName = Annotated[str, BeforeValidator(_path_or_hub_name)]
"""A path if there is something at it, relative to the config file. Otherwise it stays as written."""

Code = Annotated[str | Callable[..., Any], BeforeValidator(_locate_code), PlainSerializer(code_name, when_used="json")]
"""`file.py:name`, `package.module:name`, a built-in's name or, from Python, the function itself."""
