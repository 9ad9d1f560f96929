"""Attention for one new token in each row: over its own keys, and over long prefixes once for all who share them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sapwood.model.attention import KeysValues, LayerOptions, as_bias, capped_scores

EMPTY = 2**40
"""The position of a place that holds no key, which is after every query's."""


@dataclass(eq=False)
class Span:
    """A stretch of a prompt that several rows attend to in one product."""

    start: int
    keys_values: KeysValues


class OwnKeys:
    """Each row's own keys and values, padded to one width: for each layer, (slots, key heads, width, size)."""

    def __init__(self, shapes: KeysValues) -> None:
        self.layers = [tuple(part.new_zeros(0, part.shape[0], 0, part.shape[2]) for part in pair) for pair in shapes]
        self.positions = torch.full((0, 0), EMPTY, device=shapes[0][0].device)
        self.lengths: list[int] = []

    def make_room(self, rows: int, width: int, widest: int) -> None:
        """Grow in steps, because every product reads the whole width and a new shape needs a new kernel."""
        slots, held_width = self.positions.shape
        if rows <= slots and width <= held_width <= 2 * width + 64:
            return
        width = min(width + max(24, width // 8), widest)
        used, kept = len(self.lengths), min(width, held_width)
        for index, pair in enumerate(self.layers):
            self.layers[index] = tuple(old.new_zeros(rows, old.shape[1], width, old.shape[3]) for old in pair)
            for new, old in zip(self.layers[index], pair):
                new[:used, :, :kept] = old[:used, :, :kept]
        positions, self.positions = self.positions, self.positions.new_full((rows, width), EMPTY)
        self.positions[:used, :kept] = positions[:used, :kept]

    def add(self, count: int, spans: Sequence[Span]) -> None:
        """Add `count` rows that each start with a copy of `spans`."""
        slots, length = slice(len(self.lengths), len(self.lengths) + count), 0
        self.positions[slots] = EMPTY
        for span in spans:
            size = span.keys_values[0][0].shape[1]
            for own, given in zip(self.layers, span.keys_values):
                own[0][slots, :, length : length + size], own[1][slots, :, length : length + size] = given
            self.positions[slots, length : length + size] = torch.arange(span.start, span.start + size)
            length += size
        self.lengths += [length] * count

    def tail(self, slot: int, count: int) -> KeysValues:
        last = slice(self.lengths[slot] - count, self.lengths[slot])
        return [(keys[slot, :, last], values[slot, :, last]) for keys, values in self.layers]

    def remove(self, slot: int) -> None:
        """The last row moves into the gap."""
        length = self.lengths.pop()
        if slot < (last := len(self.lengths)):
            self.lengths[slot] = length
            for tensor in (self.positions, *(part for pair in self.layers for part in pair)):
                tensor[slot] = tensor[last]


class DecodeStep:
    """The layout of one forward pass. `shared` gives each span's rows, or None for all of them."""

    def __init__(self, own: OwnKeys, shared: dict[Span, Tensor | None], positions: Tensor) -> None:
        self.own, self.shared, self.positions = own, shared, positions
        self._layer = 0
        self._biases: dict[int | None, Tensor] = {}
        count = len(positions)
        places = torch.tensor(own.lengths, device=positions.device)
        own.positions[:count].scatter_(1, places[:, None], positions[:, None])
        own.lengths = [length + 1 for length in own.lengths]
        self._places = places
        self._flat_places: dict[int, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        count, layer = len(query), self._layer
        self._layer += 1
        keys, values = (self._append(part[:count], new) for part, new in zip(self.own.layers[layer], (key, value)))
        scores = capped_scores(query.flatten(0, 1).contiguous(), keys.flatten(0, 1), options.softcap)
        scores.view(count, -1, scores.shape[-1]).add_(self._bias(options.window, scores.dtype))
        weights = scores.softmax(-1)
        output = torch.bmm(weights, values.flatten(0, 1)).view(*query.shape[:-1], -1)
        if not self.shared:
            return output

        # Each part is normalised alone, and the parts are then mixed by their shares of the whole softmax.
        mixed, log_total = output.float(), _log_total(scores, weights).view(*query.shape[:-1], 1)
        for span, rows in self.shared.items():
            among = slice(None) if rows is None else rows
            part, part_log_total = self._attend_to_span(query[among], span, layer, self.positions[among], options)
            mixed[among] = mixed[among].lerp(part.float(), (part_log_total - log_total[among]).sigmoid())
            log_total[among] = torch.logaddexp(log_total[among], part_log_total)
        return mixed.to(output.dtype)

    def _append(self, held: Tensor, new: Tensor) -> Tensor:
        count, heads, width, size = held.shape
        if heads not in self._flat_places:
            starts = torch.arange(count * heads, device=held.device).view(count, heads) * width
            self._flat_places[heads] = (starts + self._places[:, None]).flatten()
        held.view(-1, size).index_copy_(0, self._flat_places[heads], new.reshape(-1, size))
        return held

    def _bias(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._biases:
            distances = self.positions[:, None] - self.own.positions[: len(self.positions)]
            self._biases[window] = as_bias((distances >= 0) & (distances < (window or EMPTY)), dtype)[:, None]
        return self._biases[window]

    @staticmethod
    def _attend_to_span(
        query: Tensor, span: Span, layer: int, positions: Tensor, options: LayerOptions
    ) -> tuple[Tensor, Tensor]:
        keys, values = span.keys_values[layer]
        scores = capped_scores(query.transpose(0, 1).flatten(1, 2).contiguous(), keys, options.softcap)
        if options.window:
            distances = positions[:, None] - span.start - torch.arange(keys.shape[1], device=keys.device)
            scores.unflatten(1, (len(query), -1)).add_(as_bias(distances < options.window, scores.dtype)[:, None])
        weights = scores.softmax(-1)
        results = torch.bmm(weights, values), _log_total(scores, weights)
        part, log_total = (result.unflatten(1, (len(query), -1)).transpose(0, 1) for result in results)
        return part, log_total


def _log_total(scores: Tensor, weights: Tensor) -> Tensor:
    """The log-sum-exp of `scores`, read off the largest weight with no second pass of exponentials."""
    return scores.amax(-1, keepdim=True).float() - weights.amax(-1, keepdim=True).float().log()
