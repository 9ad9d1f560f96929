"""Forward and backward over a token tree, with each token once and the exact gradient of the flat rows.

The tree is cut into micro-batches. A micro-batch hands later ones its keys, values and states as leaves of their
graphs. When nothing later needs it, it goes backward once, with all that those leaves have gathered.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sapwood.policy.learn.balance import Balance
from sapwood.policy.learn.micro_batches import plan_flat_micro_batches, plan_micro_batches
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.model.packing import Computed, Pack, first_rows
from sapwood.policy.model.scores import Choice, token_scores
from sapwood.policy.model.vision import refuse_images
from sapwood.policy.sample import Path
from sapwood.records.prefixes import Segment, Tokens, share_prefixes

LOGPROB, ENTROPY, VALUE = range(3)


class _Prediction(NamedTuple):
    temperature: float
    choice: Choice


@dataclass(eq=False)
class _MicroBatch:
    segments: list[Segment]
    is_flat: bool = False
    """Whether the segments are whole rows, which go through the model side by side."""
    above: list["_MicroBatch"] = field(default_factory=list)
    needed_until: int = 0
    predictions: dict[_Prediction, int] = field(default_factory=dict)
    """Each one's row in the table of scores, in sorted order."""
    routes: dict[int, bytes] = field(default_factory=dict)
    """By row, the experts that the sampler chose."""
    table_rows: slice = field(default_factory=lambda: slice(0))
    computed: Computed | None = None
    leaves: list[Tensor] = field(default_factory=list)
    """The tensors of `computed`, which gather the gradients of later micro-batches."""
    outputs: list[Tensor] | None = None
    """The scores, the experts' load, keys, values and states with their graph, if that was kept."""

    @cached_property
    def size(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

    @cached_property
    def continued(self) -> list[Segment]:
        """The segments that go on in a later micro-batch."""
        own = set(self.segments)
        return [segment for segment in self.segments if not own.issuperset(segment.children)]


class TreeWalk:
    """Scores the trained tokens of `units`. A unit is the paths that a loss needs to see together."""

    def __init__(
        self,
        model: LanguageModel,
        units: Sequence[Sequence[Path]],
        budget: int,
        temperatures: Sequence[float] = (),
        value_head: torch.nn.Module | None = None,
        room: int = 0,
        balance: Balance | None = None,
    ) -> None:
        """`budget` is the most tokens in a micro-batch, and `room` the most whose activations fit in memory.

        `temperatures` has one for each unit, by default 1. Units with different ones still share their prefixes.
        """
        self.model, self.budget, self.value_head = model, budget, value_head
        self._balance, self._repeats = balance, Counter[Segment]()
        self._temperatures = temperatures or [1.0] * len(units)
        if model.short_row:
            units = [[part for path in unit for part in path.split(model.short_row)] for unit in units]
        paths = [path for unit in units for path in unit]
        # The last trained token is only a target, so it never goes through the model.
        self._micro_batches, last_segments = self._plan([[p.tokens[: p.trained[-1]] for p in unit] for unit in units])
        # A trainer on flat rows would hold the longest of them too.
        longest = max((path.trained[-1] for path in paths), default=0)
        self._most_held = max(1.5 * budget, min(longest + budget, room))
        self.tokens = sum(one.size for one in self._micro_batches)
        self.rows: list[list[int]] = []
        """For each unit, the rows of `scores` for its trained tokens."""
        self._ready: list[list[int]] = [[] for _ in self._micro_batches]
        self._index(units, last_segments)
        self.scores = torch.zeros(sum(len(one.predictions) for one in self._micro_batches), 3, device=model.device)
        """A row for each distinct trained token, with the columns LOGPROB, ENTROPY and VALUE."""

    def score(self) -> Tensor:
        """Fill `scores`, with no gradient."""
        with torch.no_grad():
            for _ in self.run():
                pass
        return self.scores

    def run(self, after_backward: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
        """Yields the units whose scores have become known. Send their loss backward to `scores` before going on."""
        training = torch.is_grad_enabled()
        self.scores.requires_grad_(training).grad = torch.zeros_like(self.scores)
        held: list[_MicroBatch] = []
        for index, current in enumerate(self._micro_batches):
            # Past this limit a waiting micro-batch keeps only what it lends, and is run again for its backward.
            awaited = max((one.size for one in self._micro_batches[index + 1 : current.needed_until + 1]), default=0)
            graphs = sum(one.size for one in held if one.outputs) + current.size + awaited
            with torch.set_grad_enabled(training and (not awaited or graphs <= self._most_held)):
                self._forward(current, training)
            if self._ready[index]:
                yield self._ready[index]
            held.append(current)
            for finished in [one for one in reversed(held) if one.needed_until <= index]:
                if training:
                    self._backward(finished)
                    after_backward()
                finished.computed, finished.outputs, finished.leaves = None, None, []
                held.remove(finished)

    def _plan(self, units: list[list[Tokens]]) -> tuple[list[_MicroBatch], list[Segment]]:
        """The micro-batches, and the segment that each row ends with."""
        rows = [row for unit in units for row in unit]
        on_tree = [index for index, row in enumerate(rows) if self.model.takes_tree(len(row))]
        root = share_prefixes([rows[index] for index in on_tree], longest=self.budget)
        last = {on_tree[end]: segment for segment in root.walk() for end in segment.ends}
        longest = max(len(segment.tokens) for segment in root.walk())
        micro_batches = [_MicroBatch(one) for one in plan_micro_batches(root, max(self.budget, longest))]

        # Flat rows go by length, so that little is padding, and a unit's stay together, so that few wait.
        lengths = [max(map(len, unit)) for unit in units for _ in unit]
        flat = {
            index: Segment(rows[index], 0)
            for index in sorted(range(len(rows)), key=lengths.__getitem__)
            if index not in last
        }
        # Past its trained length, a model's position encoding may depend on the padded length.
        most_shared = self.model.short_row or getattr(self.model.config, "max_position_embeddings", None) or self.budget
        for one in plan_flat_micro_batches(list(flat.values()), self.budget, most_shared):
            micro_batches.append(_MicroBatch(one, is_flat=True))
        return micro_batches, [segment for _, segment in sorted((last | flat).items())]

    def _index(self, units: Sequence[Sequence[Path]], last_segments: list[Segment]) -> None:
        """Find where each trained token is scored, and how long each micro-batch is needed."""
        micro_batches = self._micro_batches
        place = {
            s: (index, row) for index, one in enumerate(micro_batches) for s, row in first_rows(one.segments).items()
        }
        ends = iter(last_segments)
        wanted: list[list[tuple[_MicroBatch, _Prediction]]] = []
        for unit_index, (unit, temperature) in enumerate(zip(units, self._temperatures, strict=True)):
            wanted.append([])
            involved = set()
            for path, last in zip(unit, ends):
                start = 0
                for segment in (*last.ancestors(), last):
                    index, row = place[segment]
                    involved.add(index)
                    self._repeats[segment] += 1
                    stop = bisect_right(path.trained, segment.stop)
                    for position in path.trained[start:stop]:
                        mask, target = path.masks.get(position, b""), path.tokens[position]
                        prediction = _Prediction(temperature, Choice(row + position - 1 - segment.start, mask, target))
                        micro_batches[index].predictions[prediction] = 0
                        wanted[-1].append((micro_batches[index], prediction))
                        if route := path.routes.get(position):
                            micro_batches[index].routes.setdefault(row + position - 1 - segment.start, route)
                    start = stop
            self._ready[ready := max(involved)].append(unit_index)
            for index in involved:
                micro_batches[index].needed_until = max(micro_batches[index].needed_until, ready)

        used = 0
        for one in micro_batches:
            one.predictions = {prediction: used + offset for offset, prediction in enumerate(sorted(one.predictions))}
            one.table_rows = slice(used, used := used + len(one.predictions))
            above = {place[ancestor][0] for segment in one.segments for ancestor in segment.ancestors()}
            one.above = [micro_batches[index] for index in sorted(above) if micro_batches[index] is not one]
        for one in reversed(micro_batches):
            for earlier in one.above:
                earlier.needed_until = max(earlier.needed_until, one.needed_until)
        self.rows = [[one.predictions[prediction] for one, prediction in unit] for unit in wanted]

    def _forward(self, current: _MicroBatch, training: bool) -> None:
        scores, load, *lent = outputs = self._compute(current)
        if self._balance:
            self._balance.count(load)
        self.scores.detach()[current.table_rows] = scores.detach()
        current.leaves = leaves = [part.detach().requires_grad_(training) for part in lent]
        split = 2 * len(self.model.empty_keys_values)
        keys_values = list(zip(leaves[:split:2], leaves[1:split:2]))
        current.computed = Computed(current.segments, keys_values, leaves[split:], current.continued)
        current.outputs = outputs if torch.is_grad_enabled() else None

    def _backward(self, current: _MicroBatch) -> None:
        assert self.scores.grad is not None
        load_grad = self._balance.gradient if self._balance else None
        grads = [self.scores.grad[current.table_rows], load_grad, *(leaf.grad for leaf in current.leaves)]
        pulled = [
            (output, grad)
            for output, grad in zip(current.outputs or self._compute(current), grads)
            if grad is not None and output.requires_grad
        ]
        self.model.backward([output for output, _ in pulled], [grad for _, grad in pulled])

    def _compute(self, current: _MicroBatch) -> list[Tensor]:
        """The micro-batch's scores, its experts' load, and what it lends: keys and values, and then states."""

        def work() -> list[Tensor]:
            with self.model.routing.following({} if current.is_flat else current.routes) as router_logits:
                hidden_states, lent = self._flat_forward(current) if current.is_flat else self._tree_forward(current)
            return [self._scores(current, hidden_states), self._expert_load(current, router_logits), *lent]

        return self.model.forward(work)

    def _expert_load(self, current: _MicroBatch, router_logits: list[Tensor]) -> Tensor:
        """A shared token counts once for each row that has it."""
        if not self._balance:
            return torch.zeros(0)
        repeats = [torch.full([len(segment.tokens)], float(self._repeats[segment])) for segment in current.segments]
        in_order = pad_sequence(repeats, batch_first=True).flatten() if current.is_flat else torch.cat(repeats)
        return self._balance.load(router_logits, in_order)

    def _tree_forward(self, current: _MicroBatch) -> tuple[Tensor, list[Tensor]]:
        past = [one.computed for one in current.above if one.computed]
        pack = Pack(current.segments, past, self.model.device, continued=current.continued)
        hidden_states = self.model.hidden_states(pack.tokens, pack.positions, pack)
        return hidden_states, [*(part for pair in pack.keys_values for part in pair), *pack.states]

    def _flat_forward(self, current: _MicroBatch) -> tuple[Tensor, list[Tensor]]:
        """Padding goes at the end of a row, where no token of a causal model sees it."""
        for segment in current.segments:
            refuse_images(segment.tokens, self.model.flat_reason)
        rows = [torch.tensor(segment.tokens) for segment in current.segments]
        # A flat row cannot be cut, so it may be far over the budget.
        with self.model.checkpointed_layers() if current.size > self._most_held else nullcontext():
            hidden_states = self.model.row_hidden_states(pad_sequence(rows, batch_first=True).to(self.model.device))
        return torch.cat([padded[: len(row)] for padded, row in zip(hidden_states, rows)]), []

    def _scores(self, current: _MicroBatch, hidden_states: Tensor) -> Tensor:
        model = self.model
        if not current.predictions:
            return self.scores.new_zeros(0, 3)
        parts = []
        for temperature, predictions in groupby(current.predictions, lambda prediction: prediction.temperature):
            choices = [prediction.choice for prediction in predictions]
            scores = token_scores(model, hidden_states, choices, temperature)
            values = scores.new_zeros(len(choices), 1)
            if self.value_head:
                values = self.value_head(hidden_states[[choice.row for choice in choices]].float())
            parts.append(torch.cat([scores, values], dim=1))
        return torch.cat(parts)
