import threading

import numpy as np
import pytest

from sapwood.control.buffer import FragmentBuffer, prefetched, shuffled
from sapwood.control.fragments import Fragment, FragmentData, FragmentIndex, FragmentMetadata, StepRecord
from sapwood.store.rules import ReuseRules


def fragment(number, version=0, session="ours"):
    steps = StepRecord({"pixels": np.full(100, number, np.uint8)}, *[None] * 10)
    return Fragment(FragmentIndex("a", number), FragmentMetadata(session, version), None, steps, 0.0)


def numbers(fragments):
    return [one.index.number for one in fragments]


@pytest.fixture
def filled(tmp_path):
    def build(fragments, max_staleness=9, max_reuse=9, capacity=9, memory=1e9):
        buffer = FragmentBuffer(tmp_path / "spill", "ours", ReuseRules(max_staleness, max_reuse), capacity, memory)
        for one in fragments:
            buffer.add(one)
        return buffer

    return build


def test_a_stale_fragment_goes_even_from_behind_a_fresh_one(filled):
    buffer = filled([fragment(0, version=5), fragment(1, version=2), fragment(2, version=3)], max_staleness=2)
    assert numbers(buffer.take(5)) == [0, 2]


def test_a_fragment_is_served_max_reuse_times(filled):
    buffer = filled([fragment(0)], max_reuse=2)
    assert [numbers(buffer.take(0)) for _ in range(3)] == [[0], [0], []]


def test_the_oldest_goes_at_capacity_and_another_session_never_enters(filled):
    buffer = filled([*map(fragment, range(3)), fragment(3, session="theirs")], capacity=2)
    assert numbers(buffer.take(0)) == [1, 2]


def test_what_does_not_fit_waits_on_disk_until_it_is_dropped(filled):
    buffer = filled(map(fragment, range(5)), max_reuse=1, memory=250)
    taken = buffer.take(0)
    assert [bool(one.steps.observation) for one in taken] == [True, True, False, False, False]
    assert [buffer.load(one).steps.observation["pixels"].tolist() for one in taken] == [[n] * 100 for n in range(5)]
    buffer.evict(0)
    assert (buffer.in_memory, buffer.on_disk, list(buffer.folder.iterdir())) == (0, 0, [])


def test_batches_hold_each_item_once_and_the_last_is_short():
    batches = list(shuffled(10, 4, np.random.default_rng(0)))
    items = [item for batch in batches for item in batch]
    assert [len(batch) for batch in batches] == [4, 4, 2] and sorted(items) == list(range(10)) != items


def test_prefetching_loads_ahead_but_only_so_far():
    loaded = [threading.Event() for _ in range(6)]
    batches = prefetched(lambda n: loaded[n].set() or n, range(6), ahead=2)
    assert next(batches) == 0 and loaded[2].wait(120) and not loaded[3].is_set()
    assert list(batches) == [1, 2, 3, 4, 5]


def test_fragment_data_is_stacked_in_the_order_of_the_fragments():
    data = FragmentData({fragment(n).index: {"advantage": np.full(2, n)} for n in range(3)})
    assert data.batch([fragment(2), fragment(0)])["advantage"].tolist() == [[2, 2], [0, 0]]
