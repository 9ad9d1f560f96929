"""The tree against flat rows through unmodified transformers."""

import functools
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flat
import tiny
from flat import TOLERANCE, compare, random_paths
from sapwood.policy.learn.micro_batches import plan_micro_batches
from sapwood.policy.learn.walk import LOGPROB, Path, TreeWalk
from sapwood.policy.model import flex, linear, llama, packing, scores, tiles
from sapwood.policy.model.attention import as_bias
from sapwood.policy.model.language_model import LanguageModel
from sapwood.records.prefixes import share_prefixes


@functools.cache
def twins(family):
    return LanguageModel(tiny.model(family)), tiny.model(family)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), budget=st.sampled_from([3, 8, 20, 1000]), tied=st.integers(1, 3))
def test_a_tree_equals_flat_rows_at_any_budget(family, seed, budget, tied):
    paths = random_paths(seed)
    units = [paths[start : start + tied] for start in range(0, len(paths), tied)]
    assert max(compare(*twins(family), units, budget, temperature=0.7)) < TOLERANCE


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_control_a_plain_causal_mask_fails(family, monkeypatch):
    model, plain = twins(family)
    assert model.flat_reason is None

    def one_causal_tile(segments, rows, options, device):
        order = torch.arange(sum(len(segment.tokens) for segment in segments))
        visible = torch.arange(len(order) + -len(order) % tiles.ROUND_QUERIES)[:, None] >= order
        return tiles.Tiling([tiles.Tile(slice(0, len(order)), order, as_bias(visible, options.dtype)[:, None])], [])

    monkeypatch.setattr(packing, "cut_tiles", one_causal_tile)
    assert min(compare(model, plain, [[path] for path in random_paths(1)], 1000)) > 100 * TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_segments_span_many_tiles_and_pieces(family, monkeypatch):
    monkeypatch.setitem(scores.PIECE, "cpu", 1)
    monkeypatch.setitem(scores.BLOCK, "cpu", 2000)
    assert max(compare(*twins(family), [[path] for path in random_paths(3, longest=300)], 400)) < TOLERANCE


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_fused_kernels_blocks_give_the_same(family, monkeypatch):
    monkeypatch.setattr(packing, "FUSED_ON", ("cpu",))
    monkeypatch.setattr(flex, "_compiled", lambda: flat.block_attention)
    assert max(compare(*twins(family), [[path] for path in random_paths(3, longest=300)], 400)) < TOLERANCE


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, TOLERANCE), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("family", llama.FAMILIES)
def test_short_layers_equal_the_models_own(family, dtype, tolerance):
    model, plain = LanguageModel(tiny.with_random_vectors(family).to(dtype)), tiny.with_random_vectors(family)
    assert model.has_short_layers and model.flat_reason is None
    assert max(compare(model, plain, [[path] for path in random_paths(5, longest=40)], 20)) < tolerance


@pytest.mark.parametrize(("room", "runs_twice"), [(0, 100), (70, 60), (1000, 0)])
def test_a_long_prompt_is_run_again_only_where_memory_is_short(room, runs_twice):
    model, sizes = twins("llama")[0], []
    units = [[Path((*range(100), reply, *range(15)), range(100, 116))] for reply in range(4)]
    walk = TreeWalk(model, units, 20, room=room)
    with model.body.register_forward_pre_hook(
        lambda *given: sizes.append(given[2].get("tree_layout")), with_kwargs=True
    ):
        for ready in walk.run():
            sum(walk.scores[walk.rows[index], LOGPROB].sum() for index in ready).backward()
    model.network.zero_grad()
    assert sum(pack.size for pack in sizes if pack) == walk.tokens + runs_twice


@pytest.mark.parametrize("tied", [False, True])
def test_the_embeddings_and_the_head_add_to_a_gradient_that_is_there(tied):
    """Token 5 is padding, whose embedding learns nothing."""
    model, plain = (tiny.model(tie_word_embeddings=tied, pad_token_id=5) for _ in range(2))
    for network in (model, plain):
        for parameter in network.parameters():
            parameter.grad = torch.full_like(parameter, 1e-3)
    assert max(compare(LanguageModel(model), plain, [[path] for path in random_paths(5)], 20)) < TOLERANCE


def held_bytes(model, length, budget, room):
    """The most bytes of tensors that are alive while one row is trained."""
    walk = TreeWalk(
        model, [[Path(tuple(at % 200 for at in range(length + 1)), range(length - 8, length))]], budget, room=room
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in walk.run():
            walk.scores[:, LOGPROB].sum().backward()
    model.network.zero_grad()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def test_a_long_row_takes_memory_for_its_keys_and_values_and_little_more():
    model = LanguageModel(tiny.model(intermediate_size=512, num_hidden_layers=4))
    short, long = (held_bytes(model, length, 512, room=0) for length in (2048, 3072))
    assert long - short < 1024 * 6 * model.bytes_per_token
    # With room for all its activations, those of a waiting token are 2 x 512 + 5 x 32 numbers a layer.
    short, long = (held_bytes(model, length, 512, room=10**6) for length in (2048, 3072))
    assert long - short < 1024 * (4 * 4 * (2 * 512 + 5 * 32) + 6 * model.bytes_per_token)


def test_a_long_flat_row_takes_memory_for_one_layer_at_a_time():
    model = LanguageModel(tiny.model(intermediate_size=512, num_hidden_layers=8))
    model.flat_reason = "a test says so"
    assert held_bytes(model, 2048, 512, room=0) < 0.3 * held_bytes(model, 2048, 512, room=10**6)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_flat_rows_over_the_budget_give_the_same(family):
    model = LanguageModel(tiny.model(family))
    model.flat_reason = "a test says so"
    assert max(compare(model, twins(family)[1], [[path] for path in random_paths(3)], 3)) < TOLERANCE


def test_onednn_layers_agree(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(linear, "TRAINS_ON_ONEDNN", True)
    model = LanguageModel(tiny.model("qwen2"))
    assert max(compare(model, tiny.model("qwen2"), [[path] for path in random_paths(5)], 20)) < TOLERANCE


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_tree_equals_flat_rows_on_a_gpu(family):
    model, plain = LanguageModel(tiny.model(family).cuda()), tiny.model(family).cuda()
    assert model.flat_reason is None
    for budget in (100, 400, 2000):
        assert max(compare(model, plain, [[path] for path in random_paths(3, longest=300)], budget)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "unknown kind"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "position encoding"),
        ("bloom", {}, "cannot be replaced"),
    ],
)
def test_a_model_unfit_for_trees_says_why_and_is_still_exact(family, changes, reason):
    model = LanguageModel(tiny.model(family, **changes))
    assert reason in model.flat_reason
    assert max(compare(model, tiny.model(family, **changes), [[path] for path in random_paths(7)], 20)) < TOLERANCE


def test_flat_rows_of_unequal_lengths_share_a_forward_pass():
    model, shapes = LanguageModel(tiny.model("bloom")), []
    units = [[Path(tuple(range(length + 1)), [length])] for length in (30, 9, 50, 10, 28, 8)]
    with model.body.register_forward_hook(lambda *given: shapes.append(given[2][0].shape[:2])):
        TreeWalk(model, units, 64).score()
    assert [shape for shape in shapes if shape[1] != 32] == [(3, 10), (2, 30), (1, 50)]


def test_each_shared_token_is_computed_once():
    trunk = tuple(range(100))
    units = [
        [Path((*trunk, 200 + prompt, 1, reply, 2, 3), range(102, 105))] for prompt in range(3) for reply in range(4)
    ]
    assert TreeWalk(twins("llama")[0], units, 16).tokens == 100 + 3 * 2 + 12 * 2


@given(seed=st.integers(0, 2**32), budget=st.integers(1, 40))
def test_passes_keep_to_the_budget_and_follow_their_ancestors(seed, budget):
    root, seen = share_prefixes([path.tokens for path in random_paths(seed)], budget), []
    for segments in plan_micro_batches(root, budget):
        assert sum(len(segment.tokens) for segment in segments) <= budget
        for segment in segments:
            assert set(segment.ancestors()) <= set(seen)
            seen.append(segment)
    assert len(seen) == len(set(seen)) == len(list(root.walk())) - 1


def test_logits_of_a_large_vocabulary_come_in_pieces():
    model = LanguageModel(tiny.model(vocab_size=150_000, hidden_size=8, num_hidden_layers=1))
    sizes = []
    model.network.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.nbytes))
    walk = TreeWalk(model, [[Path((reply, *range(1024)), range(1, 1025))] for reply in range(8)], 8192)
    assert walk.score()[:, LOGPROB].isfinite().all()
    assert sum(sizes) > 4.9e9
    assert max(sizes) < 3e8
