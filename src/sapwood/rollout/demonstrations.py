"""Replies that come from a dataset (SFT and DPO), put on the tree as if the policy had sampled them."""

import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix

from sapwood.errors import ConfigError
from sapwood.model.codec import END_THINK, THINK, Codec
from sapwood.records import Group, Ids, Item, Message, Node, Rollout, Task, Tokens, TokenTree
from sapwood.records.prefixes import shared_length
from sapwood.records.tree import graft

PLACEHOLDER = "\ue000"


def demonstration_groups(
    codec: Codec, tasks: Sequence[Task], ids: Iterable[int], step: int, paired: bool
) -> list[Group]:
    """One item for each task's response and, if `paired`, a second for its rejected one."""
    prompts = TokenTree().add_prompts(codec.encode_all([codec.prompt_text(task, prefixed=False) for task in tasks]))
    groups = []
    for number, task, prompt in zip(ids, tasks, prompts):
        items = [
            Item(
                uid=Ids(env="demonstration", root_id=number, action_id=number, observation_id=index),
                data=task,
                rollout=_rollout(codec, task, prompt, reply or ""),
            )
            for index, reply in enumerate([task.response, task.rejected] if paired else [task.response])
        ]
        groups.append(Group(id=number, task=task, prompt=prompt, items=items, state="consumed", step=step, use_count=1))
    return groups


def turns_of(reply: str | list[Message]) -> list[Message]:
    return [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply


def _rollout(codec: Codec, task: Task, prompt: Node, reply: str | list[Message]) -> Rollout:
    turns = turns_of(reply)
    messages, is_chat = [*task.messages, *turns], codec.is_chat(task) or len(turns) > 1
    leaves: list[Node] = []
    said = []
    for index in range(len(task.messages), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        said.append(content := messages[index].get("content") or "")
        if is_chat:
            content = codec.literal(content)
            asked, answered = _turn_texts(codec, task, messages[:index], codec.literal(messages[index]))
        else:
            asked = codec.prompt_text(task, prefixed=False)
            answered = asked + content
        context, tokens = _split(codec, asked, answered)
        parent = graft(context, [prompt, *leaves], "prompt")
        ancestors = set(parent.path())
        leaves = [leaf for leaf in leaves if leaf not in ancestors]
        leaves.append(Node(parent, _through_end_token(codec, tokens, content), "policy"))
    return Rollout(leaf=leaves[-1], side_leaves=leaves[:-1], response="\n".join(said), finish_reason="stop")


def _turn_texts(codec: Codec, task: Task, history: list[Message], turn: Message) -> tuple[str, str]:
    """What the policy is given for this turn, and the same with the turn written after it."""
    asked, answered = codec.render(history, task.tools), codec.render([*history, turn], task.tools, ask=False)
    head = asked if answered.startswith(asked) else _shared_start(asked, answered)
    if head != asked and not head.startswith(codec.render(history, task.tools, ask=False)):
        # The template writes the history differently once the turn is there, so only the turn is taken from it.
        marked = codec.render([*history, {"role": "assistant", "content": PLACEHOLDER}], task.tools, ask=False)
        head, answered = asked, asked + answered.removeprefix(_shared_start(marked, answered))
    thought, reply = "".join((turn.get("content") or "").rpartition(END_THINK)[:2]), answered[len(head) :]
    if thought and END_THINK not in reply:  # The template strips reasoning even from the last turn.
        answered = (head if THINK in thought else asked) + thought + reply
    return asked if answered.startswith(asked) else head, answered


def _shared_start(first: str, second: str) -> str:
    """It does not end inside a tag, which may be one token."""
    return re.sub(r"<[^<>\s]*\Z", "", commonprefix([first, second]))  # noqa: RUF071


def _split(codec: Codec, asked: str, answered: str) -> tuple[Tokens, Tokens]:
    """The context's tokens and the reply's. They are encoded together, since a tokenizer may put a space first."""
    context, whole = codec.encode_all([asked, answered])
    shared = shared_length(context, whole)
    if shared < len(context):  # A token spans the boundary, which no sampled one could.
        apart = codec.encode(answered[len(asked) :])
        if not shared or codec.decode(context + apart, special=True) == codec.decode(whole, special=True):
            return context, apart
    return whole[:shared], whole[shared:]


def _through_end_token(codec: Codec, tokens: Tokens, content: str) -> Tokens:
    """What the policy would have sampled: it stops at the template's end token, whatever the template adds after."""
    ends = [place for place, token in enumerate(tokens) if token in codec.end_tokens]
    if ends and ends != [len(tokens) - 1]:
        quoted = sum(token in codec.end_tokens for token in codec.encode(content))
        ends = ends[quoted:] or [place for place in ends if place == len(tokens) - 1]
    if ends:
        return tokens[: ends[0] + 1]
    if (end := codec.tokenizer.eos_token_id) is None:
        raise ConfigError("model: its tokenizer has no end token, so a reply could not end. Set its eos_token.")
    return (*tokens, end)
