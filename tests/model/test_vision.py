"""Images on the tree give what unmodified transformers gives for flat rows."""

import pickle
import random
from functools import cache

import pytest
import tiny_vision
import torch
from safetensors.torch import load_file
from tiny_vision import asking, picture

import sapwood
from sapwood.policy.model import vision
from sapwood.policy.sample import Sample
from sapwood.records import images
from sapwood.records.images import ImageError, ImageToken
from sapwood.records.prefixes import share_prefixes

MAIN = ["idefics3", "qwen3_vl", "gemma3"]
A, B, TALL = picture(1), picture(2), picture(3, (16, 40))
ROWS = [
    ([asking(A, "What?")], "yes"),
    ([asking(A, "What?")], "yet"),
    ([asking(B, "What?")], "yes"),  # The same ids as the first.
    ([asking(A, "Who?")], "no"),
    ([asking("See ", A, " and ", TALL, "?")], "both"),
    ([asking("See ", A, " and ", B, "?")], "both"),
    ([asking(TALL, "Hm"), {"role": "assistant", "content": "ok"}, asking(TALL, TALL)], "again"),
    ([asking("Just text")], "so"),
]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return cache(lambda family: tiny_vision.save(tmp_path_factory.mktemp(family), family))


def samples_of(policy, rows=ROWS):
    renderer = policy.renderer
    return [Sample.from_tokens(renderer.encode(renderer.render(messages)), reply.encode()) for messages, reply in rows]


def largest_error(policy, plain, rows=ROWS):
    with torch.no_grad():
        expected = torch.cat([plain.logprobs(*row) for row in rows])
    found = torch.tensor([logprob for one in policy.logprobs(samples_of(policy, rows)) for logprob in one])
    return (found - expected).abs().max()


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_ids_logprobs_and_greedy_replies_are_those_of_transformers(saved, family, monkeypatch):
    # SmolVLM 2's processor insists on this package, and uses it only for videos.
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
    plain = tiny_vision.Plain(saved(family))
    with sapwood.Policy(saved(family), precision="fp32") as policy:
        for sample, row in zip(samples_of(policy), ROWS):
            assert list(map(int, sample.paths[0].tokens)) == plain.inputs(*row)["input_ids"][0].tolist()
        assert largest_error(policy, plain) < 1e-4
        prompts = [messages for messages, _ in ROWS[1:7]]
        for messages, (one, other) in zip(prompts, policy.sample(prompts, n=2, max_new_tokens=6, temperature=0)):
            inputs = plain.inputs(messages)
            expected = plain.model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=258)
            assert one.tokens == other.tokens == expected[0, inputs["input_ids"].shape[1] :].tolist()
            assert one.logprobs == pytest.approx(policy.logprobs([one])[0], abs=1e-4)


def random_rows(rng):
    """From few pieces, so that rows share their starts, and often differ only in an image."""
    pieces = [A, B, TALL, "a", "ab"]
    prompts = [[asking(*rng.choices(pieces, k=rng.randint(1, 3)))] for _ in range(4)]
    return [(rng.choice(prompts), "".join(rng.choices("xy", k=rng.randint(1, 4)))) for _ in range(5)]


@pytest.mark.parametrize("family", [*MAIN, "qwen3_5"])
@pytest.mark.parametrize(("budget", "train_vision"), [(7, False), (29, True), (2048, False)])
def test_the_gradient_is_that_of_flat_rows(saved, family, budget, train_vision):
    """The small budgets cut through images."""
    plain, rng = tiny_vision.Plain(saved(family)), random.Random(f"{family} {budget}")
    rows = ROWS[:3] + rng.sample(ROWS[3:], 2) + random_rows(rng)
    advantages = [rng.gauss(0, 1) for _ in rows]
    sum(-advantage * plain.logprobs(*row).sum() for advantage, row in zip(advantages, rows)).backward()
    settings = {"tokens_per_pass": budget, "train_vision": train_vision, "max_grad_norm": None}
    with sapwood.Policy(saved(family), precision="fp32", **settings) as policy:
        policy.forward_backward(samples_of(policy, rows), advantages, weights=[1.0] * len(rows))
        found = {name: one.grad for name, one in policy._backend.learner.optimiser.parameters.items()}
    expected = {name: weight.grad for name, weight in plain.model.named_parameters() if weight.grad is not None}
    of_text = {name for name in expected if "language_model" in name or "text_model" in name or "lm_head" in name}
    assert found.keys() >= expected.keys() if train_vision else found.keys() == of_text
    scale = max(grad.abs().max() for grad in expected.values())
    assert max((found[name] - expected[name]).abs().max() for name in found.keys() & expected.keys()) < 1e-4 * scale


@pytest.mark.parametrize(
    ("family", "name", "broken"),
    [
        ("idefics3", "__eq__", int.__eq__),  # Two images share their placeholders.
        ("qwen3_vl", "shift", property(lambda _: 0)),  # Text after an image keeps its place as its position.
        ("gemma3", "ahead", property(lambda _: 0)),  # An image is causal.
    ],
)
def test_the_comparison_fails_without_each_mechanism(saved, family, name, broken, monkeypatch):
    monkeypatch.setattr(ImageToken, name, broken)
    if name == "__eq__":
        monkeypatch.setattr(ImageToken, "__hash__", int.__hash__)
    with sapwood.Policy(saved(family), precision="fp32") as policy:
        assert largest_error(policy, tiny_vision.Plain(saved(family)), ROWS[:3]) > 1e-3


def test_an_image_is_encoded_once_for_all_its_replies_and_updates(saved, monkeypatch):
    encoded, encode = [], vision.Vision._encode
    monkeypatch.setattr(vision.Vision, "_encode", lambda self, image: encoded.append(image) or encode(self, image))
    with sapwood.Policy(saved("idefics3"), lora_rank=2) as policy:
        for _ in range(2):
            groups = policy.sample([[asking(A, "What?")], [asking(B, "What?")], [asking("Hm", A)]], 8, max_new_tokens=3)
            policy.forward_backward([sample for group in groups for sample in group], range(24), kl_coef=0.1)
            policy.optim_step(1e-3)
    assert len(encoded) == 2


def test_features_that_left_the_cache_are_made_again(saved, monkeypatch):
    monkeypatch.setattr(vision, "CACHE_BYTES", 1)
    with sapwood.Policy(saved("qwen3_vl"), precision="fp32") as policy:
        assert largest_error(policy, tiny_vision.Plain(saved("qwen3_vl"))) < 1e-4


@pytest.mark.parametrize("train_vision", [False, True])
def test_an_export_sees_images_as_the_trained_policy_does(saved, tmp_path, train_vision):
    with sapwood.Policy(saved("idefics3"), precision="fp32", train_vision=train_vision) as policy:
        policy.forward_backward(samples_of(policy), loss="sft")
        policy.optim_step(1e-2)
        policy.export(tmp_path)
        assert largest_error(policy, tiny_vision.Plain(tmp_path)) < 1e-4
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (saved("idefics3"), tmp_path))
    assert any(not after[name].equal(before[name]) for name in before if "vision" in name) == train_vision


def test_placeholders_of_two_images_are_never_equal_even_after_a_pickle(saved):
    rows = [sample.paths[0].tokens for sample in samples_of(sapwood.Policy(saved("qwen3_vl")), ROWS[:3])]
    plain = tuple(map(int, rows[0]))
    assert tuple(map(int, rows[2])) == plain and len({rows[0], rows[2], plain}) == 3
    assert pickle.loads(pickle.dumps(rows)) == rows and hash(pickle.loads(pickle.dumps(rows[0]))) == hash(rows[0])
    (trunk,) = share_prefixes([*rows, plain]).children
    assert len(trunk.children) == 3 and not images.has_images(trunk.tokens)


def test_text_that_spells_a_placeholder_does_not_take_a_later_images_place(saved):
    renderer = sapwood.Policy(saved("idefics3")).renderer
    spelt, plain = (renderer.render([asking(f"Is {word} a tag?", A, "And?", B)]) for word in ("<image>", "[image]"))
    assert spelt == plain


def test_text_that_spells_a_placeholder_stays_text(saved):
    renderer = sapwood.Policy(saved("idefics3")).renderer
    tokens = renderer.encode(renderer.render([asking(A, "What is <image>?")]))
    assert all(type(token) is ImageToken for token in tokens if token == tiny_vision.PLACEHOLDER)
    assert "What is <image>?" in renderer.decode(tokens)
    assert renderer.describe(tokens).count("[4 tokens of image ") == 5


def test_image_options_reach_the_processor(saved):
    def placeholders(**options):
        (sample,) = samples_of(sapwood.Policy(saved("idefics3"), image_options=options), ROWS[:1])
        return sum(type(token) is ImageToken for token in sample.paths[0].tokens)

    assert (placeholders(), placeholders(do_image_splitting=False)) == (20, 4)
    with pytest.raises(ImageError, match=r"data\.image_options.*unexpected.*do_image_spliting"):
        placeholders(do_image_spliting=False)


def test_an_image_is_refused_where_it_cannot_go(saved, tiny_model):
    with pytest.raises(ImageError, match="takes only text"):
        sapwood.Policy(tiny_model).sample([[asking(A, "What?")]])
    outside = sapwood.Policy(saved("idefics3"), sampler={"engine": "vllm", "url": "http://127.0.0.1:9"})
    with pytest.raises(ImageError, match="sampler: an outside engine"):
        samples_of(outside)
    with sapwood.Policy(tiny_model) as policy, pytest.raises(ImageError, match="takes only text"):
        (sample,) = samples_of(sapwood.Policy(saved("idefics3")), ROWS[:1])
        token = next(token for token in sample.paths[0].tokens if type(token) is ImageToken)
        policy.logprobs([Sample.from_tokens([1, ImageToken(2, token.image, token.layout, 0), 3], [4])])
