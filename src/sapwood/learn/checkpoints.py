"""Checkpoints that are either whole or absent, whenever the process dies."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sapwood.errors import ConfigError, RunError

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    state: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 1) -> None:
        self.folder = folder
        self.keep = keep

    def latest(self) -> Checkpoint | None:
        if not (paths := self._paths()):
            return None
        saved = json.loads((paths[-1] / "state.json").read_text())
        if saved["format"] > FORMAT:
            raise ConfigError(f"{paths[-1]} was saved by a newer Sapwood. Upgrade to resume it.")
        return Checkpoint(saved["step"], paths[-1], saved["state"])

    @contextmanager
    def saving(self, step: int, state: dict[str, Any]) -> Iterator[Path]:
        """A folder to write tensors to. It becomes the checkpoint, with `state` as JSON, when the block ends."""
        with replacing(self.folder / f"step-{step:08d}") as folder:
            yield folder
            (folder / "state.json").write_text(json.dumps({"format": FORMAT, "step": step, "state": state}))
        for old in self._paths()[: -self.keep]:
            _discard(old)

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `target` once the block has filled it and it is on disk."""
    partial = target.with_name(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in [*partial.rglob("*"), partial]:
            _flush(path)
        if target.exists():
            _discard(target)
        partial.rename(target)
        _flush(target.parent)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {target}: {error}. If the disk is full, free some space. The same command then resumes."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _discard(folder: Path) -> None:
    # Renamed first, so that a half-deleted folder is never taken for a whole one.
    trash = folder.with_name(".trash")
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(folder.rename(trash))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
