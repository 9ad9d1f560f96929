"""The running rows of a model that cannot take trees, on the model's own attention and cache."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood.model.language_model import LanguageModel
from sapwood.sampling.row import Row

MOST_ROWS = 64


@dataclass
class _Cohort:
    """Rows whose prompts are equally long, so they step together with no padding."""

    rows: list[Row]
    cache: Any = None


class FlatBatch:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        parameters = inspect.signature(model.network.forward).parameters
        self._cache_key = next(name for name in ("cache", "cache_params", "past_key_values") if name in parameters)
        self.clear()

    def clear(self) -> None:
        self._cohorts: list[_Cohort] = []
        self._finished: set[Row] = set()

    @property
    def rows(self) -> list[Row]:
        return [row for cohort in self._cohorts for row in cohort.rows if row not in self._finished]

    def room_for(self, waiting: Sequence[Row]) -> int:
        return min(len(waiting), MOST_ROWS - sum(len(cohort.rows) for cohort in self._cohorts))

    def admit(self, rows: Sequence[Row]) -> None:
        by_length = defaultdict(list)
        for row in rows:
            by_length[len(row.request.prompt)].append(row)
        self._cohorts += map(_Cohort, by_length.values())

    def next_logits(self) -> Tensor:
        logits = []
        for cohort in self._cohorts:
            # Not every kind of cache can drop a row, so a finished one repeats its last token until all are done.
            inputs = [row.request.prompt if cohort.cache is None else (row.last_token,) for row in cohort.rows]
            tokens = torch.tensor(inputs, device=self.model.device)
            output = self.model.network(tokens, use_cache=True, logits_to_keep=1, **{self._cache_key: cohort.cache})
            cohort.cache = output[self._cache_key]
            logits.append(output.logits[[row not in self._finished for row in cohort.rows], -1])
        return torch.cat(logits)

    def remove(self, rows: Sequence[Row]) -> None:
        self._finished.update(rows)
        self._cohorts = [cohort for cohort in self._cohorts if not self._finished.issuperset(cohort.rows)]
        self._finished &= {row for cohort in self._cohorts for row in cohort.rows}
