"""An attempt's calls as a tree. The agent sends text, and this finds the sampled ids that it stands for."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sapwood.records import Message, Node, TokenTree
from sapwood.records.tree import graft
from sapwood.sampling.endpoint.asking import ChatAsk, encode_bounded, within_context
from sapwood.sampling.endpoint.http import ApiError

if TYPE_CHECKING:
    from sapwood.model.codec import Codec


@dataclass(frozen=True)
class _Resend:
    """How a conversation reads up to the end of one reply, when the agent sends it back unchanged."""

    text: str
    ending: str
    """The template's end token, which is the last of `text`."""
    node: Node


class History:
    def __init__(self, codec: "Codec", prompts: TokenTree) -> None:
        self.codec, self._prompts = codec, prompts
        self.leaves: dict[Node, None] = {}
        """The replies that no later one continues, oldest first."""
        self._resends: list[_Resend] = []
        self._end_texts = {codec.decode([token], special=True) for token in codec.end_tokens} - {""}

    def prompt(self, ask: ChatAsk) -> Node:
        """The node to sample after. It continues the longest conversation that `ask` repeats, or else branches."""
        text = ask.render(self.codec, _trimmed(ask.conversation())) + ask.opening(self.codec)
        repeated = (resend for resend in reversed(self._resends) if text.startswith(resend.text))
        if resend := max(repeated, key=lambda resend: len(resend.text), default=None):
            # The rest is encoded after its end token, as it would be in the whole text.
            rest = encode_bounded(resend.ending + text[len(resend.text) :], self.codec)
            wrote_ending = bool(resend.ending) and resend.node.tokens[-1] in self.codec.end_tokens
            context = resend.node.context() + rest[wrote_ending:]
        else:
            context = encode_bounded(text, self.codec)
        node = graft(within_context(context, self.codec), [resend.node] if resend else self.leaves, "tool")
        return node if node.parent else self._prompts.add_prompts([context])[0]

    def add(self, ask: ChatAsk, reply: Message, node: Node) -> None:
        """`reply` is the message that the agent got for the tokens that end in `node`."""
        for ancestor in node.path():
            self.leaves.pop(ancestor, None)
        self.leaves[node] = None
        with suppress(ApiError):  # If the template refuses the reply, it cannot come back either.
            text = ask.render(self.codec, _trimmed([*ask.conversation(), reply]), ask=False)
            # Some templates never show past reasoning. The model must then not see it in training either.
            shown = "".join(self.codec.literal(reply["content"]).split()) in "".join(text.split())
            body, ending = self._split_ending(text)
            if shown and (ending or reply["content"].strip()):
                self._resends.append(_Resend(body + ending, ending, node))

    def _split_ending(self, text: str) -> tuple[str, str]:
        """What comes before the end tokens that a template closes with, and the first of those."""
        body, ending = text.rstrip(), ""
        while end := next((end for end in self._end_texts if body.rstrip().endswith(end)), None):
            body, ending = body.rstrip().removesuffix(end), end
        return body, ending


def _trimmed(messages: list[Message]) -> list[Message]:
    """Agents often strip a reply before they send it back, which is no rewrite."""
    return [{**one, "content": one["content"].strip()} if one["role"] == "assistant" else one for one in messages]
