"""The token tree. A node never changes once it is made, so it is stored once and shared freely."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal
from weakref import WeakValueDictionary

from sapwood.records.prefixes import Segment, Tokens, share_prefixes

Author = Literal["prompt", "policy", "tool"]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    """A run of tokens with one author. Only the policy's are trained.

    A reply that was paused is a chain of policy nodes, one for each weight version that sampled
    it. A reply from a dataset (SFT, DPO) is a policy node with no logprobs and no version.
    """

    parent: "Node | None" = field(repr=False)
    tokens: Tokens
    author: Author
    logprobs: tuple[float, ...] = ()
    version: int | None = None
    id: int | None = None
    """Given by the store when it writes the node."""

    def path(self) -> list["Node"]:
        """The nodes from the root down to this one."""
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes[::-1]

    def context(self) -> Tokens:
        """Every token from the root to the end of this node."""
        return tuple(chain.from_iterable(node.tokens for node in self.path()))


def graft(context: Tokens, leaves: Iterable[Node], author: Author) -> Node:
    """A node that ends `context`, hung on the deepest node above `leaves` whose own context begins it."""
    best, matched = None, 0
    for leaf in leaves:
        start = 0
        for node in leaf.path():
            if context[start : start + len(node.tokens)] != node.tokens:
                break
            start += len(node.tokens)
            if start > matched:
                best, matched = node, start
    return best if best and matched == len(context) else Node(best, context[matched:], author)


class TokenTree:
    """Adds prompts so that what they share becomes one node. It keeps a node only while others use it."""

    def __init__(self) -> None:
        self._prompts: WeakValueDictionary[tuple[Node | None, Tokens], Node] = WeakValueDictionary()

    def add_prompts(self, prompts: Sequence[Tokens]) -> list[Node]:
        """The last node of each prompt."""
        nodes: dict[Segment | None, Node] = {}
        leaves: dict[int, Node] = {}
        for trunk in share_prefixes(prompts).children:
            for segment in trunk.walk():
                parent = nodes.get(segment.parent)
                node = self._prompts.setdefault((parent, segment.tokens), Node(parent, segment.tokens, "prompt"))
                nodes[segment] = node
                leaves.update(dict.fromkeys(segment.ends, node))
        return [leaves[index] for index in range(len(prompts))]
