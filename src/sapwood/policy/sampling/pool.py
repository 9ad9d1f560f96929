"""The sampler's tensors: keys and values in pages, and the running rows' states. They grow as they are needed."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from sapwood.policy.model.attention import KeysValues
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.sampling.pages import Pages
from sapwood.support.tuning import return_freed_memory

# On a GPU each growth costs a new CUDA graph. On a CPU, what is not used yet adds to the peak memory.
GROWTH = {"cpu": 1.25, "cuda": 2.0}
# The heap seldom reuses what a pool has outgrown. From this size on, that costs more than faulting pages in again.
LARGE_POOL_BYTES = 2**29
# Here the layers that attend in fp32 keep their keys in the model's type, which loses nothing and suits Tensor Cores.
NARROW_KEYS_ON = ("cuda",)

State = list[Tensor]
"""One row's state in each layer that has one."""


class Pool:
    def __init__(self, model: LanguageModel, pages: Pages, most_rows: int) -> None:
        self._model, self._pages = model, pages
        self.page_size, self.most_rows = pages.size, most_rows
        self._growth = GROWTH.get(model.device.type, GROWTH["cpu"])
        self.layers: list[tuple[Tensor, Tensor]] = []
        """Keys as (pages, key heads, head size, page size), and values as (pages, key heads, page size, head size).

        With the keys transposed, both of attention's products are weighted sums of rows.
        """
        for keys, values in model.empty_keys_values:
            dtype = model.dtype if model.device.type in NARROW_KEYS_ON else keys.dtype
            keys = keys.new_zeros(0, len(keys), keys.shape[2], pages.size, dtype=dtype)
            self.layers.append((keys, values.new_zeros(0, len(values), pages.size, values.shape[2], dtype=dtype)))
        self.states = list(model.empty_states)
        """For each layer that has a state, that of every running row, in the batch's order."""
        self.page_capacity = self.row_capacity = 0

    def fit_pages(self) -> None:
        """Make room for every page that has been handed out."""
        needed = self._pages.end
        if needed > self.page_capacity:
            roomy = int(needed * self._growth)
            self.page_capacity = min(roomy, self._pages.limit + 1) if needed <= self._pages.limit + 1 else roomy
            size = self.page_capacity * self.page_size * self._model.bytes_per_token
            for index, (keys, values) in enumerate(self.layers):  # One at a time, so the pool is never held twice.
                self.layers[index] = _grown(keys, self.page_capacity), _grown(values, self.page_capacity)
                self._return_outgrown(size)

    def fit_rows(self, count: int) -> None:
        if self.states and count > self.row_capacity:
            self.row_capacity = max(count, min(int(self.row_capacity * self._growth), self.most_rows))
            for index, states in enumerate(self.states):
                self.states[index] = _grown(states, self.row_capacity)
                self._return_outgrown(self.row_capacity * self._model.bytes_per_state)

    def read(self, pages: Sequence[int], places: Sequence[int]) -> KeysValues:
        """The tokens at `places` of these pages, when they are laid end to end."""
        chosen, tokens, size = self._indices(pages), self._indices(places), self.page_size

        def gather(by_token: Tensor, their_pages: Tensor, like: Tensor) -> Tensor:
            heads = torch.arange(len(like), device=like.device)[:, None]
            rows = (their_pages * len(like) + heads) * size + offsets
            found = by_token.reshape(-1, like.shape[-1]).index_select(0, rows.flatten())
            return found.view(len(like), len(tokens), -1).to(like.dtype)

        among_chosen, offsets = tokens // size, tokens % size
        return [
            (gather(keys.index_select(0, chosen).mT, among_chosen, key), gather(values, chosen[among_chosen], value))
            for (keys, values), (key, value) in zip(self.layers, self._model.empty_keys_values)
        ]

    def write(self, pages: Sequence[int], places: Sequence[int], sources: Sequence[KeysValues]) -> None:
        """Fill whole pages with the tokens at `places` of the sources, when those are laid end to end."""
        if not self.layers:
            return
        # Little of a long past is wanted, so each source is narrowed before they are joined.
        wanted, order = self._indices(places).unique(return_inverse=True)
        bounds = accumulate((source[0][0].shape[1] for source in sources), initial=0)
        selections = [wanted[(start <= wanted) & (wanted < stop)] - start for start, stop in pairwise(bounds)]
        chosen = self._indices(pages)

        def paged(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
            joined = torch.cat([part.index_select(1, selection) for part, selection in zip(parts, selections)], 1)
            return joined.index_select(1, order).unflatten(1, (len(pages), -1)).transpose(0, 1).to(dtype)

        for (keys, values), *layer in zip(self.layers, *sources):
            new_keys, new_values = (paged(parts, keys.dtype) for parts in zip(*layer))
            keys[chosen], values[chosen] = new_keys.mT, new_values

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._copy([tensor for layer in self.layers for tensor in layer], sources, targets)

    def move_states(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._copy(self.states, sources, targets)

    def set_state(self, rows: slice, state: State | None) -> None:
        """None is the state before the first token."""
        for index, states in enumerate(self.states):
            states[rows] = state[index] if state else 0

    def state_of(self, row: int) -> State:
        return [states[row].clone() for states in self.states]

    def _return_outgrown(self, size: int) -> None:
        if size >= LARGE_POOL_BYTES and self._model.device.type == "cpu":
            return_freed_memory()

    def _copy(self, tensors: list[Tensor], sources: Sequence[int], targets: Sequence[int]) -> None:
        if tensors and sources:
            taken, given = self._indices(sources), self._indices(targets)
            for tensor in tensors:
                tensor[given] = tensor.index_select(0, taken)

    def _indices(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self._model.device)


def _grown(tensor: Tensor, length: int) -> Tensor:
    """Zeros, because a masked place is still multiplied by its weight of 0."""
    larger = tensor.new_zeros(length, *tensor.shape[1:])
    larger[: len(tensor)] = tensor
    return larger
