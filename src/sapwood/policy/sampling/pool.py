"""The sampler's tensors: keys and values in pages, and the running rows' states. They grow as they are needed."""

import mmap
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from sapwood.policy.model.attention import KeysValues
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.sampling.pages import Pages
from sapwood.support.tuning import return_freed_memory

# On a GPU each growth costs a new CUDA graph. On a CPU, what is not used yet adds to the peak memory.
GROWTH = {"cpu": 1.25, "cuda": 2.0}
# Each growth copies the pool, and the heap seldom reuses the old one. At this size, a CPU maps the whole budget once.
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
        needed, most = self._pages.end, self._pages.limit + 1
        if needed > self.page_capacity:
            roomy = int(needed * self._growth)
            most = most if needed <= most else roomy
            self.page_capacity, grow = self._growing(roomy, most, self.page_size * self._model.bytes_per_token)
            for index, (keys, values) in enumerate(self.layers):  # One at a time, so the pool is never held twice.
                self.layers[index] = grow(keys), grow(values)

    def fit_rows(self, count: int) -> None:
        if self.states and count > self.row_capacity:
            roomy, most = max(count, int(self.row_capacity * self._growth)), max(count, self.most_rows)
            self.row_capacity, grow = self._growing(roomy, most, self._model.bytes_per_state)
            for index, states in enumerate(self.states):
                self.states[index] = grow(states)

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

    def _growing(self, wanted: int, most: int, bytes_each: int) -> tuple[int, Callable[[Tensor], Tensor]]:
        """The new capacity, and what gives a tensor that length."""
        length = min(wanted, most)
        if self._model.device.type != "cpu" or length * bytes_each < LARGE_POOL_BYTES:
            return length, partial(_grown, length=length)
        return_freed_memory()  # The pool leaves the heap, so what the last update freed there is of no use to it.
        return most, partial(_mapped, length=most)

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


def _mapped(tensor: Tensor, length: int) -> Tensor:
    """Like `_grown`, but the zeros take no memory until they are written."""
    zeros = mmap.mmap(-1, length * tensor.shape[1:].numel() * tensor.itemsize, access=mmap.ACCESS_COPY)
    larger = torch.frombuffer(zeros, dtype=tensor.dtype).view(length, *tensor.shape[1:])
    larger[: len(tensor)] = tensor
    return larger
