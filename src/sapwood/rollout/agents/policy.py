"""The model's side of an episode. What it sampled stays as sampled, and only what follows is tokenised."""

import re
import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from sapwood.errors import RunError
from sapwood.model.tool_calls import parse_reply
from sapwood.records import Item, Message, Node, Task, Tokens
from sapwood.records.tree import graft
from sapwood.rollout.stage import Stage

if TYPE_CHECKING:
    from sapwood.model.codec import Codec

_CUT = secrets.token_hex(12)
"""Where text is tokenised in two parts. Templates pass letters and digits through as they are."""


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
        text = codec.prompt_text(with_observation(task, _guarded(observation, codec)))
        return graft(_encode(text, codec), [stage.group.prompt], "prompt")

    async def reply(self, item: Item, stage: Stage, max_tokens: int, last: bool) -> Said:
        def keep(node: Node) -> None:
            item.rollout.leaf, item.rollout.finish_reason = node, "paused"

        codec, prefix = stage.codec, stage.config.data.reply_prefix
        sampling = replace(stage.sampling, max_new_tokens=max_tokens)
        reply = await stage.reply(item.rollout.leaf or stage.group.prompt, stage.seed(item), sampling, not last, keep)
        text = prefix + codec.reply_text(reply.tokens, sampling.stop, special=bool(item.data.tools))
        message = parse_reply(text, codec) if item.data.tools else {"role": "assistant", "content": text}
        return Said(reply.node, message, len(reply.tokens), reply.finish_reason == "length")

    def after(self, said: Said, results: list[Message], stage: Stage) -> Node | None:
        codec = stage.codec
        ended = said.node.tokens[-1] in codec.end_tokens
        text = continuation(codec, stage.group.task, said.message, results, ended) + stage.config.data.reply_prefix
        node = Node(said.node, _encode(text, codec), "tool")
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
        function = {"name": _guarded(calls[0]["function"]["name"], codec), "arguments": {}}
        answer |= {"content": "", "tool_calls": [{"id": calls[0]["id"], "type": "function", "function": function}]}
    guarded = [
        result | {key: _guarded(result[key], codec) for key in ("content", "name") if key in result}
        for result in results
    ]
    end_token = re.compile("|".join(re.escape(codec.decode([end], special=True)) for end in codec.end_tokens))
    text = codec.render([question, answer, *guarded], task.tools)
    ends = list(end_token.finditer(text))[len(end_token.findall(codec.render([question], task.tools))) :]
    if not ends:
        raise RunError("model: its chat template does not close a reply with an end token, so no turn can follow one.")
    return text[ends[0].end() if ended else ends[0].start() :]


def _guarded(text: str, codec: "Codec") -> str:
    """With a cut inside whatever spells a control token, which then stays ordinary text."""
    spelt = [
        token for token in codec.tokenizer.added_tokens_encoder if token in text and len(token.strip("▁ \t\n")) > 1
    ]
    if not spelt:
        return text
    return re.sub(f"(?={'|'.join(map(re.escape, spelt))}).", lambda first: first[0] + _CUT, text, flags=re.DOTALL)


def _encode(text: str, codec: "Codec") -> Tokens:
    return tuple(token for part in codec.encode_all(text.split(_CUT)) for token in part)
