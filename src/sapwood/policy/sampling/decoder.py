"""From block tables to a decoding step's inputs, which on a GPU keep their shape so that a CUDA graph can replay it."""

import math
import operator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.sampling import graphs
from sapwood.policy.sampling.decode import DecodeStep, StepInputs
from sapwood.policy.sampling.page_tiles import NO_READER, Integers, PageTiles, plan_tiles
from sapwood.policy.sampling.pages import BLANK_PAGE
from sapwood.policy.sampling.pool import Pool

# Tiles take more operations than whole tables, and pay once they save reading this many keys.
WORTH_TILING = 8192
SHARED_TILE_COST = 4  # In pages that one token reads.
# The readers of a shared tile. A graph takes the first.
TILE_READERS = 8, 16, 32, 64
# A graph is recorded with this much room to grow, and again when it has been far too large for this many steps.
HEADROOM, PATIENCE = 1.5, 32
LEAST_TOKENS = 16
MOST_FAILED_RECORDINGS = 3

Tiles = tuple[PageTiles[Integers], PageTiles[Integers]]


class Decoder:
    def __init__(self, model: LanguageModel, pool: Pool, most_scores: int) -> None:
        """`most_scores` bounds a step's tokens times their positions, padding included."""
        self._model, self._pool, self._most_scores = model, pool, most_scores
        self._records = model.device.type in graphs.GRAPH_DEVICES
        self._watched = False
        self._failed_recordings = 0
        self._graph: _StepGraph | None = None

    def logits(self, tokens: Integers, positions: Integers, shifts: Integers, tables: Integers) -> Tensor:
        """Each argument has an entry for each token. The result may be overwritten by the next call."""
        lengths = positions // self._pool.page_size + 1
        tables = tables[:, : lengths.max()]
        feed = np.stack([tokens, positions, positions + shifts, tables[np.arange(len(tables)), lengths - 1]], 1)
        tiles = plan_tiles(tables, lengths, TILE_READERS[:1] if self._records else TILE_READERS)
        if self._records and self._watched:
            return self._replayed(feed, tables.shape[1], tiles)
        step = DecodeStep(self._pool, self._plain_inputs(feed, tables, tiles))
        if not self._records:
            return step.logits(self._model)
        with graphs.HostWatch(self._model.device) as watch:
            logits = step.logits(self._model)
        self._watched, self._records = True, not watch.needs_host
        return logits

    def _plain_inputs(self, feed: Integers, tables: Integers, tiles: Tiles) -> StepInputs:
        own, shared = tiles
        saved_pages = tables.size - len(own.pages) - SHARED_TILE_COST * len(shared.pages)
        whole = not self._records and saved_pages * self._pool.page_size < WORTH_TILING
        tensors = [torch.from_numpy(array).to(self._model.device) for array in (feed, *own, *shared)]
        inputs = _step_inputs(tensors, tables.shape[1])
        if whole:
            return inputs._replace(tables=torch.from_numpy(tables))
        earliest = int(feed[:, 1].min())
        return inputs._replace(seen_by_all=earliest - earliest % self._pool.page_size)

    def _replayed(self, feed: Integers, columns: int, tiles: Tiles) -> Tensor:
        needed = _Shape(len(feed), columns, len(tiles[0].pages), len(tiles[1].pages))
        graph = self._graph
        if not (graph and graph.serves(needed)):
            shape = needed.with_headroom(self._pool.most_rows)
            if graph and graph.oversized_steps < PATIENCE:  # What has come and gone is likely to come again.
                shape = _Shape(*map(max, shape, graph.shape))
            if shape.tokens * shape.columns * self._pool.page_size > self._most_scores:
                shape = shape._replace(tokens=needed.tokens, columns=needed.columns)
            self._graph = graph = None  # Its memory goes to the next.
            self._graph = graph = _StepGraph(self._model, self._pool, shape)
        logits = graph.logits(feed, tiles)
        if graph.replay is None:
            self._failed_recordings += 1
            self._records = self._failed_recordings < MOST_FAILED_RECORDINGS
        return logits[: len(feed)]


class _Shape(NamedTuple):
    tokens: int
    columns: int
    own_tiles: int
    shared_tiles: int

    def with_headroom(self, most_rows: int) -> "_Shape":
        tokens = max(LEAST_TOKENS, 1 << (self.tokens - 1).bit_length())
        own_tiles = max(self.own_tiles, tokens)
        return _Shape(
            min(tokens, max(most_rows, self.tokens)),
            *(math.ceil(HEADROOM * size) for size in (self.columns, own_tiles, self.shared_tiles)),
        )


class _StepGraph:
    """The step for inputs of one shape. Smaller ones are padded with tokens that read nothing and write nowhere."""

    def __init__(self, model: LanguageModel, pool: Pool, shape: _Shape) -> None:
        self._model, self._pool, self.shape = model, pool, shape
        pool.fit_rows(shape.tokens)
        self._capacities = pool.page_capacity, pool.row_capacity
        self.replay: graphs.Work | None = None
        self.oversized_steps = 0
        own, shared = shape.own_tiles, shape.shared_tiles
        shapes = [(shape.tokens, 4), (own,), (own,), (own, 1), (shared,), (shared,), (shared, TILE_READERS[0])]
        sizes = list(map(math.prod, shapes))
        # All inputs lie in one tensor, so that one copy takes them to the device.
        self._on_host = torch.empty(sum(sizes), dtype=torch.long)
        self._on_device = torch.empty_like(self._on_host, device=model.device)
        self._arrays = [part.view(size).numpy() for part, size in zip(self._on_host.split(sizes), shapes)]
        tensors = [part.view(size) for part, size in zip(self._on_device.split(sizes), shapes)]
        self._inputs = _step_inputs(tensors, shape.columns)

    def serves(self, needed: _Shape) -> bool:
        roomy = needed.with_headroom(self._pool.most_rows)
        oversized = any(held > 2 * max(size, LEAST_TOKENS) for held, size in zip(self.shape, roomy))
        self.oversized_steps = self.oversized_steps + 1 if oversized else 0
        same_pool = self._capacities == (self._pool.page_capacity, self._pool.row_capacity)
        return same_pool and self.oversized_steps < PATIENCE and all(map(operator.le, needed, self.shape))

    def logits(self, feed: Integers, tiles: Tiles) -> Tensor:
        paddings = (BLANK_PAGE, *(BLANK_PAGE, 0, NO_READER) * 2)
        for array, given, padding in zip(self._arrays, (feed, *tiles[0], *tiles[1]), paddings):
            array[: len(given)], array[len(given) :] = given, padding
        self._on_device.copy_(self._on_host)
        if self.replay:
            return self.replay()
        logits, self.replay = graphs.record(
            lambda: DecodeStep(self._pool, self._inputs).logits(self._model), self._model.device
        )
        return logits


def _step_inputs(tensors: list[Tensor], columns: int) -> StepInputs:
    tokens, positions, model_positions, last_pages = tensors[0].unbind(1)
    tiles = PageTiles(*tensors[1:4]), PageTiles(*tensors[4:])
    return StepInputs(tokens, positions, model_positions, last_pages, columns, tiles)
