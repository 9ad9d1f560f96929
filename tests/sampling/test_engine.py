import asyncio
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from engines import (
    FAMILIES,
    assert_greedy_equals_generate,
    assert_logprobs_are_the_models,
    branching_requests,
    engine_for,
    generate,
    network,
    twins,
)

import tiny
from sapwood.errors import RunError
from sapwood.policy.model import attention, linear, packed_llama
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.sampling import choice, decode, decoder, page_products, tree_batch
from sapwood.policy.sampling.endings import Endings
from sapwood.policy.sampling.local import Compute, LocalSampler
from sapwood.policy.sampling.request import Request, Sampling, derive_seed
from sapwood.policy.sampling.row import Row
from sapwood.support.dry import dry_running
from sapwood.support.tuning import onednn_takes


@pytest.mark.parametrize("worth_tiling", [-math.inf, math.inf])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_generate(family, worth_tiling, monkeypatch):
    monkeypatch.setattr(decoder, "WORTH_TILING", worth_tiling)
    (model, plain), requests = twins(family), branching_requests(6, temperature=0)
    assert model.flat_reason is None
    assert_greedy_equals_generate(plain, requests, generate(engine_for(model), requests, arriving=4))


def test_batched_products_give_what_sums_of_rows_give(monkeypatch):
    monkeypatch.setattr(page_products, "FEW_QUERIES", 0)
    requests = branching_requests()
    assert_logprobs_are_the_models(twins()[1], requests, generate(engine_for(), requests))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_gives_the_models_logprobs_on_a_gpu(family, monkeypatch, caplog):
    monkeypatch.setattr(tree_batch, "PAGE_TOKENS", 16)
    engine, requests = engine_for(LanguageModel(network(family).cuda())), branching_requests()
    assert_logprobs_are_the_models(twins(family)[1], requests, generate(engine, requests))
    assert "could not be recorded" not in caplog.text
    assert family not in ("llama", "qwen2", "lfm2") or engine.batch._decoder._graph.replay


@pytest.mark.parametrize("smallest_weight", [1, 1024, 1025])  # The last two leave some of a layer's weights unpacked.
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 6}),
        ("gpt2", {}),
        ("mistral", {}),
    ],
)
def test_packed_weights_give_the_same_logprobs(family, settings, smallest_weight, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", smallest_weight)
    requests = branching_requests(4)
    generations = generate(engine_for(LanguageModel(tiny.with_random_vectors(family, **settings))), requests)
    assert_logprobs_are_the_models(tiny.with_random_vectors(family, **settings), requests, generations)


@pytest.mark.parametrize("few_numbers", [0, 2**14])
@pytest.mark.parametrize("largest_score", [0, 256])
def test_the_packed_step_rounds_as_the_layers_do_and_follows_new_weights(largest_score, few_numbers, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(packed_llama, "FEW_NUMBERS", few_numbers)
    monkeypatch.setattr(attention, "LARGEST_BF16_SCORE", largest_score)
    narrowest_packed = torch.bfloat16 if onednn_takes(torch.bfloat16) else torch.float32
    model = LanguageModel(tiny.with_random_vectors("qwen3").to(narrowest_packed))
    requests = [Request(request.prompt, Sampling(1, temperature=0), 0) for request in branching_requests(4)]

    def logprobs():
        return [generation.logprobs[0] for generation in generate(engine_for(model), requests)]

    before = logprobs()
    model.weights_will_change()
    model.body.layers[0].input_layernorm.weight.data *= 3
    after = logprobs()
    assert packed_llama.packed_llama(model) and after != pytest.approx(before, abs=0.05)
    monkeypatch.setattr(decode, "packed_llama", lambda model: None)
    assert after == pytest.approx(logprobs(), abs=0.05)


@pytest.mark.parametrize("sampling", [{"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.5, "temperature": 1.3}])
def test_results_do_not_depend_on_scheduling(sampling):
    requests = branching_requests(**sampling)
    together = generate(engine_for(), requests)
    assert_logprobs_are_the_models(twins()[1], requests, together)
    alone = [generate(engine_for(), [request])[0] for request in requests]
    squeezed = generate(engine_for(tokens=120), requests[::-1], arriving=2)[::-1]
    assert [g.tokens for g in together] == [g.tokens for g in alone] == [g.tokens for g in squeezed]


def test_every_end_token_ends_a_reply():
    request = Request((1, 2, 3), Sampling(20), seed=4)
    (free,) = generate(engine_for(ends=()), [request])
    (ended,) = generate(engine_for(ends=(tiny.END, free.tokens[6])), [request])
    assert (free.finish_reason, ended.finish_reason) == ("length", "stop")
    assert ended.tokens == free.tokens[: free.tokens.index(free.tokens[6]) + 1]


def test_a_stop_string_is_found_across_tokens_and_across_a_pause():
    (free,) = generate(engine_for(ends=()), [Request((1, 2, 3), Sampling(20), 4)])
    sampling = Sampling(20, stop=("never", bytes(free.tokens[5:8]).decode("latin-1")))
    whole = Request((1, 2, 3), sampling, 4)
    resumed = Request((1, 2, 3, *free.tokens[:7]), sampling, 4, written=7)
    assert [g.tokens for g in generate(engine_for(ends=()), [whole, resumed])] == [free.tokens[:8], free.tokens[7:8]]


@pytest.mark.parametrize("strips_a_space", [False, True])
def test_stop_strings_end_a_reply_where_decoding_all_of_it_would(strips_a_space):
    pieces = [b"a", b"b", b" ", b" a", b"ab", b"ba ", b"b\xc3", b"\xa9", b"\xa9a", b"abab"]

    def decode(ids, special):
        text = b"".join(pieces[token] for token in ids).decode(errors="replace")
        return text.removeprefix(" ") if strips_a_space else text

    rng, endings = random.Random(0), Endings(SimpleNamespace(end_tokens=(), context_length=99, decode=decode))
    for _ in range(500):
        stop = "".join(rng.choices("ab é", k=rng.randint(1, 3)))
        row = Row(Request((0,), Sampling(99, stop=(stop,)), 0))
        while len(row.generation.tokens) < 30 and row.generation.finish_reason != "stop":
            row.generation.tokens.append(rng.randrange(len(pieces)))
            assert bool(endings.finished([row])) == (stop in decode(row.generation.tokens, True))


def test_a_token_is_drawn_from_its_seed_and_position_alone():
    pairs = [(0, 0), (2**63 - 1, 5), (-3, 70_000)]
    assert choice.draw_uniforms(pairs).tolist() == [derive_seed(*pair) % 2**24 / 2**24 for pair in pairs]


def test_a_reply_ends_where_the_context_does():
    (generation,) = generate(engine_for(ends=(), context=10), [Request((1, 2, 3), Sampling(20), 0)])
    assert (len(generation.tokens), generation.finish_reason) == (7, "length")


@pytest.mark.parametrize("shortlist", [1, 1024])
@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        ({}, [500, 300, 200]),
        ({"top_k": 2}, [625, 375, 0]),
        ({"top_p": 0.7}, [625, 375, 0]),
        ({"top_p": 0.4}, [1000, 0, 0]),
    ],
)
def test_tokens_follow_their_probabilities_and_logprobs_ignore_truncation(sampling, shares, shortlist, monkeypatch):
    monkeypatch.setattr(choice, "SHORTLIST", shortlist)
    logits = torch.tensor([0.0, 0.3, 0.5, 0.2, 0.0]).log().expand(1000, -1)
    tokens, logprobs = choice.choose_tokens(logits, Sampling(1, **sampling), torch.arange(1000) / 1000)
    counts = Counter(tokens)
    assert [counts[2], counts[1], counts[3]] == pytest.approx(shares, abs=1)
    assert counts[0] == counts[4] == 0
    assert logprobs[tokens.index(2)] == pytest.approx(torch.tensor(0.5).log().item())


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_choosing_by_blocks_equals_one_running_sum_and_never_takes_a_weight_of_zero(vocabulary):
    torch.manual_seed(0)
    # Whole numbers, whose sums do not depend on the order in which a processor adds them.
    weights = torch.randint(1000, (2000, vocabulary)).float() * (torch.rand(2000, vocabulary) < 0.3)
    weights[:, 2], weights[::2, 100:700] = 100, 0
    uniforms = torch.cat([torch.zeros(10), torch.full((10,), 1 - 2**-24), torch.rand(1980)])
    sums = weights.double().cumsum(-1)
    chosen = choice._invert(weights, uniforms)
    assert chosen.equal(torch.searchsorted(sums, (1 - uniforms[:, None]) * sums[:, -1:]))
    assert weights.gather(1, chosen).all()


def test_logits_that_are_not_numbers_stop_the_run():
    with pytest.raises(RunError, match="not finite"):
        choice.choose_tokens(torch.full((2, 300), torch.nan), Sampling(1), torch.zeros(2))


def test_a_paused_reply_goes_on_as_it_would_have():
    async def main():
        with dry_running():  # The engine then takes one step for each turn of the event loop.
            sampler, request = LocalSampler(engine_for(ends=()), Compute()), Request((1, 2, 3), Sampling(30), 9)
        whole = await sampler.generate(request)
        running = asyncio.create_task(sampler.generate(request))
        for _ in range(10):
            await asyncio.sleep(0)
        async with sampler.paused():
            start = await running
            sampler.version = 1
        rest = await sampler.generate(Request((1, 2, 3, *start.tokens), Sampling(30 - len(start.tokens)), 9))
        assert start.tokens
        assert (start.finish_reason, start.version, rest.version) == ("paused", 0, 1)
        assert start.tokens + rest.tokens == whole.tokens

    asyncio.run(main())


def test_a_dead_sampler_fails_every_request_with_the_cause(monkeypatch):
    def out_of_memory(drafts):
        raise MemoryError("no room")

    async def main():
        sampler = LocalSampler(engine_for(), Compute())
        monkeypatch.setattr(sampler.engine.batch, "next_logits", out_of_memory)
        return await asyncio.gather(*map(sampler.generate, branching_requests(3)), return_exceptions=True)

    errors = asyncio.run(main())
    assert all(isinstance(error, RunError) and "MemoryError: no room" in str(error) for error in errors)
