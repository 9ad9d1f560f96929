"""The paged pool: what is shared, what is kept, and what happens when memory is short."""

import random
import weakref

import psutil
import pytest
from engines import assert_logprobs_are_the_models, branching_requests, engine_for, generate, twins

from sapwood.policy.sampling import pool, tree_batch
from sapwood.policy.sampling.request import Request, Sampling
from sapwood.policy.sampling.row import Row


def test_prefixes_are_computed_once_at_every_depth():
    trunk, engine = tuple(range(50)), engine_for()
    prompts = [(*trunk, branch, 1, 2, twig, 3, 4) for branch in (60, 61) for twig in (70, 71, 72)]
    generate(engine, [Request(prompt, Sampling(2), seed) for prompt in prompts for seed in range(4)])
    assert engine.batch.cache.computed_tokens == 50 + 2 * 3 + 6 * 2


def test_a_later_turn_reuses_the_keys_of_its_reply():
    engine, prompt = engine_for(ends=()), tuple(range(30))
    first = generate(engine, [Request(prompt, Sampling(10), seed, will_continue=True) for seed in (1, 1, 2)])
    before = engine.batch.cache.computed_tokens
    second = [Request((*prompt, *generation.tokens, 5, 6, 7), Sampling(5), 3) for generation in first]
    assert_logprobs_are_the_models(twins()[1], second, generate(engine, second))
    assert engine.batch.cache.computed_tokens - before == 2 * 3


def test_a_kept_conversation_holds_each_of_its_pages_once():
    engine, context = engine_for(ends=()), tuple(range(30))
    for turn in range(5):
        (reply,) = generate(engine, [Request(context, Sampling(10), turn, will_continue=True)])
        context = (*context, *reply.tokens)
        assert engine.batch.pages.used == len(engine.batch.pages.columns(0, len(context) - 1))
        context += (5, 6, 7)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_large_pool_moves_once_and_takes_memory_only_as_it_is_used(family, monkeypatch):
    (model, plain), requests = twins(family), branching_requests(12)
    monkeypatch.setattr(pool, "LARGE_POOL_BYTES", min(40 * model.bytes_per_token, 3 * model.bytes_per_state or 2**30))
    engine = engine_for(model, (), tokens=2**31 // model.bytes_per_token, states=200)
    rows, resident = list(map(Row, requests)), psutil.Process().memory_info().rss
    engine.step([Row(Request((1, 2), Sampling(9), 0))])
    assert pool_bytes(engine) < pool.LARGE_POOL_BYTES
    engine.step(rows[:6])
    moved = engine.batch.pool.layers[0][0]
    engine.step(rows[6:])
    while engine.busy:
        engine.step()
    assert engine.batch.pool.layers[0][0] is moved
    assert psutil.Process().memory_info().rss - resident < pool_bytes(engine) / 4
    assert_logprobs_are_the_models(plain, requests, [row.generation for row in rows])


def test_kept_replies_make_way_when_memory_is_short():
    engine = engine_for(ends=(), tokens=200)
    generate(engine, [Request((n, *range(30)), Sampling(10), n, will_continue=True) for n in range(20)])
    assert 0 < 4 * engine.batch.pages.used <= 200


def test_memory_stays_within_the_budget_and_is_given_back():
    engine, most_rows = engine_for(tokens=300), 0
    engine.step([Row(request) for request in branching_requests(30)])
    while engine.busy:
        most_rows = max(most_rows, len(engine.batch.rows))
        engine.step()
    assert 1 < most_rows < 30 and engine.batch.pages.used == 0
    assert 0 < pool_bytes(engine) <= (300 + 4) * engine.model.bytes_per_token  # With the blank page.
    keys = weakref.ref(engine.batch.pool.layers[0][0])
    engine.clear()
    assert pool_bytes(engine) == 0 and keys() is None  # At once, with no garbage collection.


def pool_bytes(engine):
    return sum(tensor.nbytes for layer in engine.batch.pool.layers for tensor in layer)


def test_the_default_budget_is_a_share_of_what_is_free_each_time_sampling_starts(monkeypatch):
    engine = engine_for()
    for free_pages in (100, 40):
        free = free_pages * 4 * engine.model.bytes_per_token
        monkeypatch.setattr("sapwood.policy.sampling.engine.free_bytes", lambda device, free=free: free)
        generate(engine, [Request((1, 2), Sampling(1), 0)])
        assert engine.batch.pages.limit == free_pages // 2
        engine.clear()


def test_rows_reserve_nothing_for_tokens_that_they_may_never_write():
    engine = engine_for(tokens=400)
    engine.step([Row(Request(tuple(range(20)), Sampling(4000), seed)) for seed in range(32)])
    assert len(engine.batch.rows) > 30


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_preempted_rows_go_on_as_they_would_have(family):
    model = twins(family)[0]
    requests = [Request(tuple(range(9)), Sampling(40), seed) for seed in range(6)]
    squeezed, roomy = engine_for(model, (), tokens=100, states=12), engine_for(model, ())
    assert [g.tokens for g in generate(squeezed, requests)] == [g.tokens for g in generate(roomy, requests)]
    assert squeezed.batch.cache.computed_tokens > roomy.batch.cache.computed_tokens == 8


def test_rows_that_share_all_their_pages_are_limited_by_their_scores(monkeypatch):
    monkeypatch.setattr(tree_batch, "LEAST_SCORE_BYTES", 0)
    engine, running = engine_for(ends=(), tokens=4000), []
    engine.step([Row(Request(tuple(range(100)), Sampling(20), seed)) for seed in range(24)])
    while engine.busy:
        running.append(len(engine.batch.rows))
        engine.step()
    assert running[0] == 2000 // 103 and 16 <= running[18] < running[0]


def test_a_row_that_is_alone_runs_whatever_the_budget():
    requests = branching_requests(3)
    assert_logprobs_are_the_models(twins()[1], requests, generate(engine_for(tokens=1), requests))


def test_waiting_rows_are_not_looked_at_while_memory_stays_full(monkeypatch):
    engine = engine_for(ends=(), tokens=200)
    engine.step([Row(Request((seed, *range(60)), Sampling(5), seed)) for seed in range(9)])
    monkeypatch.setattr(engine.batch, "admit", lambda rows: pytest.fail("no row has left"))
    assert not engine.step() and not engine.step()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_any_mix_of_turns_branches_and_evictions_gives_the_models_logprobs(family, seed, monkeypatch):
    monkeypatch.setitem(tree_batch.PREFILL_TOKENS, "cpu", 11)
    (model, plain), rng = twins(family), random.Random(seed)
    engine = engine_for(model, (), tokens=rng.choice([150, 400, 4000]), states=rng.choice([8, 200]))
    contexts, rows = [(1,)], []
    while len(rows) < 40 or engine.busy:
        arrivals = []
        for _ in range(rng.choice([0, 0, 1, 4]) if len(rows) < 40 else 0):
            stem = rng.choice(contexts)
            stem = rng.choice([stem, stem[: rng.randint(1, len(stem))]])
            prompt = (*stem, *rng.choices(range(3), k=rng.randint(0, 9)))
            arrivals.append(
                Row(Request(prompt, Sampling(rng.randint(1, 9)), len(rows), will_continue=rng.random() < 0.7))
            )
            rows.append(arrivals[-1])
            contexts.append(prompt)
        contexts += [row.tokens for row in engine.step(arrivals)]
    assert_logprobs_are_the_models(plain, [row.request for row in rows], [row.generation for row in rows])
    engine.batch.cache.make_room(10**9)
    assert engine.batch.pages.used == 0 and not engine.batch.cache.states
