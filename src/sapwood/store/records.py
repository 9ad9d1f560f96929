"""What the store tells about the past."""

from typing import NamedTuple

from sapwood.records import Item, Origin


class Event(NamedTuple):
    time: float
    """Seconds since the epoch."""
    observation: int | None
    """The reply that it happened to, or None for the whole group."""
    state: str
    """A group's new state, or `attempt failed`, `left out` or `removed` for a reply."""
    reason: str | None


class LeftOut(NamedTuple):
    group: int
    observation: int | None
    """None for a group that ended with no reply."""
    origin: Origin
    reason: str


class Trace(NamedTuple):
    item: Item
    """The sample, with its task, tokens and scores."""
    origin: Origin
    versions: list[int]
    """The weight versions that sampled it, in order."""
    steps: list[int]
    """The steps whose batches held its group."""
    left_out: str | None
    events: list[Event]
