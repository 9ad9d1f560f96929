"""The other process of a run that is split into the modes `explore` and `train`."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from sapwood.errors import RunError
from sapwood.monitor import Monitor
from sapwood.store.lock import presence

POLL_SECONDS = 0.1
RESTART_SECONDS = 60


@dataclass
class Partner:
    output: Path
    mode: str
    monitor: Monitor
    _deadline: float | None = None

    async def wait(self) -> None:
        """For a moment. One that has yet to start may take any time, but one that has ended must be back soon."""
        found, name = presence(self.output, self.mode), f"{self.mode} process"
        if found != "gone":
            self._deadline = None
        elif self._deadline is None:
            self._deadline = time.monotonic() + RESTART_SECONDS
            self.monitor.note(f"The {name} has ended. Unless it is back in {RESTART_SECONDS} s, this one ends too.")
        elif time.monotonic() > self._deadline:
            raise RunError(
                f"The {name} of {self.output} ended before the run did, and was not restarted in {RESTART_SECONDS} s. "
                "Its own output says why. Start both again to resume."
            )
        if found == "awaited":
            self.monitor.warn(f"{self.output} has no {name} yet. Start it with mode={self.mode}: this one waits.")
        self.monitor.activity(f"Waiting for the {name}")
        await asyncio.sleep(POLL_SECONDS)
