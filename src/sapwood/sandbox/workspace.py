"""One sandbox's files: shared layers, under a folder of its own that takes the writes."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sapwood.sandbox import snapshot
from sapwood.sandbox.layers import Layer, copy, empty
from sapwood.sandbox.listing import BLOCK, Entry, Listing, cost, flatten, too_deep, walk
from sapwood.sandbox.scratch import Folder, remove

MAX_LAYERS = 48  # The kernel stacks about 229, but each one slows every start a little.


class Workspace:
    """Without `overlay`, the sandbox's own folder is a full copy and there are no layers."""

    def __init__(self, layers: Sequence[Layer], overlay: bool, disk_bytes: int) -> None:
        self.overlay, self.disk_bytes = overlay, disk_bytes
        self.layers = list(layers) if overlay else []
        self.allowance = disk_bytes + (cost(empty()) if overlay else layers[0].cost)
        self.written = empty() if overlay else flatten([layer.listing for layer in layers], {})
        self.top = copy(self.written)
        self.work = Folder()
        self.work.make(*empty())

    def mount(self, part: str, destination: str) -> list[str]:
        """Bubblewrap's arguments for one of the writable folders."""
        lower = [f"{layer.folder.path}/{part}" for layer in self.layers if part in layer.parts]
        if not lower:
            return ["--bind", f"{self.top.path}/{part}", destination]
        sources = [word for path in lower for word in ("--overlay-src", path)]
        return [*sources, "--overlay", f"{self.top.path}/{part}", f"{self.work.path}/{part}", destination]

    def _excess(self, written: Listing, unlinked: int = 0) -> int:
        changes = self.layers[1:]
        excess = cost(written) + sum(layer.cost for layer in changes) + unlinked - self.allowance
        if excess > 0 and changes:  # That counted files which have since been replaced or deleted.
            return cost(flatten([*(layer.listing for layer in changes), written], {})) + unlinked - self.allowance
        return excess

    def _uncountable(self, path: str, entry: Entry) -> bool:
        """What could grow unseen: folders too deep to list, and marks of deletion where nothing was."""
        return too_deep(path) or (entry.is_whiteout and not any(path in layer.listing for layer in self.layers))

    def is_overfull(self, unlinked: int) -> bool:
        """For a running command, which holds `unlinked` bytes in files that have no name."""
        written, spent = {}, 0
        for path, entry in walk(self.top.path, layer=True):
            written[path] = entry
            spent += entry.cost
            if spent > self.allowance or self._uncountable(path, entry):
                return True
        return self._excess(written, unlinked) > 0

    def settle(self) -> bool:
        """Take stock after a command. If it wrote too much, cut its latest writes as a full disk would, and say so."""
        for part in empty():
            (self.top.path / part).chmod(0o755)
        written = dict(walk(self.top.path, layer=True))
        strays = [written.pop(path) for path, entry in list(written.items()) if self._uncountable(path, entry)]
        excess = self._excess(written)
        if not strays and excess <= 0:
            self.written = written
            return False
        locked = [entry for entry in written.values() if entry.is_folder and not entry.mode & 0o200]
        for entry in locked:
            Path(entry.source).chmod(entry.mode | 0o200)
        for entry in strays:
            remove(entry.source) if entry.is_folder else Path(entry.source).unlink()
        _cut(written, excess)
        self.written = dict(walk(self.top.path, layer=True))
        return True

    def _freeze(self) -> list[Layer]:
        """The files as they are now, as layers."""
        if not self.overlay:
            return [Layer.of(self.top)]
        if any("/" in path for path in self.written):
            layers = [*self.layers, Layer(self.top, self.written)]
            base, *changes = layers
            if len(layers) > MAX_LAYERS or sum(layer.cost for layer in changes) > 2 * self.allowance:
                layers = [base, Layer.of(copy(flatten([layer.listing for layer in changes], base.listing)))]
            self.top, self.layers, self.written = copy(empty()), layers, empty()
        return self.layers

    def fork(self) -> "Workspace":
        branch = Workspace(self._freeze(), self.overlay, self.disk_bytes)
        branch.allowance = self.allowance
        return branch

    def save(self, path: Path) -> None:
        snapshot.save(self._freeze(), path)

    def close(self) -> None:
        for part in empty():  # The kernel leaves these locked.
            with suppress(OSError):
                (self.work.path / part / "work").chmod(0o700)
        self.top.remove()
        self.work.remove()
        self.layers = []


def _cut(written: Listing, excess: int) -> None:
    """Free `excess` bytes from what changed last. A folder's turn comes after that of all it holds."""
    oldest = {path: entry.changed_ns for path, entry in written.items() if "/" in path}
    for path in reversed(oldest):
        if (parent := path.rpartition("/")[0]) in oldest:
            oldest[parent] = min(oldest[parent], oldest[path])
    for path in sorted(oldest, key=lambda path: (oldest[path], path), reverse=True):
        if excess <= 0:
            return
        entry = written[path]
        file = Path(entry.source)
        if entry.cost > excess and entry.size > BLOCK:
            file.chmod(entry.mode | 0o200)
            os.truncate(file, entry.cost - excess)
            file.chmod(entry.mode)
        elif entry.is_whiteout or entry.opaque:  # Removing these would bring deleted files back.
            continue
        else:
            try:
                file.rmdir() if entry.is_folder else file.unlink()
            except OSError:  # The folder holds such marks.
                continue
        excess -= entry.cost
