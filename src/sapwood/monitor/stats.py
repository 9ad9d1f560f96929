"""Statistics over the recent past."""

import math
from collections import deque
from collections.abc import Callable
from time import monotonic


class MovingStat:
    """The values given in the last `duration` seconds."""

    def __init__(self, duration: float, clock: Callable[[], float] = monotonic) -> None:
        self.duration = duration
        self._clock = clock
        self._values: deque[tuple[float, float]] = deque()
        self._total = 0.0

    def update(self, value: float) -> None:
        """Add a value. One that is not finite is left out."""
        self._forget()
        if math.isfinite(value):
            self._values.append((self._clock(), float(value)))
            self._total += float(value)

    def average(self) -> float:
        """NaN if there is no recent value."""
        self._forget()
        return self._total / len(self._values) if self._values else math.nan

    def _forget(self) -> None:
        oldest = self._clock() - self.duration
        while self._values and self._values[0][0] < oldest:
            self._total -= self._values.popleft()[1]
        if not self._values:
            self._total = 0.0
