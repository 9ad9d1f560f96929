"""Checking that every row renders through the chat template and fits the model's context."""

from collections.abc import Iterator

from sapwood.config.schema import Config
from sapwood.data import Needs, Split, TaskSet
from sapwood.errors import DataError
from sapwood.model.codec import Codec
from sapwood.records import Task
from sapwood.rollout.demonstrations import demonstration_groups
from sapwood.rollout.workflow import Workflow


def fit_to_context(
    tasks: TaskSet, split: Split, needs: Needs, config: Config, codec: Codec, workflow: Workflow
) -> tuple[TaskSet, list[str]]:
    """The rows within the user's own length limits, and a note on the others. A row is never cut."""
    sampled = needs == "prompt"
    key = "data.max_prompt_tokens" if sampled else "train.max_sequence_tokens"
    limit = config.data.max_prompt_tokens if sampled else config.train.max_sequence_tokens
    room = codec.context_length - (config.rollout.max_new_tokens if sampled else 0)
    if room < 1:
        raise DataError(
            f"rollout.max_new_tokens: the model's whole context is {codec.context_length} tokens. Lower it."
        )
    fix = f"{'Lower rollout.max_new_tokens, or set' if sampled else 'Set'} {key} to leave such rows out."

    problems, flags, first_left_out = [], [], None
    measure = _Measure(codec, min(limit or room, room), needs)
    for task in tasks:
        try:
            length = measure(workflow.prepare(task) if sampled else task)
        except Exception as error:  # A template may raise anything.
            problems.append(f"{task.origin}, prompt: the model's chat template refuses it: {error}")
            continue
        flags.append(limit is None or length <= limit)
        if not flags[-1]:
            first_left_out = first_left_out or task.origin
        elif not 0 < length <= room:
            problems.append(
                f"{task.origin}, prompt: has {length:,} tokens, and the context has room for 1 to {room:,}. {fix}"
            )
    if not problems and not any(flags):
        problems.append(f"{key}: every row of data.{split} has more than {limit} tokens. Raise it.")
    if problems:
        raise DataError(*problems)
    note = f"{flags.count(False):,} of {len(flags):,} rows of data.{split} are over {key} and left out, such as {first_left_out}."
    return tasks.keep(flags), [note] if first_left_out else []


class _Measure:
    """A row's length in tokens, or an upper bound where that is within `enough`: a token has at least one byte."""

    def __init__(self, codec: Codec, enough: int, needs: Needs) -> None:
        self.codec, self.enough, self.needs = codec, enough, needs
        self._overheads: dict[tuple[str, ...], int] = {}

    def __call__(self, task: Task) -> int:
        messages = [*task.messages, *self._replies(task)]
        # What a template adds to plain messages depends only on their roles, so each pattern is rendered once.
        plain = not task.tools and all(len(m) == 2 and isinstance(m["content"], str) and m["content"] for m in messages)
        pattern = (type(task.prompt).__name__, *(message["role"] for message in messages))
        size = sum(len(message["content"].encode()) for message in messages) if plain else 0
        if plain and pattern in self._overheads and size + self._overheads[pattern] <= self.enough:
            return size + self._overheads[pattern]
        if plain and pattern not in self._overheads:
            hollow = task.model_copy(
                update={field: _hollow(getattr(task, field)) for field in ("prompt", "response", "rejected")}
            )
            self._overheads[pattern] = self._exact(hollow) + 4 * len(messages)
        return self._exact(task)

    def _replies(self, task: Task) -> Iterator[dict[str, str]]:
        for reply in {"prompt": [], "response": [task.response], "pair": [task.response, task.rejected]}[self.needs]:
            yield from reply if isinstance(reply, list) else [{"role": "assistant", "content": reply or ""}]

    def _exact(self, task: Task) -> int:
        if self.needs == "prompt":
            return len(self.codec.encode(self.codec.prompt_text(task)))
        (group,) = demonstration_groups(self.codec, [task], [0], 0, paired=self.needs == "pair")
        return max(len(leaf.context()) for item in group.items for leaf in item.rollout.leaves)


def _hollow(value: str | list[dict[str, str]] | None) -> str | list[dict[str, str]] | None:
    return [{**message, "content": "x"} for message in value] if isinstance(value, list) else value and "x"
