"""Checking that every row renders through the chat template and fits the model's context."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from sapwood.config.schema import Config
from sapwood.data import Needs, Split, TaskSet
from sapwood.errors import DataError, SapwoodError
from sapwood.model.codec import Codec
from sapwood.records import Message, Origin, Task
from sapwood.rollout.demonstrations import demonstration_groups, turns_of
from sapwood.rollout.workflow import Workflow


def fit_to_context(
    tasks: TaskSet, split: Split, needs: Needs, config: Config, codec: Codec, workflow: Workflow
) -> tuple[TaskSet, list[str]]:
    """The rows within the user's own length limits, and a note on the others. A row is never cut."""
    prompt_limit = _Limit("data.max_prompt_tokens", config.data.max_prompt_tokens, "prompt")
    if needs == "prompt":
        room = codec.context_length - config.rollout.max_new_tokens
        limits, field, fix = [prompt_limit], "prompt", "Lower rollout.max_new_tokens, or set"
    else:
        room = codec.context_length
        limits, field, fix = (
            [_Limit("train.max_sequence_tokens", config.train.max_sequence_tokens, needs)],
            needs,
            "Set",
        )
        limits[:0] = [prompt_limit] if prompt_limit.tokens else []
    if room < 1:
        raise DataError(
            f"rollout.max_new_tokens: the model's whole context is {codec.context_length} tokens. Lower it."
        )

    problems, flags = [], []
    left_out: dict[_Limit, list[Origin]] = defaultdict(list)
    measures = {limit: _Measure(codec, min(limit.tokens or room, room), limit.needs) for limit in limits}
    for task in map(workflow.prepare, tasks):
        try:
            lengths = {limit: measure(task) for limit, measure in measures.items()}
        except SapwoodError:
            raise
        except Exception as error:  # A template may raise anything.
            problems.append(f"{task.origin}, {field}: the model's chat template refuses it: {error}")
            continue
        exceeded = next((limit for limit in limits if limit.tokens and lengths[limit] > limit.tokens), None)
        flags.append(exceeded is None)
        if exceeded:
            left_out[exceeded].append(task.origin)
        elif not 0 < (length := lengths[limits[-1]]) <= room:
            problems.append(
                f"{task.origin}, {field}: has {length:,} tokens, and the context has room for 1 to {room:,}. "
                f"{fix} {limits[-1].key} to leave such rows out."
            )
    if not problems and not any(flags):
        share = "every row of data.{} has" if len(left_out) == 1 else "no row of data.{} is left, and some have"
        problems += [f"{one.key}: {share.format(split)} more than {one.tokens} tokens. Raise it." for one in left_out]
    if problems:
        raise DataError(*problems)
    notes = [
        f"{len(rows):,} of {len(flags):,} rows of data.{split} are over {limit.key} and left out, such as {rows[0]}."
        for limit, rows in left_out.items()
    ]
    return tasks.keep(flags), notes


class _Limit(NamedTuple):
    key: str
    tokens: int | None
    needs: Needs
    """The part of a row that it applies to."""


class _Measure:
    """A row's length in tokens, or an upper bound where that is within `enough`: a token has at least one byte."""

    def __init__(self, codec: Codec, enough: int, needs: Needs) -> None:
        self.codec, self.enough, self.needs = codec, enough, needs
        self._overheads: dict[tuple[str, ...], int] = {}
        self._may_refuse = "raise_exception" in str(codec.tokenizer.chat_template)

    def __call__(self, task: Task) -> int:
        messages = [*task.messages, *chain.from_iterable(self._replies(task))]
        # What a template adds to plain messages depends only on their roles, so each pattern is rendered once.
        plain = not task.tools and all(len(m) == 2 and isinstance(m["content"], str) and m["content"] for m in messages)
        pattern = (type(task.prompt).__name__, *(message["role"] for message in messages))
        size = sum(len(message["content"].encode()) for message in messages) if plain else 0
        if plain and pattern in self._overheads and size + self._overheads[pattern] <= self.enough:
            if self._may_refuse and self.codec.is_chat(task):
                for reply in self._replies(task) or [[]]:
                    self.codec.render([*task.messages, *reply], ask=not reply)
            return size + self._overheads[pattern]
        if plain and pattern not in self._overheads:
            hollow = task.model_copy(
                update={field: _hollow(getattr(task, field)) for field in ("prompt", "response", "rejected")}
            )
            self._overheads[pattern] = self._exact(hollow) + 4 * len(messages)
        return self._exact(task)

    def _replies(self, task: Task) -> list[list[Message]]:
        replies = {"prompt": [], "response": [task.response], "pair": [task.response, task.rejected]}[self.needs]
        return [turns_of(reply or "") for reply in replies]

    def _exact(self, task: Task) -> int:
        if self.needs == "prompt":
            return len(self.codec.encode(self.codec.prompt_text(task)))
        (group,) = demonstration_groups(self.codec, [task], [0], 0, paired=self.needs == "pair")
        return max(len(leaf.context()) for item in group.items for leaf in item.rollout.leaves)


def _hollow(value: str | list[dict[str, str]] | None) -> str | list[dict[str, str]] | None:
    return [{**message, "content": "x"} for message in value] if isinstance(value, list) else value and "x"
