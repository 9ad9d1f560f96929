"""Spreading an operator's batches over the cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from typing import Any, TypeVar

WORTH_SENDING_SECONDS = 0.01
"""A batch that takes less is quicker to do than to send."""
Batch = TypeVar("Batch")

_jobs: list[Callable[[Any], Any]] = []
"""In a worker, the functions that it inherited."""


class Workers:
    """Forked processes, which start with the operators already imported and built. They start when first needed."""

    def __init__(self) -> None:
        self.most = 1
        self._jobs: list[Callable[[Any], Any]] = []
        self._pool: ProcessPoolExecutor | None = None

    def add(self, job: Callable[[Any], Any]) -> None:
        self._jobs.append(job)

    def map(
        self, job: Callable[[Any], Any], work: Iterable[tuple[Batch, Any]]
    ) -> Iterator[tuple[Batch, Callable[[], Any]]]:
        """For each batch and its input, in order: the batch, and a function that gives `job(input)` or raises."""
        count = min(self.most, len(os.sched_getaffinity(0))) if sys.platform == "linux" and job in self._jobs else 1
        seconds = 0.0
        sent: deque[tuple[Batch, Future[Any]]] = deque()

        def timed(given: Any) -> Any:
            nonlocal seconds
            started = time.thread_time()
            result = job(given)
            seconds = time.thread_time() - started
            return result

        for batch, given in work:
            if count == 1 or seconds < WORTH_SENDING_SECONDS:
                yield batch, partial(timed, given)
                continue
            sent.append((batch, self._started(count).submit(_run, self._jobs.index(job), given)))
            if len(sent) > count:
                batch, result = sent.popleft()
                yield batch, result.result
        yield from ((batch, result.result) for batch, result in sent)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            gc.unfreeze()

    def _started(self, count: int) -> ProcessPoolExecutor:
        if not self._pool:
            gc.freeze()  # or each collection would walk, and so copy, everything that was imported
            self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (self._jobs,))
        return self._pool


def _begin(jobs: list[Callable[[Any], Any]]) -> None:
    _jobs[:] = jobs
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(job: int, given: Any) -> Any:
    return _jobs[job](given)
