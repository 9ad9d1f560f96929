"""The built-in sampler's step: admit what fits, give every row its next token, retire the finished."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sapwood.policy.model.hardware import free_bytes
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.model.token_masks import mask_logits
from sapwood.policy.rendering.constraints import Constraint
from sapwood.policy.rendering.renderer import Renderer
from sapwood.policy.sampling.choice import choose_tokens, draw_uniforms
from sapwood.policy.sampling.drafts import Drafter
from sapwood.policy.sampling.endings import Endings
from sapwood.policy.sampling.flat_batch import FlatBatch
from sapwood.policy.sampling.request import Request, Sampling
from sapwood.policy.sampling.row import Drafts, Row, RunningRows
from sapwood.policy.sampling.scheduler import Scheduler
from sapwood.policy.sampling.tree_batch import TreeBatch

MOST_ROWS = {"cpu": 128, "cuda": 1024}
# Of the memory that is free when sampling starts. A step needs room too, and main memory also serves judges and tools.
MEMORY_SHARE = {"cpu": 0.5, "cuda": 0.7}
BYTES_TO_CHOOSE = 10  # For each row and each token of the vocabulary: a logit, its copy in fp32 and a probability.


class Engine:
    """Samples for many requests at once. It is not thread-safe: `LocalSampler` calls it from one thread."""

    def __init__(self, model: LanguageModel, renderer: Renderer, memory_gb: float | None = None) -> None:
        self.model, self.renderer, self._memory_gb = model, renderer, memory_gb
        fitting = max(32, free_bytes(model.device) // 8 // (BYTES_TO_CHOOSE * model.config.vocab_size))
        most_rows = min(fitting, MOST_ROWS.get(model.device.type, MOST_ROWS["cpu"]))
        self.batch: RunningRows = (FlatBatch if model.flat_reason else TreeBatch)(model, self._memory_bytes)
        self._schedulers = [Scheduler(self.batch, most_rows)]
        if model.short_row and not model.flat_reason:  # Its longer rows cannot go on the tree.
            self._schedulers.append(Scheduler(FlatBatch(model, self._memory_bytes), most_rows))
        self._endings, self._drafter = Endings(renderer), Drafter()

    @property
    def busy(self) -> bool:
        return any(scheduler.busy for scheduler in self._schedulers)

    def takes_tree(self, request: Request) -> bool:
        return self.model.takes_tree(self._most_tokens(request))

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Row] = ()) -> list[Row]:
        """Returns the rows that have finished."""
        for row in arrivals:
            self._receive(row)
        finished = []
        for scheduler in self._schedulers:
            if rows := scheduler.next_rows():
                finished += self._decode(scheduler.batch, rows)
        return finished

    def clear(self) -> None:
        """Drop every row, and give back the memory of the keys and values, which new weights would make wrong."""
        for scheduler in self._schedulers:
            scheduler.clear()
        self._drafter = Drafter()

    def _memory_bytes(self) -> int:
        share = MEMORY_SHARE.get(self.model.device.type, MEMORY_SHARE["cpu"])
        budget = self._memory_gb * 2**30 if self._memory_gb else share * free_bytes(self.model.device)
        return int(budget) // len(self._schedulers)

    def _most_tokens(self, request: Request) -> int:
        """In the prompt and the reply together."""
        return min(len(request.prompt) + request.sampling.max_new_tokens, self.renderer.context_length)

    def _draft_room(self, batch: RunningRows, row: Row) -> int:
        """A reply's last token never goes through the model, which may have no position beyond it."""
        last_fed = self._most_tokens(row.request) - 2
        return min(batch.draft_room(row), max(last_fed - row.position, 0))

    def _receive(self, row: Row) -> None:
        prompt, sampling = row.request.prompt, row.request.sampling
        if sampling.grammar:
            row.constraint = Constraint(self.renderer, sampling.grammar, prompt[len(prompt) - row.request.written :])
        self._drafter.add(row)
        self._schedulers[0 if self.takes_tree(row.request) else -1].waiting.append(row)

    def _decode(self, batch: RunningRows, rows: list[Row]) -> list[Row]:
        drafts = self._drafter.propose(rows, partial(self._draft_room, batch))
        logits = batch.next_logits(drafts)
        self._extend(rows, logits[: len(rows)])
        finished = self._endings.finished(rows)
        if drafts:
            finished += self._follow_drafts(rows, drafts, logits[len(rows) :], finished)
        if finished:
            batch.remove(finished)
            self._drafter.forget(finished)
        return finished

    def _follow_drafts(self, rows: list[Row], drafts: Drafts, logits: Tensor, finished: list[Row]) -> list[Row]:
        """For as long as a row draws what was drafted, the logits for its next token are already there."""
        ended = []
        for (index, draft), own_logits in zip(drafts.items(), logits.split([len(draft) for draft in drafts.values()])):
            row = rows[index]
            for place, token in enumerate(draft):
                if row in finished or row in ended or row.last_token != token:
                    break
                self._extend([row], own_logits[place : place + 1])
                ended += self._endings.finished([row])
        return ended

    def _extend(self, rows: list[Row], logits: Tensor) -> None:
        masks, alike = {}, defaultdict(list)
        for index, row in enumerate(rows):
            sampling = row.request.sampling
            alike[sampling.temperature, sampling.top_p, sampling.top_k].append(index)
            if row.constraint:
                masks[index] = row.constraint.allowed(row.generation.tokens)
        mask_logits(logits, masks)
        for settings, indices in alike.items():
            group, their_logits = (rows, logits) if len(alike) == 1 else ([rows[i] for i in indices], logits[indices])
            uniforms = draw_uniforms([(row.request.seed, row.position) for row in group]).to(logits.device)
            for row, token, logprob in zip(group, *choose_tokens(their_logits, Sampling(1, *settings), uniforms)):
                row.generation.tokens.append(token)
                row.generation.logprobs.append(logprob)
