"""Replacing a file that several runs may write at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from sapwood import atomic
from sapwood.errors import RunError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        with lock, atomic.replacing(path) as draft, draft.open("wb") as file:
            yield file
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Any earlier file is unchanged.") from error
