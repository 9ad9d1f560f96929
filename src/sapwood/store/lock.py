"""One run to a folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sapwood.errors import ConfigError


@contextmanager
def claim(output: str | Path, roles: Sequence[str] = ("explore", "train")) -> Iterator[None]:
    """Hold these roles on the folder. The system lets them go when this process ends, however it ends."""
    with ExitStack() as held:
        try:
            Path(output).mkdir(parents=True, exist_ok=True)
            for role in sorted(set(roles)):
                held.enter_context(FileLock(Path(output, f".{role}.lock"), blocking=False, thread_local=False))
        except Timeout:
            raise ConfigError(
                f"output: another run is using {output}. Wait for it to end, stop it, or choose another output."
            ) from None
        except OSError as error:
            raise ConfigError(f"output: cannot write to {output} ({error.strerror}). Choose another output.") from error
        yield


def check_writable(output: Path) -> None:
    """Refuse what `claim` would, without making anything."""
    nearest = next(path for path in (output, *output.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(f"output: cannot write to {output} ({nearest} is no writable folder). Choose another output.")
