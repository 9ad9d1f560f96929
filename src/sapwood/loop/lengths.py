"""Checking that every row renders through the chat template and fits the model's context."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, islice
from math import inf
from typing import NamedTuple

from sapwood.data import Needs, Split, TaskSet
from sapwood.data.marks import is_trained
from sapwood.errors import DataError, SapwoodError
from sapwood.policy.rendering.renderer import Renderer
from sapwood.records import Message, Origin, Task
from sapwood.records.task import as_messages
from sapwood.rollout.demonstrations import demonstration_groups

BATCH_ROWS = 256
SEAM_TOKENS = 16
"""More than a message can gain where its first and last word meet the template's text."""
PIECE_CHARACTERS, CUT_TOKENS = 1 << 13, 64
"""A long text is first counted in pieces, and a cut between two changes the count by fewer tokens than this."""


class Limit(NamedTuple):
    """A setting by which long rows are left out."""

    key: str
    tokens: int | None
    needs: Needs
    """The part of a row that it applies to."""


class Fitted(NamedTuple):
    tasks: TaskSet
    """The rows that are within the limits."""
    notes: list[str]
    """On the other rows."""
    longest_row: int
    """About the most tokens in a row that stays, with the longest reply that may be sampled for it."""


class _Bound(float):
    """A length that was not counted, and is at most this."""


def fit_to_context(
    tasks: TaskSet,
    split: Split,
    limits: Sequence[Limit],
    max_new_tokens: int,
    renderer: Renderer,
    prepare: Callable[[Task], Task],
) -> Fitted:
    """The last limit is for the whole row. A row is never cut."""
    field = limits[-1].needs
    room = renderer.context_length - (max_new_tokens if field == "prompt" else 0)
    fix = "Lower rollout.max_new_tokens, or set" if field == "prompt" else "Set"
    if room < 1:
        raise DataError(
            f"rollout.max_new_tokens: the model's whole context is {renderer.context_length} tokens. Lower it."
        )

    problems, flags = [], []
    left_out: dict[Limit, list[Origin]] = defaultdict(list)
    longest: dict[bool, tuple[float, Task]] = {}  # Of the bounds and of the counts, which cannot be compared.
    counters = [_TokenCounter(renderer, limit, room) for limit in limits]
    prepared = map(prepare, tasks)
    while batch := list(islice(prepared, BATCH_ROWS)):
        if any(task.tools for task in batch):
            renderer.check_tools()
        for task, lengths in zip(batch, _lengths(batch, counters)):
            if isinstance(lengths, Exception):
                problems.append(f"{task.origin}, {field}: the model's chat template refuses it: {lengths}")
                continue
            exceeded = [limit for limit, length in zip(limits, lengths) if limit.tokens and length > limit.tokens]
            flags.append(not exceeded)
            if exceeded:
                left_out[exceeded[0]].append(task.origin)
            elif not 0 < lengths[-1] <= room:
                count = f"{lengths[-1]:,}" if lengths[-1] < inf else f"over {room:,}"
                problems.append(
                    f"{task.origin}, {field}: has {count} tokens, and the context has room for 1 to {room:,}. "
                    f"{fix} {limits[-1].key} to leave such rows out."
                )
            elif (kind := isinstance(lengths[-1], _Bound)) not in longest or lengths[-1] > longest[kind][0]:
                longest[kind] = lengths[-1], task
    if not problems and not any(flags):
        share = "every row of data.{} has" if len(left_out) == 1 else "no row of data.{} is left, and some have"
        problems += [f"{one.key}: {share.format(split)} more than {one.tokens} tokens. Raise it." for one in left_out]
    if problems:
        raise DataError(*problems)
    notes = [
        f"{len(rows):,} of {len(flags):,} rows of data.{split} are over {limit.key} and left out, such as {rows[0]}."
        for limit, rows in left_out.items()
    ]
    most_tokens = max(counters[-1].count([task for _, task in longest.values()]), default=0)
    return Fitted(tasks.keep(flags), notes, int(most_tokens) + renderer.context_length - room)


class _TokenCounter:
    """Tokenises rows in batches to count them. A row that surely fits has an upper bound for its length."""

    def __init__(self, renderer: Renderer, limit: Limit, room: int) -> None:
        self.renderer, self.needs = renderer, limit.needs
        self.enough, self.too_many = min(limit.tokens or room, room), limit.tokens or room
        self._overheads: dict[tuple[object, ...], float] = {}
        self._may_refuse = "raise_exception" in str(renderer.tokenizer.chat_template)

    def __call__(self, tasks: list[Task]) -> list[float]:
        lengths: list[float] = [_Bound(self._bound(task)) for task in tasks]
        unsure = [place for place, length in enumerate(lengths) if length > self.enough]
        for place, length in zip(unsure, self.count([tasks[place] for place in unsure])):
            lengths[place] = length
        return lengths

    def _bound(self, task: Task) -> float:
        """An upper bound on the row's length that needs no rendering if the row is whole messages of plain text."""
        prompt, replies = task.messages, self._replies(task)
        messages = [*prompt, *chain(*replies)] if replies else prompt
        texts = [message["content"] for message in messages if len(message) == 2 and message["content"]]
        if task.tools or prompt[-1]["role"] == "assistant" or len(texts) < len(messages):
            return self._bound_by_rendering(task, messages, replies)
        if len(prompt) == 2:  # This refuses a system message before a prompt that is templated already.
            self.renderer.templated_parts(task)
        if self._may_refuse and self.renderer.is_chat(task):
            for reply in replies or [[]]:
                self.renderer.render([*prompt, *reply], ask=not reply)
        # What a template adds to plain messages depends only on their roles, so each pattern is rendered once.
        pattern = (type(task.prompt), *[message["role"] for message in messages])
        if pattern not in self._overheads:
            hollow = {field: _hollow(getattr(task, field)) for field in ("prompt", "response", "rejected")}
            self._overheads[pattern] = self.count([task.model_copy(update=hollow)])[0] + 4 * len(messages)
        overhead, size = self._overheads[pattern], len("".join(texts).encode())
        if replies and overhead + size > self.enough and max(map(len, texts)) <= 4 * PIECE_CHARACTERS:
            # Tokenising each message once is far quicker than building every turn's context.
            size = sum(len(tokens) + SEAM_TOKENS for tokens in self.renderer.encode_all(self.renderer.literal(texts)))
        return overhead + size

    def _bound_by_rendering(self, task: Task, messages: list[Message], replies: list[list[Message]]) -> float:
        renderer, images = self.renderer, [image for message in messages for image in message.get("images", ())]
        if replies and not images:
            return inf
        texts = self._texts(task) if replies else [renderer.prompt_text(task)]
        # A byte is one token at most, and a tokenizer may put a space before it.
        size = 2 * len("".join(texts).encode()) or inf
        return size + sum(renderer.images.processor.most_tokens(image.size) for image in images)

    def count(self, tasks: list[Task]) -> list[float]:
        """Each row's exact length, or infinity if it is far too long, since counting that could take gigabytes."""
        renderer = self.renderer
        if self.needs == "prompt":
            texts = [renderer.prompt_text(task) for task in tasks]
            countable = [text for text in texts if not self._overflows(text)]
            lengths = dict(zip(countable, map(len, renderer.encode_all(countable))))
            return [lengths.get(text, inf) for text in texts]
        return [inf if any(map(self._overflows, self._texts(task))) else self._of_replies(task) for task in tasks]

    def _of_replies(self, task: Task) -> int:
        (group,) = demonstration_groups(self.renderer, [task], [0], 0, paired=self.needs == "pair")
        return max(len(leaf.context()) for item in group.items for leaf in item.rollout.leaves)

    def _texts(self, task: Task) -> list[str]:
        """Texts that the model is given or trained on in one sequence. A template may drop earlier reasoning."""
        renderer = self.renderer
        texts = [renderer.prompt_text(task, prefixed=False)]
        is_whole = task.messages[-1]["role"] != "assistant" and not renderer.templated_parts(task)
        for reply in self._replies(task):
            trained = [place for place, turn in enumerate(reply) if is_trained(turn)]
            texts += [renderer.literal(reply[place]["content"]) for place in trained]
            if trained and is_whole and renderer.is_chat(task):
                texts.append(renderer.render([*task.messages, *reply[: trained[-1] + 1]], task.tools, ask=False))
        return texts

    def _overflows(self, text: str) -> bool:
        """Whether a long text has too many tokens. Finding out costs in proportion to the limit, not to the text."""
        if len(text) <= PIECE_CHARACTERS or len(text.encode()) <= self.too_many:
            return False
        text = self.renderer.images.expanded(text)  # A cut must not fall inside an image's mark.
        pieces = (text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
        counts = (len(self.renderer.encode(piece)) - CUT_TOKENS for piece in pieces)
        return any(least > self.too_many for least in accumulate(counts))

    def _replies(self, task: Task) -> list[list[Message]]:
        if self.needs == "prompt":
            return []
        replies = [task.response, task.rejected] if self.needs == "pair" else [task.response]
        return [as_messages(reply or "", "assistant") for reply in replies]


def _lengths(tasks: list[Task], counters: list[_TokenCounter]) -> list[tuple[float, ...] | Exception]:
    """For each task, its length by each counter, or what the template raised."""
    try:
        return list(zip(*(counter(tasks) for counter in counters)))
    except SapwoodError:
        raise
    except Exception as error:  # A template may raise anything.
        return [error] if len(tasks) == 1 else [found for task in tasks for found in _lengths([task], counters)]


def _hollow(value: str | list[dict[str, str]] | None) -> str | list[dict[str, str]] | None:
    return [{**message, "content": "x"} for message in value] if isinstance(value, list) else value and "x"
