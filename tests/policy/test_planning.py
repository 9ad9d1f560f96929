"""The plan for memory, against what a learner really holds."""

import re

import pytest
import torch

import runs
import sapwood
import tiny
from sapwood.errors import ConfigError
from sapwood.policy import planning
from sapwood.policy.learn.learner import Learner
from sapwood.policy.model.loading import ModelSource
from sapwood.policy.settings import PolicySettings

ROWS = [{"prompt": "Say 1.", "completion": "1"}]
SEVEN_BILLION = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_the_plan_counts_the_bytes_that_a_learner_holds(precision, dtype, rank, tiny_model):
    source = ModelSource(PolicySettings(model=tiny_model, precision=precision, lora_rank=rank, reference=True))
    learner, parts = Learner(source), planning.plan_memory(source, dtype, longest_row=10).parts
    reference = learner.scorer("reference")
    held = {
        "weights": learner.model.network.parameters(),
        "gradients": learner.optimiser.gradients(),
        "optimiser": [tensor for tensor in learner.optimiser.state()[1].values() if tensor.ndim],
        "reference": [] if reference is learner.model else reference.network.parameters(),
    }
    expected = {name: sum(tensor.nbytes for tensor in tensors) for name, tensors in held.items()}
    assert parts == expected | {"teacher": 0, "keys and values": 20 * learner.model.bytes_per_token}


@pytest.mark.parametrize(("free", "fixes"), [(24, 2), (8, 1), (2, 0)])
@pytest.mark.parametrize("command", ["dev", "fit"])
def test_what_cannot_fit_is_refused_with_settings_that_do(command, free, fixes, tmp_path, monkeypatch):
    tiny.config(**SEVEN_BILLION).save_pretrained(tmp_path)  # There are no weights to load.
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(planning, "reachable_memory", lambda: free * 2**30)
    settings = {"model": tmp_path, "device": "cpu", "precision": "bf16"}
    trainer = sapwood.Trainer(output=tmp_path / "run", train={"algorithm": "sft"}, **settings)
    with pytest.raises(ConfigError, match=r"^model: training .* takes about \d\d\.\d GiB \(weights 11\.\d,") as refusal:
        getattr(trainer, command)(ROWS)
    offers = re.findall(r"With (.*?) it takes", str(refusal.value))
    assert len(offers) == fixes and (fixes or "Use a smaller model" in str(refusal.value))
    for offer in offers:
        changes = dict(re.findall(r"train\.(\w+)=(\w+)", offer))
        assert planning.checked_plan(ModelSource(PolicySettings(**settings, **changes))).startswith("Training takes")


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_one_long_row_is_planned_for(algorithm, tmp_path, monkeypatch):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    tiny.config(**SEVEN_BILLION, **heads, max_position_embeddings=2**15).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(planning, "reachable_memory", lambda: 20 * 2**30)
    settings = {"model": tmp_path, "device": "cpu", "precision": "bf16", "judges": [runs.digits] * (algorithm != "sft")}
    trainer = sapwood.Trainer(output=tmp_path / "run", train={"algorithm": algorithm, "lora_rank": 4}, **settings)
    with pytest.raises(ConfigError, match=r"keys and values (19|20)\.\d.* A row has up to 20,\d+ tokens"):
        trainer.fit([*ROWS, {"prompt": "word " * 4000, "completion": "1"}])


def test_a_checkpoint_in_fp8_is_not_offered_4_bits(tmp_path, monkeypatch):
    tiny.config(**SEVEN_BILLION, quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(planning, "reachable_memory", lambda: 8 * 2**30)
    with pytest.raises(ConfigError, match="Use a smaller model"):
        planning.checked_plan(ModelSource(PolicySettings(model=tmp_path, device="cpu", precision="bf16")))


def test_dev_and_run_say_what_they_need(tiny_model, tmp_path, capsys):
    trainer = sapwood.Trainer(model=tiny_model, output=tmp_path, train={"algorithm": "sft"})
    for command in (trainer.dev, trainer.fit):
        command(ROWS)
        assert re.search(r"Training takes about .* are free on .*Loading the model", capsys.readouterr().out, re.DOTALL)
