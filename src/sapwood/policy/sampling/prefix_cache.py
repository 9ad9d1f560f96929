"""Prompts as a tree in which what they share is held once, and the pages that hold it. It computes nothing."""

from dataclasses import dataclass, field
from itertools import count

from sapwood.policy.sampling.pages import Pages
from sapwood.policy.sampling.pool import State
from sapwood.records.images import cut_at
from sapwood.records.prefixes import Segment, Tokens, shared_length


@dataclass(eq=False)
class CachedSegment(Segment):
    branches: dict[int, "CachedSegment"] = field(default_factory=dict, repr=False)
    """By their first token."""
    pages: list[int] = field(default_factory=list)
    """Its part of a block table. Where it starts within a page, that page also has the tokens before it."""
    written: bool = False
    """Whether its pages hold its keys and values yet."""
    users: int = 0
    wanted_at: int = 0
    """When a reply that will be continued last ended here or below. With 0, it goes when its last user does."""


class PrefixCache:
    def __init__(self, pages: Pages, segment_tokens: int, most_states: int) -> None:
        self.pages, self.segment_tokens, self._most_states = pages, segment_tokens, most_states
        self.root = CachedSegment((), 0)
        self.states: dict[CachedSegment, State] = {}
        """For a model whose layers have state, that after a segment's last token. The oldest comes first."""
        self.computed_tokens = 0
        """Ever put through the model by a prefill."""
        self._idle_leaves: dict[CachedSegment, None] = {}
        self._clock = count(1)

    def acquire(self, prefix: Tokens, spare_pages: int | None) -> CachedSegment | None:
        """The last segment of `prefix`, which stays until it is released. New segments have pages, still unwritten.

        None if fewer than `spare_pages` would be left. Without that number, the limit does not count.
        """
        leaf = self._insert(prefix)
        path = path_to(leaf)
        for segment in path:
            segment.users += 1
            self._idle_leaves.pop(segment, None)
        new = {segment: len(self.pages.columns(segment.start, segment.stop)) for segment in path if not segment.pages}
        if not self.make_room(sum(new.values()) + (spare_pages or 0)) and spare_pages is not None:
            self.release(leaf)
            return None
        for segment, needed in new.items():
            segment.pages = self.pages.take(needed)
        return leaf

    def keep(self, context: Tokens, table: list[int], state: State) -> None:
        """Hold on to a finished row, by sharing the pages in its block table."""
        leaf, now = self._insert(context), next(self._clock)
        for segment in path_to(leaf):
            segment.wanted_at = now
            if not segment.pages:
                columns = self.pages.columns(segment.start, segment.stop)
                segment.pages, segment.written = self.pages.hold(table[columns.start : columns.stop]), True
        for segment in reversed(path_to(leaf)):
            self._share_first_page(segment)
        if state and leaf is not self.root:
            self.states[leaf] = state
            self.trim_states()
        self._settle(leaf)

    def release(self, leaf: CachedSegment) -> None:
        for segment in path_to(leaf):
            segment.users -= 1
        self._settle(leaf)

    def make_room(self, needed: int) -> bool:
        """Whether this many pages are free, once segments that no row uses have gone, the least recent first."""
        while self.pages.used + needed > self.pages.limit:
            if not self._idle_leaves:
                return False
            oldest = min(self._idle_leaves, key=lambda segment: segment.wanted_at)
            oldest.wanted_at = 0
            self._settle(oldest)
        return True

    def trim_states(self) -> None:
        """A segment that has lost its state is computed again if a row should branch from it."""
        while len(self.states) > self._most_states:
            del self.states[next(iter(self.states))]

    def block_table(self, leaf: CachedSegment) -> list[int]:
        table: list[int] = []
        for segment in path_to(leaf):
            table[segment.start // self.pages.size :] = segment.pages
        return table

    def _share_first_page(self, segment: CachedSegment) -> None:
        """If the parent ends within that page, its own last page has nothing that this one lacks."""
        if isinstance(parent := segment.parent, CachedSegment) and segment.start % self.pages.size:
            replaced, parent.pages[-1:] = parent.pages[-1:], self.pages.hold(segment.pages[:1])
            self.pages.release(replaced)

    def _settle(self, segment: CachedSegment) -> None:
        """Drop or mark as idle a segment that may have lost its last use, and so on upward."""
        while isinstance(parent := segment.parent, CachedSegment) and not segment.users and not segment.branches:
            self._idle_leaves.pop(segment, None)
            if segment.wanted_at:
                self._idle_leaves[segment] = None
                return
            del parent.branches[segment.tokens[0]]
            self.pages.release(segment.pages)
            self.states.pop(segment, None)
            segment = parent

    def _insert(self, tokens: Tokens) -> CachedSegment:
        segment = self.root
        while segment.stop < len(tokens):
            rest = tokens[segment.stop :]
            if (child := segment.branches.get(rest[0])) is None:
                child = CachedSegment(rest[: cut_at(rest, self.segment_tokens)], segment.stop, segment)
                self._idle_leaves.pop(segment, None)
            elif rest[: len(child.tokens)] != child.tokens:
                child = self._split(child, shared_length(child.tokens, rest))
            segment.branches[rest[0]] = child
            segment = child
        return segment

    def _split(self, lower: CachedSegment, at: int) -> CachedSegment:
        """Returns the new upper part. `lower` stays the lower part, because rows and branches point to it."""
        upper = CachedSegment(lower.tokens[:at], lower.start, lower.parent, branches={lower.tokens[at]: lower})
        upper.written, upper.users, upper.wanted_at = lower.written, lower.users, lower.wanted_at
        pages, columns = lower.pages, self.pages.columns(upper.start, upper.stop)
        upper.pages = self.pages.hold(pages[: len(columns)])
        lower.pages = self.pages.hold(pages[upper.stop // self.pages.size - columns.start :])
        self.pages.release(pages)
        lower.tokens, lower.start, lower.parent = lower.tokens[at:], upper.stop, upper
        return upper


def path_to(leaf: CachedSegment) -> list[CachedSegment]:
    return [segment for segment in (*leaf.ancestors(), leaf) if isinstance(segment, CachedSegment) and segment.tokens]
