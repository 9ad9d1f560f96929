"""Time limits for calls that share the event loop, where a busy one would stop every other."""

import asyncio
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Awaitable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, TypeVar

from sapwood.judges.scores import JudgeFailure, describe

T = TypeVar("T")
REPEAT_SECONDS = 0.1


class Interrupted(BaseException):
    """Raised inside a judge whose time is up. `except Exception` does not swallow it."""


class Limit:
    """The time that one call has left. Time for which other judges hold up the loop is not counted."""

    _loop_held = 0.0

    def __init__(self, seconds: float) -> None:
        self.failure = JudgeFailure(f"timed out after {seconds:g} s")
        self._deadline = time.monotonic() - Limit._loop_held + seconds

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic() + Limit._loop_held

    async def wait(self, work: Awaitable[T]) -> T:
        """The result of `work`, which is cancelled when the time is up."""
        task = asyncio.ensure_future(work)
        try:
            while not task.done() and self.left > 0:
                await asyncio.wait([task], timeout=min(self.left, 3600))
        finally:
            if late := task.cancel():
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
                await asyncio.wait([task], timeout=1)  # lets it clean up, but it may not refuse to end
        if late:
            raise self.failure
        if task.cancelled():
            raise JudgeFailure("was cancelled from within")
        return task.result()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Like `wait`, for the user's code: each stretch between two awaits can be interrupted too."""

        async def watched() -> T:
            try:
                return await self._steps(coroutine)
            except Interrupted:
                raise self.failure from None
            except SystemExit as error:  # out of a task, it would end the loop
                raise JudgeFailure(describe(error)) from error

        return await self.wait(watched())

    @types.coroutine
    def _steps(self, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        thrown: BaseException | None = None
        while True:
            try:
                with self._holding_loop():
                    awaited = coroutine.throw(thrown) if thrown else coroutine.send(None)
            except StopIteration as stop:
                return stop.value
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error

    @contextmanager
    def _holding_loop(self) -> Iterator[None]:
        started = time.monotonic()
        on_main_thread = threading.current_thread() is threading.main_thread()  # no other receives signals
        if on_main_thread:
            handler = signal.signal(signal.SIGALRM, self._interrupt)
            timer = signal.setitimer(signal.ITIMER_REAL, min(max(self.left, REPEAT_SECONDS), 1e6), REPEAT_SECONDS)
        try:
            yield
        finally:
            if on_main_thread:
                signal.setitimer(signal.ITIMER_REAL, *timer)
                signal.signal(signal.SIGALRM, handler)
            held = time.monotonic() - started
            Limit._loop_held += held
            self._deadline -= held

    def _interrupt(self, number: int, frame: types.FrameType | None) -> None:
        modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(frame)]
        if {"bdb", "pdb"} & {*modules} or "pydevd" in sys.modules:
            self._deadline = inf
        if self._deadline < inf and modules[0] not in (__name__, "contextlib", "signal", "enum"):
            raise Interrupted
