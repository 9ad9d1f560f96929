"""The SQLite file: opening it, its version, transactions, and what to say when it fails."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock

from sapwood.errors import ConfigError, RunError

VERSION = 1
APPLICATION_ID = int.from_bytes(b"SAPW")
MEMORY = ":memory:"
BUSY_SECONDS = 120

_NO_ROOM = "Free some space and run the same command again: nothing saved is lost. buffer.keep_steps bounds its size."
_DAMAGED = "Restore it from a copy, or choose another output."
_FIXES = {
    sqlite3.SQLITE_FULL: _NO_ROOM,
    sqlite3.SQLITE_IOERR: f"The disk may be full. {_NO_ROOM}",
    sqlite3.SQLITE_BUSY: "Close the other program that is writing to it, and run the same command again.",
    sqlite3.SQLITE_CANTOPEN: "Check that you may write to its folder, and that the disk has room.",
    sqlite3.SQLITE_READONLY: "Check that you may write to it and to its folder.",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


class Database:
    def __init__(self, path: str | Path, read_only: bool) -> None:
        self.path = path
        with self.explained():
            self.connection = _connect(path, read_only)
            try:
                if not read_only:
                    self._prepare()
                self._check_version()
            except BaseException:
                self.connection.close()
                raise

    def _prepare(self) -> None:
        self.connection.create_function("only_ascii", 1, lambda text: text.encode("ascii", "replace").decode())
        self.connection.executescript(
            "PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF;"
            "PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 33554432;"
        )
        # SQLite does not wait for its turn to switch to WAL, so two processes that start together take turns here.
        with nullcontext() if self.path == MEMORY else FileLock(Path(self.path).with_name(".create.lock")):
            if self._is_blank():
                self.connection.executescript(
                    f"PRAGMA journal_mode = WAL; BEGIN; {Path(__file__).with_name('schema.sql').read_text()}"
                    f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT;"
                )

    def _is_blank(self) -> bool:
        return not self.connection.execute("SELECT 1 FROM sqlite_master").fetchone()

    def _check_version(self) -> None:
        if self._is_blank():
            raise ConfigError(f"{self.path} holds no run yet.")
        application, version = self.connection.execute(
            "SELECT * FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != APPLICATION_ID:
            raise ConfigError(f"{self.path} is another program's database. Choose another output.")
        if version > VERSION:
            raise ConfigError(
                f"{self.path} was written by a newer Sapwood (format {version}; this one reads {VERSION}). "
                "Upgrade Sapwood, or choose another output."
            )

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if fix := _FIXES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
                raise RunError(f"{self.path}: {error}. {fix}") from error
            raise
        except OSError as error:
            raise RunError(f"{self.path}: {error.strerror}. {_FIXES[sqlite3.SQLITE_CANTOPEN]}") from error

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """All or nothing. A reader sees one moment of the run, and never makes a writer wait."""
        with self.explained(), self.connection:
            self.connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield self.connection


def _connect(path: str | Path, read_only: bool) -> sqlite3.Connection:
    address = MEMORY
    if path != MEMORY:
        file = Path(path).resolve()
        address = file.as_uri()
        if not read_only:
            file.parent.mkdir(parents=True, exist_ok=True)
        elif not file.is_file():
            raise ConfigError(f"{path} does not exist. Give the output folder of a run that has stored rollouts.")
        else:
            # Even a reader makes WAL's side files, which an archived run's folder may not allow.
            archived = not os.access(file.parent, os.W_OK) and not Path(f"{file}-wal").exists()
            address += "?immutable=1" if archived else "?mode=ro"
    return sqlite3.connect(address, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
