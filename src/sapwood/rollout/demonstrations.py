"""Replies that come from a dataset (SFT and DPO), put on the tree as if the policy had sampled them."""

from collections.abc import Iterable, Sequence
from os.path import commonprefix

from sapwood.model.codec import Codec
from sapwood.records import Group, Ids, Item, Message, Node, Rollout, Task, Tokens, TokenTree
from sapwood.records.tree import graft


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


def _rollout(codec: Codec, task: Task, prompt: Node, reply: str | list[Message]) -> Rollout:
    turns = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    text = "\n".join(turn.get("content") or "" for turn in turns if turn["role"] == "assistant")
    if not codec.is_chat(task):
        leaf = Node(prompt, _through_end_token(codec, codec.encode(text)), "policy")
        return Rollout(leaf=leaf, response=text, finish_reason="stop")

    leaves: list[Node] = []
    messages = [*task.messages, *turns]
    for index in range(len(task.messages), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        asked, answered = (
            codec.render(messages[:index], task.tools),
            codec.render(messages[: index + 1], task.tools, False),
        )
        # A template may write a finished turn differently from the start of a new one.
        context = commonprefix([asked, answered])
        parent = graft(codec.encode(context), [prompt, *leaves], "prompt")
        leaves = [leaf for leaf in leaves if leaf not in parent.path()]
        leaves.append(Node(parent, _through_end_token(codec, codec.encode(answered[len(context) :])), "policy"))
    return Rollout(leaf=leaves[-1], side_leaves=leaves[:-1], response=text, finish_reason="stop")


def _through_end_token(codec: Codec, tokens: Tokens) -> Tokens:
    """What the policy would have sampled: it ends on an end token, and not on the newline a template adds."""
    for length in range(len(tokens), max(len(tokens) - 3, 0), -1):
        if tokens[length - 1] in codec.end_tokens:
            return tokens[:length]
    return (*tokens, codec.tokenizer.eos_token_id)
