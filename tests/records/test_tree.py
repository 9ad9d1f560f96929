import gc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from sapwood.records import Ids, Item, Node, Origin, Rollout, Task, TokenTree
from sapwood.records.prefixes import share_prefixes
from sapwood.records.tree import graft

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple), min_size=1, max_size=8)


@given(sequences, st.none() | st.integers(1, 4))
def test_every_distinct_prefix_is_held_once(rows, longest):
    segments = list(share_prefixes(rows, longest).walk())
    assert sum(len(s.tokens) for s in segments) == len({row[:n] for row in rows for n in range(1, len(row) + 1)})
    assert max(len(s.tokens) for s in segments) <= (longest or 8)
    rebuilt = {end: sum((a.tokens for a in s.ancestors()), ()) + s.tokens for s in segments for end in s.ends}
    assert rebuilt == dict(enumerate(rows))


@given(sequences)
def test_prompts_come_back_whole(rows):
    assert [node.context() for node in TokenTree().add_prompts(rows)] == rows


def test_a_trunk_is_shared_between_batches_and_freed_with_them():
    tree = TokenTree()
    first, second = tree.add_prompts([(1, 2, 3), (1, 2, 4)]), tree.add_prompts([(1, 2, 5), (1, 2, 6)])
    assert first[0].parent is second[1].parent
    del first, second
    gc.collect()
    assert not tree._prompts


def test_grafting_continues_the_deepest_node_that_matches():
    prompt = Node(None, (1, 2), "prompt")
    reply = Node(prompt, (3, 4), "policy")
    assert graft((1, 2, 3, 4), [reply], "tool") is reply
    assert graft((1, 2, 3, 4, 5), [reply], "tool").parent is reply
    rewritten = graft((1, 2, 3, 9), [reply], "tool")
    assert (rewritten.parent, rewritten.tokens) == (prompt, (3, 9))
    assert graft((7,), [reply], "prompt").parent is None


def test_an_item_views_the_tree():
    first = Node(Node(None, (1,), "prompt"), (2, 3), "policy", (-0.5, -1.0), 0)
    leaf = Node(Node(first, (4,), "tool"), (5,), "policy", (-2.0,), 1)
    rollout = Item(data=Task(origin=Origin("rows", 1), prompt="?"), rollout=Rollout(leaf=leaf)).rollout
    assert rollout.leaf is leaf
    assert (rollout.response_ids, rollout.logprobs, rollout.num_return_tokens) == ([2, 3, 5], [-0.5, -1.0, -2.0], 3)


def test_parts_refuse_unknown_fields():
    with pytest.raises(ValidationError):
        Ids(root=3)
