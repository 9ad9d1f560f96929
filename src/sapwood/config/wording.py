"""Errors about a translated config name the keys that the user wrote."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast, get_args

from sapwood.config.schema import Config
from sapwood.errors import InputError

Method = TypeVar("Method", bound=Callable[..., Any])
# A dotted key anywhere but in a path, or a single word where a message names its place.
_KEY = re.compile(r"(?<![\w./'\"-])[a-z_]+(?:\.\w+)+(?![\w/-])|(?:^|(?<=: ))[a-z_]+(?=: )")


@contextmanager
def in_keys_of(origins: Mapping[str, str]) -> Iterator[None]:
    """`origins` has the user's key for each native one. With none, errors pass as they are."""
    try:
        yield
    except InputError as error:
        if origins and not hasattr(error, "reworded"):  # Calls nest, and some keys are in both layouts.
            problems = (_KEY.sub(lambda found: _own_key(found[0], origins), problem) for problem in error.problems)
            error.args = error.problems = tuple(problems)
            vars(error)["reworded"] = True
        raise


def in_own_keys(method: Method) -> Method:
    """For a method of an object that has a `config`."""

    @wraps(method)
    def reworded(self: Any, *args: Any, **kwargs: Any) -> Any:
        with in_keys_of(self.config._origins):
            return method(self, *args, **kwargs)

    return cast(Method, reworded)


def _own_key(key: str, origins: Mapping[str, str]) -> str:
    if key in origins:
        return origins[key]
    outer, _, last = key.rpartition(".")
    if outer in origins and (last.isdigit() or origins[outer].startswith("sapwood.")):
        return f"{origins[outer]}.{last}"
    field = Config.model_fields.get(outer)
    sections = (field.annotation, *get_args(field.annotation)) if field and outer not in origins else ()
    return f"sapwood.{key}" if any(last in getattr(one, "model_fields", ()) for one in sections) else key
