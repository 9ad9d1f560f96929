"""The running rows of a model that takes trees: their block tables, and the memory that they may use."""

import sys
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.sampling.decoder import Decoder
from sapwood.policy.sampling.pages import BLANK_PAGE, Pages
from sapwood.policy.sampling.pool import Pool
from sapwood.policy.sampling.prefill import Prefill
from sapwood.policy.sampling.prefix_cache import CachedSegment, PrefixCache
from sapwood.policy.sampling.row import Drafts, Row
from sapwood.records.images import position_shift

PAGE_TOKENS = 64
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
"""The most in one segment, and in one forward pass."""
# A step holds a layer's scores for every row up to the longest row's end, in about this many bytes for each head.
BYTES_PER_SCORE = 32
LEAST_SCORE_BYTES = 2**30


class TreeBatch:
    """A row shares the full pages of its prompt, and takes a page of its own whenever it has filled the last."""

    def __init__(self, model: LanguageModel, memory_bytes: Callable[[], int]) -> None:
        """`memory_bytes` is asked each time that sampling starts again, since the learner's needs come and go."""
        self.model, self._memory_bytes = model, memory_bytes
        # A state cannot forget a wrong guess, and in a mixture each guess would read experts of its own.
        is_mixture = model.routing.routers or getattr(model.config, "num_experts_per_tok", None)
        self._takes_drafts = not model.bytes_per_state and not is_mixture
        self.clear()

    def clear(self) -> None:
        self._start(memory_bytes=0)

    def _start(self, memory_bytes: int) -> None:
        model = self.model
        heads = model.config.num_attention_heads if model.bytes_per_token else 1
        self._most_scores = max(memory_bytes // 4, LEAST_SCORE_BYTES) // (BYTES_PER_SCORE * heads)
        most_rows = sys.maxsize
        if model.bytes_per_state:  # Half goes to the pages, if there are any. Rows and segments halve the rest.
            for_states = memory_bytes // 2 if model.bytes_per_token else memory_bytes
            most_rows = max(1, for_states // 2 // model.bytes_per_state)
            memory_bytes = memory_bytes // 2
        self.pages = Pages(PAGE_TOKENS, memory_bytes // max(1, PAGE_TOKENS * model.bytes_per_token))
        segment_tokens = PREFILL_TOKENS.get(model.device.type, PREFILL_TOKENS["cpu"])
        self.cache = PrefixCache(self.pages, segment_tokens, most_states=most_rows)
        self.pool = Pool(model, self.pages, most_rows)
        self._decoder = Decoder(model, self.pool, self._most_scores)
        self.rows: list[Row] = []
        self._leaves: dict[Row, CachedSegment] = {}
        """Where each row leaves the prefix cache, the oldest row first."""
        self._tables = np.full((0, 1), BLANK_PAGE)
        self._positions: list[int] = []
        """Of the tokens that `make_room` last made room for."""
        self._shifts = np.zeros(0, int)
        """How far the position that the model is given is from a row's own, after its images."""

    def admit(self, waiting: Sequence[Row]) -> int:
        if not self.pool.page_capacity:
            self._start(self._memory_bytes())
        first = len(self.rows)
        tables, partial_pages, their_copies = [], [], []
        longest = max((row.position for row in self.rows), default=0)
        for row in waiting[: self.pool.most_rows - first]:
            longest = max(longest, row.position)
            if self.rows and (len(self.rows) + 1) * (longest + self.pages.size) > self._most_scores:
                break
            # A spare page for each row keeps the next few steps from preempting what has just been computed.
            spare_pages = len(self.rows) + 2 if self.rows else None
            # The last token is left for `next_logits`, which then treats new rows like the rest.
            if (leaf := self.cache.acquire(row.tokens[:-1], spare_pages)) is None:
                break
            self.rows.append(row)
            self._leaves[row] = leaf
            self.cache.make_room(1)
            table, own = self.cache.block_table(leaf), self.pages.take(1)
            if leaf.stop % self.pages.size:
                partial_pages.append(table.pop())
                their_copies += own
            tables.append(table + own)
        if new := self.rows[first:]:
            self._add_tables(tables)
            self._shifts = np.append(self._shifts, [position_shift(row.request.prompt) for row in new])
            self.pool.fit_pages()
            Prefill(self.model, self.cache, self.pool).run(self._leaves[row] for row in new)
            self.pool.copy_pages(partial_pages, their_copies)
            self._start_states(first)
        return len(new)

    def make_room(self) -> list[Row]:
        preempted = []
        while True:
            self._positions = [row.position for row in self.rows]
            columns = np.array(self._positions) // self.pages.size
            self._widen(columns.max() + 1)
            full = np.flatnonzero(self._tables[np.arange(len(columns)), columns] == BLANK_PAGE)
            scores_fit = len(self.rows) * max(self._positions) <= self._most_scores
            if (self.cache.make_room(len(full)) and scores_fit) or len(self.rows) == 1:
                break
            preempted.append(next(reversed(self._leaves)))
            self._drop(preempted[-1:])
        self._tables[full, columns[full]] = self.pages.take(len(full))
        self.pool.fit_pages()
        return preempted

    def draft_room(self, row: Row) -> int:
        """What is left of the row's last page."""
        return -(row.position + 1) % self.pages.size if self._takes_drafts else 0

    def next_logits(self, drafts: Drafts) -> Tensor:
        tokens, positions = [row.last_token for row in self.rows], self._positions
        drafted_for = []
        for index, draft in drafts.items():
            tokens += draft
            positions += range(positions[index] + 1, positions[index] + 1 + len(draft))
            drafted_for += [index] * len(draft)
        owners = [*range(len(self.rows)), *drafted_for] if drafts else slice(None)
        logits = self._decoder.logits(np.array(tokens), np.array(positions), self._shifts[owners], self._tables[owners])
        # A model with routers takes no drafts, so each row has one route.
        for row, route in zip(self.rows, self.model.routing.last_routes(len(self.rows))):
            row.generation.routes.append(route)
        return logits

    def remove(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.request.will_continue and row.generation.tokens:
                index = self.rows.index(row)
                self.cache.keep(row.tokens[:-1], self._tables[index].tolist(), self.pool.state_of(index))
        self._drop(rows)

    def _add_tables(self, tables: list[list[int]]) -> None:
        self._widen(max(map(len, tables)))
        added = np.full((len(tables), self._tables.shape[1]), BLANK_PAGE)
        for index, table in enumerate(tables):
            added[index, : len(table)] = table
        self._tables = np.concatenate([self._tables, added])

    def _widen(self, columns: int) -> None:
        if (missing := columns - self._tables.shape[1]) > 0:
            self._tables = np.pad(self._tables, ((0, 0), (0, missing)), constant_values=BLANK_PAGE)

    def _start_states(self, first: int) -> None:
        """Each row from `first` on starts from the state at the end of its prompt."""
        self.pool.fit_rows(len(self.rows))
        for leaf, siblings in groupby(self._leaves[row] for row in self.rows[first:]):
            stop = first + len(list(siblings))
            self.pool.set_state(slice(first, stop), self.cache.states.get(leaf))
            first = stop
        self.cache.trim_states()

    def _drop(self, rows: Sequence[Row]) -> None:
        """The last rows move into the gaps, so that the states of the running rows stay side by side."""
        gaps = sorted(map(self.rows.index, rows))
        for index in gaps:
            leaf = self._leaves.pop(self.rows[index])
            own = self._tables[index, leaf.stop // self.pages.size :]
            self.pages.release(own[own != BLANK_PAGE].tolist())
            self.cache.release(leaf)
        left = len(self._leaves)
        sources = [index for index in range(left, len(self.rows)) if self.rows[index] in self._leaves]
        targets = gaps[: len(sources)]
        order = np.arange(left)
        order[targets] = sources
        self.rows = [self.rows[index] for index in order.tolist()]
        self._tables, self._shifts = self._tables[order], self._shifts[order]
        self.pool.move_states(sources, targets)
