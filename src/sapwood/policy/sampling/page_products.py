"""Attention's two products for a decoding step, with keys and values that lie in pages.

Each class gives `scores` of shape (tokens, key heads, queries for each, positions), and then `outputs` from the weights
of those. A score at a position that its token has not reached is finite and means nothing. An object serves one step,
and all the layers that have heads of one shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.policy.model.products import bmm
from sapwood.policy.sampling.page_tiles import PageTiles

# Up to this many queries for each key head, FBGEMM's sums of rows are faster than batched matrix products.
FEW_QUERIES = 4 if "fbgemm" in torch.backends.quantized.supported_engines else 0


class Heads(NamedTuple):
    keys: int
    """How many key heads there are."""
    queries: int
    """For each key head."""
    key_size: int
    value_size: int


class TableProducts:
    """Each query sums the rows of all the pages in its block table, where they lie. It takes the fewest operations."""

    def __init__(self, tables: Tensor, heads: Heads, page_size: int) -> None:
        tokens, self._columns = tables.shape
        self._shape = tokens, heads.keys, heads.queries, -1
        matrices = _matrices(tables.T, heads).permute(1, 2, 3, 0)
        self._keys = _RowSums(matrices, heads.key_size, matrices_in_a_sum=1)
        self._values = _RowSums(matrices, page_size, matrices_in_a_sum=self._columns)

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        for_each_page = torch.cat([query] * self._columns, -1)
        return self._keys(for_each_page, keys).view(self._shape)

    def outputs(self, weights: Tensor, values: Tensor) -> Tensor:
        return self._values(weights, values).view(self._shape)


class TiledProducts:
    """Only pages that are in use are read, and a shared page once for many readers."""

    def __init__(self, tiles: Sequence[PageTiles[Tensor]], tokens: int, columns: int, heads: Heads, page_size: int):
        self._shape = tokens, heads.keys, heads.queries, -1
        self._batches = [_TileBatch(batch, columns, heads, page_size) for batch in tiles if len(batch.pages)]
        # The scores are cut into runs, one for each query and page. `NO_READER` wraps round to a spare token's runs.
        places = torch.cat([batch.places for batch in self._batches])
        runs = heads.keys * heads.queries * columns
        sources = places.new_full([(tokens + 1) * runs], -1)
        sources[places] = torch.arange(len(places), device=places.device)
        self._is_read = sources[: tokens * runs] >= 0
        self._sources = sources[: tokens * runs].clamp(min=0)
        """For each run, which row of the batches' results it is."""
        self._query_starts = torch.arange(0, tokens * runs + 1, columns, device=places.device)
        self._page_size = page_size

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        queries = query.reshape(-1, query.shape[-1])
        parts = [batch.scores(queries, keys) for batch in self._batches]
        return _joined(parts).index_select(0, self._sources).view(self._shape)

    def outputs(self, weights: Tensor, values: Tensor) -> Tensor:
        runs = weights.reshape(-1, self._page_size)
        parts = _joined([batch.outputs(runs, values) for batch in self._batches])
        return _bag_sums(parts, self._sources, self._query_starts, self._is_read.to(parts.dtype)).view(self._shape)


class _TileBatch:
    """Tiles with equally many readers. Its results have a row for each tile, key head, reader and query."""

    def __init__(self, tiles: PageTiles[Tensor], columns: int, heads: Heads, page_size: int) -> None:
        self._pages, self._heads = tiles.pages, heads.keys
        per_token = heads.keys * heads.queries
        within_token = torch.arange(per_token, device=tiles.pages.device).view(heads.keys, 1, heads.queries)
        queries = tiles.readers[:, None, :, None] * per_token + within_token
        self.places = (queries * columns + tiles.columns[:, None, None, None]).flatten()
        self._queries, self._runs = queries.flatten().clamp(min=0), self.places.clamp(min=0)
        self._key_sums = self._value_sums = None
        if tiles.readers.shape[1] == 1 and sums_rows(heads, tiles.pages.device):
            matrices = _matrices(tiles.pages, heads)
            self._key_sums, self._value_sums = (_RowSums(matrices, size, 1) for size in (heads.key_size, page_size))

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (self._key_sums or self._product)(queries.index_select(0, self._queries), keys)

    def outputs(self, runs: Tensor, values: Tensor) -> Tensor:
        return (self._value_sums or self._product)(runs.index_select(0, self._runs), values)

    def _product(self, rows: Tensor, pool: Tensor) -> Tensor:
        """Every side but the count of rows is a page's size or a head's, so Tensor Cores find them aligned."""
        matrices = pool.index_select(0, self._pages).flatten(0, 1)
        rows = rows.view(len(matrices), -1, rows.shape[-1])
        if rows.dtype == matrices.dtype:
            return bmm(rows, matrices).flatten(0, 1)
        # A number in fp32 is all but the sum of two narrow ones, and Tensor Cores add their products in fp32.
        high = rows.to(matrices.dtype)
        low = (rows - high).to(matrices.dtype)
        return (_product_in_fp32(high, matrices) + _product_in_fp32(low, matrices)).flatten(0, 1)


class _RowSums:
    """Products of vectors with chosen matrices of a pool, as weighted sums of their rows, which copies nothing."""

    def __init__(self, matrices: Tensor, height: int, matrices_in_a_sum: int) -> None:
        self._rows = (matrices.int().reshape(-1, 1) * height + torch.arange(height, dtype=torch.int32)).flatten()
        self._starts = torch.arange(0, len(self._rows) + 1, height * matrices_in_a_sum, dtype=torch.int32)

    def __call__(self, weights: Tensor, pool: Tensor) -> Tensor:
        return _bag_sums(pool.view(-1, pool.shape[-1]), self._rows, self._starts, weights.reshape(-1))


def sums_rows(heads: Heads, device: torch.device) -> bool:
    return device.type == "cpu" and heads.queries <= FEW_QUERIES


def _matrices(pages: Tensor, heads: Heads) -> Tensor:
    """(*pages.shape, key heads, queries for each): which of a pool's matrices each query meets in that page."""
    first = pages[..., None, None] * heads.keys
    return (first + torch.arange(heads.keys)[:, None]).expand(*pages.shape, heads.keys, heads.queries)


def _bag_sums(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, starts, False, 0, False, weights, True)[0]


def _product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left, right, out_dtype=torch.float32) if left.is_cuda else torch.bmm(left.float(), right.float())


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
