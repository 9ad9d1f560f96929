"""Writing a file or a folder so that it is whole or absent, whenever the process dies."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from sapwood.errors import RunError


@contextmanager
def replacing(target: Path, failures: tuple[type[Exception], ...] = (), shared: bool = False) -> Iterator[Path]:
    """A hidden path, at which the block makes a file or a folder. Once that is on disk, it becomes `target`.

    `failures` are the errors besides OSError by which the block's libraries say that they could not write.
    With `shared`, other processes may be writing it too, and take turns.
    """
    draft = target.with_name(f".{target.name}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f".{target.name}.lock")) if shared else nullcontext():
            delete(draft)
            try:
                yield draft
                for path in (*draft.rglob("*"), draft):
                    _flush(path)
                if draft.is_dir() and target.is_dir():
                    discard(target)
                draft.replace(target)
            finally:
                delete(draft)
        _flush(target.parent)
    except Exception as error:
        # The tokenizers library raises a bare Exception with Rust's words.
        if not (isinstance(error, (OSError, *failures)) or "(os error " in str(error)):
            raise
        raise RunError(
            f"Cannot write {target}: {error}. If the disk is full, free some space and try again."
        ) from error


@contextmanager
def writing(target: Path, shared: bool = False) -> Iterator[BinaryIO]:
    """An open file that becomes `target`."""
    with replacing(target, shared=shared) as draft, draft.open("wb", buffering=1 << 20) as file:
        yield file


def discard(folder: Path) -> None:
    """It is renamed first, so that a half-deleted folder is never taken for a whole one."""
    delete(trash := folder.with_name(".trash"))
    delete(folder.rename(trash))


def delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
