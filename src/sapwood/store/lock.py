"""One run to a folder, which one `explore` and one `train` process may share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from sapwood.errors import ConfigError

ROLES = ("explore", "train")


@contextmanager
def claim(output: str | Path, roles: Sequence[str] = ROLES) -> Iterator[None]:
    """Hold these roles on the folder. The system lets them go when this process ends, however it ends."""
    with ExitStack() as held:
        try:
            Path(output).mkdir(parents=True, exist_ok=True)
            with _turn(output):
                for role in set(roles):
                    held.enter_context(_lock(output, role))
                for role in ROLES:
                    if _is_locked(output, role):
                        _sign(output, role).touch()
                    else:
                        _sign(output, role).unlink(missing_ok=True)
        except Timeout:
            raise ConfigError(
                f"output: another run is using {output}. Wait for it to end, stop it, or choose another output."
            ) from None
        except OSError as error:
            raise ConfigError(f"output: cannot write to {output} ({error.strerror}). Choose another output.") from error
        yield


def presence(output: Path, role: str) -> Literal["here", "gone", "awaited"]:
    """`gone` if a process has held the role since the caller made its own claim, and none does now."""
    with _turn(output):
        return "here" if _is_locked(output, role) else "gone" if _sign(output, role).exists() else "awaited"


def check_writable(output: Path) -> None:
    """Refuse what `claim` would, without making anything."""
    nearest = next(path for path in (output, *output.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(f"output: cannot write to {output} ({nearest} is no writable folder). Choose another output.")


def _turn(output: str | Path) -> FileLock:
    """Looking at a role's lock takes it for a moment, which must not refuse a process that is just starting."""
    return FileLock(Path(output, ".roles.lock"))


def _lock(output: str | Path, role: str) -> FileLock:
    return FileLock(Path(output, f".{role}.lock"), blocking=False, thread_local=False)


def _sign(output: str | Path, role: str) -> Path:
    return Path(output, f".{role}.started")


def _is_locked(output: str | Path, role: str) -> bool:
    try:
        with _lock(output, role):
            return False
    except Timeout:
        return True
