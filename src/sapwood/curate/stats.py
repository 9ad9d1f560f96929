"""The numeric stats of many rows, as columns."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from sapwood.curate.report import Spread

HISTOGRAM_BINS = 20
_NUMBERS = (float, int, Real)  # The abstract class is slow to check, so it comes last.


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and math.isfinite(value)


class StatColumns:
    def __init__(self) -> None:
        self.rows = 0
        self.missing: dict[str, int] = defaultdict(int)
        """How often a stat was tried and failed."""
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, stats: Mapping[str, Any]) -> None:
        for name, value in stats.items():
            if value is None:
                self.missing[name] += 1
            elif is_number(value):
                self._padded(name).append(value)
        self.rows += 1

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> np.ndarray:
        """One value for each row, with NaN where it has none."""
        return np.array(self._padded(name))

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self._columns[name] = array("d", values.astype(float).tobytes())

    def spreads(self) -> dict[str, Spread]:
        return {name: spread(self[name], self.missing[name]) for name in self._columns}

    def _padded(self, name: str) -> "array[float]":
        column = self._columns[name]
        if len(column) < self.rows:
            column.extend([math.nan] * (self.rows - len(column)))
        return column


def spread(values: np.ndarray, missing: int = 0) -> Spread:
    values = values[~np.isnan(values)]
    low, p10, median, p90, high = np.quantile(values, [0, 0.1, 0.5, 0.9, 1])
    shares = (values - low) / ((high - low) or 1)
    return Spread(
        count=len(values),
        missing=missing,
        mean=values.mean(),
        std=values.std(),
        min=low,
        p10=p10,
        median=median,
        p90=p90,
        max=high,
        histogram=np.histogram(shares, HISTOGRAM_BINS, (0, 1))[0].tolist(),
    )
