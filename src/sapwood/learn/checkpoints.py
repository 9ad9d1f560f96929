"""Checkpoints that are either whole or absent, whenever the process dies."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sapwood.atomic import discard, replacing
from sapwood.errors import ConfigError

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
        target = self.folder / f"step-{step:08d}"
        for abandoned in list(self.folder.glob(".step-*")):
            discard(abandoned)
        with weights_folder(target) as folder:
            yield folder
            (folder / "state.json").write_text(json.dumps({"format": FORMAT, "step": step, "state": state}))
        kept = [path for path in self._paths() if path <= target][-self.keep :]  # A later one is from before a resume.
        for old in sorted({*self._paths()} - {*kept}):
            discard(old)

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))


@contextmanager
def weights_folder(target: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `target` once the block has filled it."""
    with replacing(target, (SafetensorError,)) as folder:
        folder.mkdir()
        yield folder
