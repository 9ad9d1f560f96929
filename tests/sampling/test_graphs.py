"""What only a GPU does, with a recording of the operations in place of a CUDA graph."""

import random

import pytest
import torch
from engines import FAMILIES, assert_logprobs_are_the_models, branching_requests, engine_for, generate, twins
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import tiny
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.sampling import decoder, graphs, page_products, pool, tree_batch
from sapwood.policy.sampling.request import Request, Sampling
from sapwood.policy.sampling.row import Row

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Recording(TorchDispatchMode):
    """What a CUDA graph keeps: the operations and the tensors that they were given, with none of the Python between."""

    def __init__(self, work):
        super().__init__()
        self.calls, self.replays = [], 0
        with self:
            self.result = work()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        assert all(isinstance(part, torch.Tensor) for part in tree_leaves(result)), f"{operation} waits for the device"
        assert "lift_fresh" not in str(operation), "a tensor is copied from the host"
        self.calls.append((operation, arguments, keywords or {}, result))
        return result

    def __call__(self):
        self.replays += 1
        fresh = {}
        for operation, *given, result in self.calls:
            arguments, keywords = tree_map(lambda part: fresh.get(id(part), part), given)
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operation(*arguments, **keywords))))
        return self.result.copy_(fresh[id(self.result)])


@pytest.fixture
def recordings(monkeypatch):
    made = []

    def record(work, device):
        made.append(Recording(work))
        return made[-1].result, made[-1]

    monkeypatch.setattr(graphs, "GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(page_products, "FEW_QUERIES", 0)
    monkeypatch.setitem(pool.GROWTH, "cpu", pool.GROWTH["cuda"])
    return made


def replays(recordings):
    return sum(recording.replays for recording in recordings)


@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"gpt2"}))  # GPT-2 searches its inputs for padding.
def test_replayed_steps_give_the_same(family, recordings, monkeypatch):
    monkeypatch.setattr(decoder, "PATIENCE", 3)
    monkeypatch.setattr(decoder, "LEAST_TOKENS", 2)
    (model, plain), requests = twins(family), branching_requests()
    assert_logprobs_are_the_models(plain, requests, generate(engine_for(model), requests, arriving=3))
    assert 1 < len(recordings) < replays(recordings)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_graph_outlives_admissions_and_rows_that_finish(family, recordings, monkeypatch):
    monkeypatch.setattr(tree_batch, "PAGE_TOKENS", 16)
    (model, plain), rng = twins(family), random.Random(0)

    def turn(context):
        prompt = (*context, *rng.choices(range(200), k=3))
        return Row(Request(prompt, Sampling(rng.randint(5, 20)), rng.getrandbits(30), will_continue=True))

    engine, arrivals, done = engine_for(model, ()), [turn(range(40)) for _ in range(12)], []
    for _ in range(120):
        finished = engine.step(arrivals)
        done, arrivals = done + finished, [turn(row.tokens) for row in finished]
    assert len(done) > 80 and replays(recordings) >= 0.9 * 120
    assert_logprobs_are_the_models(plain, [row.request for row in done[-4:]], [row.generation for row in done[-4:]])


def test_the_kernels_of_a_step_do_not_grow_with_the_prompts(recordings):
    for prompts in (2, 16):
        requests = [Request((n, *range(30)), Sampling(2), seed) for n in range(prompts) for seed in range(8)]
        generate(engine_for(ends=()), requests)
    few, many = (len(recording.calls) for recording in recordings)
    assert few == many


def test_attentions_products_are_aligned_for_tensor_cores(recordings, monkeypatch):
    monkeypatch.setattr(tree_batch, "PAGE_TOKENS", 8)
    generate(engine_for(ends=()), [Request(tuple(range(21)), Sampling(2), seed) for seed in range(5)])
    products = [
        arguments for operation, arguments, *_ in recordings[0].calls if operation == torch.ops.aten.bmm.default
    ]
    assert len(products) == 8
    assert all(part.is_contiguous() and part.shape[-1] % 8 == 0 for arguments in products for part in arguments)


def test_a_graphs_padding_keeps_within_the_memory_for_scores(recordings):
    engine = engine_for(ends=())
    generate(engine, [Request((1, 2, 3), Sampling(3), seed) for seed in range(16)])
    engine.batch._decoder._most_scores = 1000
    requests = [Request(tuple(range(200)), Sampling(3), 0)]
    assert_logprobs_are_the_models(twins()[1], requests, generate(engine, requests))
    shape = engine.batch._decoder._graph.shape
    assert shape.tokens * shape.columns * tree_batch.PAGE_TOKENS <= 1000


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu, id="on_a_gpu")])
def test_layers_that_attend_in_fp32_give_the_same_with_narrow_keys(device, monkeypatch):
    monkeypatch.setattr(pool, "NARROW_KEYS_ON", ())
    monkeypatch.setattr(page_products, "FEW_QUERIES", 0)
    monkeypatch.setattr("sapwood.policy.model.attention.LARGEST_BF16_SCORE", 0)
    model, requests = (
        LanguageModel(tiny.model("qwen2").to(device, torch.bfloat16)),
        branching_requests(6, temperature=0),
    )
    requests = [Request(request.prompt, Sampling(2, 0), 0) for request in requests]
    wide = generate(engine_for(model), requests)
    monkeypatch.setattr(pool, "NARROW_KEYS_ON", (device,))
    narrow = generate(engine := engine_for(model), requests)
    assert (model.empty_keys_values[0][0].dtype, engine.batch.pool.layers[0][0].dtype) == (
        torch.float32,
        torch.bfloat16,
    )
    assert [g.logprobs for g in narrow] == [pytest.approx(g.logprobs, abs=1e-3) for g in wide]


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: bool(x.any()), lambda x: x[x > 0], lambda x: torch.where(x > 0)]
)
def test_a_model_that_waits_for_the_device_is_not_recorded(wait, recordings):
    model, requests = LanguageModel(tiny.model()), branching_requests(3)
    model.body.norm.register_forward_hook(lambda module, inputs, output: (wait(output), output)[1])
    assert_logprobs_are_the_models(twins()[1], requests, generate(engine_for(model), requests))
    assert not recordings


def test_a_recording_that_fails_costs_only_speed(recordings, monkeypatch):
    attempts = []
    monkeypatch.setattr(graphs, "record", lambda work, device: (work(), attempts.append(device)))
    (model, plain), requests = twins("lfm2"), branching_requests(3)
    assert_logprobs_are_the_models(plain, requests, generate(engine_for(model), requests))
    assert len(attempts) == decoder.MOST_FAILED_RECORDINGS
