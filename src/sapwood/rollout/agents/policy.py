"""The model's side of an episode. What it sampled stays as sampled, and only what follows is tokenised."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from sapwood.errors import RunError
from sapwood.model.tool_calls import parse_reply
from sapwood.records import Item, Message, Node, Task
from sapwood.records.tree import graft
from sapwood.rollout.stage import Stage

if TYPE_CHECKING:
    from sapwood.model.codec import Codec


class Said(NamedTuple):
    node: Node
    message: Message
    tokens: int
    cut_off: bool


class Policy(Protocol):
    def start(self, stage: Stage, observation: str) -> Node:
        """The prompt, with an environment's first observation."""

    async def reply(self, item: Item, stage: Stage, max_tokens: int, last: bool) -> Said: ...

    def after(self, said: Said, results: list[Message], stage: Stage) -> Node | None:
        """Where the next reply starts, or None if the context is full."""


class SampledPolicy:
    def start(self, stage: Stage, observation: str) -> Node:
        codec, task = stage.codec, stage.group.task
        text = codec.prompt_text(with_observation(task, codec.literal(observation)))
        return graft(codec.encode(text), [stage.group.prompt], "prompt")

    async def reply(self, item: Item, stage: Stage, max_tokens: int, last: bool) -> Said:
        codec, prefix, sampling = stage.codec, stage.config.data.reply_prefix, stage.sampling
        reply = await stage.next_reply(item, replace(sampling, max_new_tokens=max_tokens), will_continue=not last)
        text = prefix + codec.reply_text(reply.tokens, sampling.stop, special=bool(item.data.tools))
        message = parse_reply(text, codec) if item.data.tools else {"role": "assistant", "content": text}
        return Said(reply.node, message, len(reply.tokens), reply.finish_reason == "length")

    def after(self, said: Said, results: list[Message], stage: Stage) -> Node | None:
        codec = stage.codec
        ended = said.node.tokens[-1] in codec.end_tokens
        text = continuation(codec, stage.group.task, said.message, results, ended) + stage.config.data.reply_prefix
        node = Node(said.node, codec.encode(text), "tool")
        return node if sum(len(above.tokens) for above in node.path()) < codec.context_length else None


def with_observation(task: Task, observation: str) -> Task:
    """It joins the last message, since some templates refuse two in a row from the user."""
    if isinstance(task.prompt, str):
        return task.model_copy(update={"prompt": f"{task.prompt}\n\n{observation}"})
    *earlier, last = task.prompt
    if last["role"] != "user":
        return task.model_copy(update={"prompt": [*task.prompt, {"role": "user", "content": observation}]})
    return task.model_copy(update={"prompt": [*earlier, {**last, "content": f"{last['content']}\n\n{observation}"}]})


def continuation(codec: "Codec", task: Task, reply: Message, results: list[Message], ended: bool) -> str:
    """What the template writes between this reply and the next: its own glue, and the results.

    It is read from a one-turn stand-in for the conversation. So its cost does not grow with the episode,
    and it holds for templates that rewrite earlier turns.
    """
    question: Message = {"role": "user", "content": "?"}
    answer: Message = {"role": "assistant", "content": "."}
    if calls := reply.get("tool_calls"):  # Some templates refuse more than one.
        function = {"name": calls[0]["function"]["name"], "arguments": {}}
        answer |= {"content": "", "tool_calls": [{"id": calls[0]["id"], "type": "function", "function": function}]}
    end_token = re.compile("|".join(re.escape(codec.decode([end], special=True)) for end in codec.end_tokens))
    text = codec.render([question, answer, *results], task.tools)
    ends = list(end_token.finditer(text))[len(end_token.findall(codec.render([question], task.tools))) :]
    if not ends:
        raise RunError("model: its chat template does not close a reply with an end token, so no turn can follow one.")
    return text[ends[0].end() if ended else ends[0].start() :]
