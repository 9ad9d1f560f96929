"""LoRA on a quantised base, against the same adapter on that base's weights made whole."""

import json
from importlib.util import find_spec

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import flat
import runs
import sapwood
import tiny
from sapwood.errors import ConfigError, RunError
from sapwood.loop.exporting import export_checkpoint
from sapwood.policy.model import export, quantised
from sapwood.policy.model.quantised import import_bitsandbytes

WIDE = {"hidden_size": 64, "intermediate_size": 128}
ROWS = [{"prompt": f"Say {number}.", "completion": "It is a number."} for number in range(4)]
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def save(folder, family="qwen2", **quantisation):
    tiny.with_random_vectors(family, **WIDE).save_pretrained(folder / "whole")
    if quantisation:
        import_bitsandbytes()
        config = BitsAndBytesConfig(**quantisation)
        plain(folder / "whole", quantization_config=config, device_map="cpu").save_pretrained(folder / "quantised")
    tiny.tokenizer().save_pretrained(base := folder / ("quantised" if quantisation else "whole"))
    return base


def plain(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def steps(policy, sample):
    norms = []
    for _ in range(2):
        policy.forward_backward([sample], [1.0], kl_coef=0.1)
        norms.append(policy.optim_step(learning_rate=1e-3)["grad_norm"])
    return [*norms, *policy.logprobs([sample])[0]]


@needs_bitsandbytes
@pytest.mark.parametrize(
    ("saved", "settings"),
    [
        ({}, {"quantize": "4bit"}),
        ({}, {"quantize": "4bit", "lora_targets": "q_proj", "precision": "bf16"}),
        ({"family": "qwen3_moe", "num_experts": 4}, {"quantize": "4bit"}),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, {}),
        ({"load_in_8bit": True}, {}),
        pytest.param({}, {"quantize": "4bit", "precision": "bf16", "device": "cuda"}, marks=needs_a_gpu, id="on_a_gpu"),
    ],
)
def test_it_samples_and_learns_as_its_widened_weights_do(saved, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(quantised, "CPU_SLAB", 3000)
    if "family" in saved:
        base = tiny.save(tmp_path / "whole", num_experts_per_tok=2, moe_intermediate_size=16, **saved, **WIDE)
    else:
        base = save(tmp_path, **saved)
    settings = {"lora_rank": 2, "precision": "fp32", **settings}
    with sapwood.Policy(base, **settings) as policy:
        policy.export(tmp_path / "widened")
        ((sample,),) = policy.sample(["Hello"], max_new_tokens=8, seed=0)
        found = steps(policy, sample)
        policy.export(tmp_path / "trained")
    with sapwood.Policy(tmp_path / "widened", **settings | {"quantize": None}) as twin:
        (start,), expected = twin.logprobs([sample]), steps(twin, sample)
    tolerance = 1e-4 if settings["precision"] == "fp32" else 0.05
    assert sample.logprobs == pytest.approx(start, rel=tolerance)
    assert found == pytest.approx(expected, rel=tolerance) and found[2:] != sample.logprobs

    whole, widened = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "widened"))
    name = "model.layers.0.self_attn.k_proj.weight"
    assert widened.keys() == whole.keys() and 1e-3 < flat.relative_error(widened[name].float(), whole[name]) < 0.2
    adapted = PeftModel.from_pretrained(plain(tmp_path / "widened"), tmp_path / "trained" / "adapter")
    for network in (adapted, plain(tmp_path / "trained")):
        assert flat.scores(network, *sample.paths[0][:2])[0].tolist() == pytest.approx(found[2:], rel=tolerance)


@needs_bitsandbytes
def test_a_run_resumes_and_its_adapter_outlasts_a_failed_merge(tmp_path, monkeypatch):
    def fit(output, steps):
        train = {"algorithm": "sft", "steps": steps, "lora_rank": 2, "quantize": "4bit"}
        sapwood.Trainer(model=base, output=tmp_path / output, precision="bf16", train=train).fit(ROWS, ROWS)

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    base = save(tmp_path)
    fit("whole run", 3)
    fit("resumed", 1)
    fit("resumed", 3)
    assert runs.same_weights(tmp_path / "whole run", tmp_path / "resumed")
    export_checkpoint(tmp_path / "resumed", tmp_path / "again" / "model")
    assert runs.same_weights(tmp_path / "again", tmp_path / "resumed")

    monkeypatch.setattr(export, "save_file", fill_the_disk)
    with pytest.raises(RunError, match="No space"):
        fit("failed", 3)
    name = "model/adapter/adapter_model.safetensors"
    assert (tmp_path / "failed" / name).read_bytes() == (tmp_path / "resumed" / name).read_bytes()


@needs_bitsandbytes
@pytest.mark.parametrize("width", [64, 96])
@pytest.mark.parametrize("nested", [False, True])
def test_slabs_make_up_the_weight_that_was_quantised(width, nested, monkeypatch):
    import_bitsandbytes()
    from bitsandbytes.nn import LinearNF4

    monkeypatch.setattr(quantised, "CPU_SLAB", 1)
    layer = LinearNF4(width, 150, compress_statistics=nested)
    weight = layer.weight.data.mul_(torch.arange(1, 151)[:, None] % 7 + 3).clone()
    assert flat.relative_error(quantised.whole_weight(layer.to("cpu"), torch.float32), weight) < 0.11


def test_a_checkpoint_in_fp8_is_widened_and_exported_whole(tmp_path):
    weights = load_file(file := save(tmp_path) / "model.safetensors")
    narrow = {name: one.to(torch.float8_e4m3fn) for name, one in weights.items() if name.endswith("_proj.weight")}
    scales = {f"{name}_scale_inv": torch.full([size // 32 for size in one.shape], 2.0) for name, one in narrow.items()}
    save_file(weights | narrow | scales, file, {"format": "pt"})
    with_quantisation(file.parent, quant_method="fp8", weight_block_size=[32, 32], activation_scheme="dynamic")
    with sapwood.Policy(file.parent, precision="fp32") as policy:
        policy.export(tmp_path / "export")
    expected = weights | {name: 2 * one.float() for name, one in narrow.items()}
    torch.testing.assert_close(load_file(tmp_path / "export" / "model.safetensors"), expected, rtol=0, atol=0)


def with_quantisation(folder, **quantisation):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


@pytest.mark.parametrize(
    ("saved", "settings", "problem"),
    [
        ({}, {"quantize": "4bit"}, r"train\.quantize: .* Set train\.lora_rank"),
        ({"load_in_4bit": True}, {}, r"model: .* Set train\.lora_rank"),
        ({"quant_method": "awq"}, {"lora_rank": 2}, "quantised with awq, which cannot be trained"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_loading(saved, settings, problem, tmp_path):
    (base := with_quantisation(save(tmp_path), **saved)).joinpath("model.safetensors").unlink()
    with pytest.raises(ConfigError, match=problem):
        sapwood.Policy(base, **settings).sample(["Hello"])
