"""The export is the model that the run measured, and small updates survive bf16 on the way there."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import families
import flat
import runs
import sapwood
import tiny
from sapwood.config.load import with_changes
from sapwood.errors import ConfigError
from sapwood.policy.learn.learner import Learner
from sapwood.policy.learn.losses import as_loss
from sapwood.policy.learn.objective import Example, Objective
from sapwood.policy.learn.walk import LOGPROB, TreeWalk
from sapwood.policy.model import hardware, linear
from sapwood.policy.model.export import export_model, write_weights
from sapwood.policy.model.loading import ModelSource, load_model
from sapwood.policy.model.rounding import master_weight, round_to_bf16
from sapwood.policy.rendering.renderer import Renderer
from sapwood.policy.sample import Path as TokenPath
from sapwood.policy.sampling.engine import Engine
from sapwood.policy.sampling.request import Request, Sampling
from sapwood.policy.sampling.row import Row
from sapwood.records import Node

WIDE = {"hidden_size": 64, "intermediate_size": 128}
ROWS = [{"prompt": f"Say {number}.", "completion": "It is a number."} for number in range(8)]
SAMPLE = sapwood.Sample.from_leaves([Node(Node(None, (40,), "prompt"), tuple(range(41, 100)), "policy")], 1.0)
(PATH,) = SAMPLE.paths


def saved_in_bf16(folder, family="llama", **settings):
    """As published models are, with every weight exactly on the bf16 grid."""
    tiny.with_random_vectors(family, **settings).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_in_bf16(tmp_path_factory.mktemp("base"), **WIDE)


def sft_trainer(base, output, precision, **train):
    train = {"algorithm": "sft", "steps": 3, "prompts_per_step": 8, **train}
    return sapwood.Trainer(model=base, output=output, precision=precision, train=train)


def plain(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def exact_loss(network):
    """Products in fp32, so that only the weights differ."""
    with torch.no_grad():
        return -float(flat.scores(network.float(), PATH.tokens, PATH.trained)[0].mean())


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def sampled(model, config):
    engine, row = Engine(model, Renderer(config.policy)), Row(Request(tuple(range(5, 25)), Sampling(12), 0))
    engine.step([row])
    while engine.busy:
        engine.step()
    return row.generation.tokens, row.generation.logprobs


def test_dithering_leaves_bf16_values_as_they_are():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    every = every[~every.isnan()].expand(64, -1).contiguous()
    assert master_weight(every).bfloat16().equal(every)
    assert round_to_bf16(every.float()).equal(every)
    assert master_weight(torch.tensor(3.0).bfloat16()).bfloat16() == 3


@pytest.mark.parametrize("share", [0.3, 0.02, -0.02])
def test_dithering_keeps_a_fraction_of_a_rounding_step(share):
    weight = (torch.rand(512, 512, generator=torch.Generator().manual_seed(1)) * 0.5 + 1.25).bfloat16()
    update = share * 2**-7
    assert (weight.float() + update).bfloat16().equal(weight)
    for rounded in (round_to_bf16(weight.float() + update), (master_weight(weight) + update).bfloat16()):
        assert float((rounded.float() - weight).mean()) == pytest.approx(update, rel=0.05)


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_export_scores_what_the_last_evaluation_did(precision, rank, base, tmp_path):
    trainer = sft_trainer(base, tmp_path / "run", precision, lora_rank=rank, learning_rate=1e-4)
    trainer.fit(ROWS, ROWS)
    export, (before, after) = tmp_path / "run" / "model", runs.column(tmp_path / "run", "loss", "evals")
    assert after < before - 0.01
    assert plain(export).dtype == {"bf16": torch.bfloat16, "fp32": torch.float32}[precision]

    sft_trainer(str(export), tmp_path / "again", precision, steps=1).fit(ROWS, ROWS)
    assert runs.column(tmp_path / "again", "loss", "evals")[0] == pytest.approx(after, abs=1e-5)

    checkpoint = max((tmp_path / "run" / "checkpoints").glob("step-*"))
    assert {weight.dtype for weight in load_file(checkpoint / "weights.safetensors").values()} == {plain(export).dtype}
    assert same_weights(load_model(trainer.config.policy, checkpoint).network, plain(export))
    with pytest.raises(ConfigError, match=r"does not fit .* train\.lora_rank"):
        load_model(with_changes(trainer.config, train={"lora_rank": 3}).policy, checkpoint)


@pytest.mark.parametrize("rank", [None, 4])
def test_extending_a_bf16_run_loses_nothing(rank, base, tmp_path):
    for output, steps in (("whole", 4), ("extended", 2), ("extended", 4)):
        sft_trainer(base, tmp_path / output, "bf16", lora_rank=rank, steps=steps).fit(ROWS)
    assert runs.same_weights(tmp_path / "whole", tmp_path / "extended")


def update(learner, config):
    learner.forward([Example(SAMPLE, None, 1 / 59)], Objective(as_loss("sft"), config.train), backward=True)
    learner.optim_step(config.train.learning_rate, 0.0)


def learned(config):
    learner = Learner.load(config.policy)
    for _ in range(3):
        update(learner, config)
    return learner


def exported(learner, config, folder):
    export_model(learner.source, learner.model.network, Renderer(config.policy), folder)
    return folder


@pytest.mark.parametrize(("rank", "rate"), [(None, 1e-5), (4, 1e-4)])
@pytest.mark.parametrize("precision", ["bf16", "auto"])
def test_bf16_weights_keep_the_gain_of_updates_far_below_their_rounding(
    precision, rank, rate, base, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "CPU_HAS_BF16", False)  # So `auto` is fp32.
    config = with_changes(sft_trainer(base, tmp_path, "fp32", lora_rank=rank, learning_rate=rate).config, device="cpu")
    start, exact = exact_loss(plain(base)), exported(learned(config), config, tmp_path / "exact")
    gain = start - exact_loss(plain(exact))
    assert start - exact_loss(plain(exact).bfloat16()) < 0.3 * gain  # Rounding to the nearest value loses it.

    config = with_changes(config, precision=precision)
    folder = exported(learned(config), config, tmp_path / "export")
    assert start - exact_loss(plain(folder).bfloat16()) == pytest.approx(gain, rel=0.15)
    assert same_weights(
        ModelSource(with_changes(config, train={"lora_rank": None}).policy).model().network.bfloat16(), plain(base)
    )
    if rank:
        adapted = PeftModel.from_pretrained(plain(base), folder / "adapter")
        assert start - exact_loss(adapted) == pytest.approx(gain, rel=0.05)


def test_the_trainer_sees_an_adapter_far_below_the_rounding_of_its_outputs(base):
    model = ModelSource(sft_trainer(base, "unused", "bf16", lora_rank=4).config.policy).model()
    layer, inputs = model.adapters.layers[0], torch.randn(1, 4096, 64).bfloat16()
    with torch.no_grad():
        before = layer(inputs).float()
        layer.lora_B["default"].weight.fill_(1e-4)
        update = inputs.float() @ layer.get_delta_weight("default").float().T
        kept = ((layer(inputs).float() - before) * update).sum() / update.square().sum()
    assert float(kept) == pytest.approx(1, abs=0.1)


FAMILIES = {"llama": {}, "qwen2": {}, "gpt2": {}, "falcon": {}, "mixtral": {"num_local_experts": 4}}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "packed"), [*((family, False) for family in FAMILIES), ("qwen2", True)])
def test_the_sampler_a_server_and_the_export_get_the_same_merged_weights(family, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_WEIGHT", 1 if packed else 2**30)
    base = saved_in_bf16(tmp_path / "base", family, **FAMILIES[family])
    config = sft_trainer(base, tmp_path, "bf16", lora_rank=2, learning_rate=1e-4).config
    config = with_changes(config, device="cpu")
    learner = Learner.load(config.policy)
    untrained = sampled(learner.model, config)
    with learner.model.adapters.disabled():
        reference = TreeWalk(learner.model, [[PATH]], 64).score()[:, LOGPROB]
    assert TreeWalk(learner.model, [[PATH]], 64).score()[:, LOGPROB].equal(reference)
    update(learner, config)

    folder = exported(learner, config, tmp_path / "export")
    write_weights(learner.model.network, tmp_path / "server")
    assert same_weights(plain(tmp_path / "server"), plain(folder))
    (tokens, logprobs), served = (
        sampled(learner.model, config),
        load_model(with_changes(config, model=str(folder)).policy),
    )
    assert (tokens, logprobs) != untrained
    if family == "mixtral":  # A stack of experts runs unmerged, so a sample may take another token.
        path = TokenPath((*range(5, 25), *tokens), range(20, 20 + len(tokens)))
        assert TreeWalk(served, [[path]], 64).score()[:, LOGPROB].tolist() == pytest.approx(logprobs, abs=0.05)
    else:
        assert sampled(served, config) == (tokens, logprobs)


def test_an_fp32_export_is_served_in_fp32_unless_another_precision_is_asked_for(base, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CPU_HAS_BF16", True)
    config = with_changes(sft_trainer(base, tmp_path, "fp32").config, device="cpu")
    serving = with_changes(config, model=str(exported(Learner.load(config.policy), config, tmp_path)), precision="auto")
    assert load_model(serving.policy).dtype == torch.float32
    assert load_model(with_changes(serving, precision="bf16").policy).dtype == torch.bfloat16
    assert load_model(with_changes(serving, model=base).policy).dtype == torch.bfloat16


def test_the_export_ends_a_reply_where_the_run_did(tmp_path):
    config = sft_trainer(families.save(tmp_path / "base", "glm4moe", weights=True), tmp_path, "fp32").config
    renderer, declared = (
        Renderer(config.policy),
        plain(exported(Learner.load(config.policy), config, tmp_path)).generation_config.eos_token_id,
    )
    assert set(declared) == renderer.end_tokens and renderer.tokenizer.convert_tokens_to_ids("<|user|>") in declared


def test_parameters_are_counted(base):
    total = sum(parameter.numel() for parameter in plain(base).parameters())
    assert Learner.load(sft_trainer(base, "unused", "fp32").config.policy).description[:2] == (total, total)
    trained, both = Learner.load(sft_trainer(base, "unused", "fp32", lora_rank=1).config.policy).description[:2]
    assert (trained, both) == (2 * (2 * 128 + 2 * 96 + 3 * 192), total + trained)


@pytest.mark.parametrize("prefix", ["transformer.", ""], ids=["whole", "bare"])
def test_a_trained_weight_is_never_replaced_by_its_sources(prefix, tmp_path):
    """GPT-2 ignores `attn.bias`, an old mask, by a pattern that fits `c_attn.bias` too. Its files may lack a prefix."""
    base = tiny.save(tmp_path / "base", "gpt2")
    saved = load_file(file := f"{base}/model.safetensors") | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    save_file({prefix + name.removeprefix("transformer."): one.clone() for name, one in saved.items()}, file)
    with sapwood.Policy(base, precision="fp32") as policy:
        policy.forward_backward([SAMPLE], [1.0])
        policy.optim_step(learning_rate=1e-2)
        (trained,) = policy.logprobs([SAMPLE])
        policy.export(tmp_path / "export")
    exported, _ = flat.scores(plain(tmp_path / "export"), PATH.tokens, PATH.trained)
    assert exported.tolist() == pytest.approx(trained, abs=2e-4)
    assert len(load_file(tmp_path / "export/model.safetensors")) == len(saved)
