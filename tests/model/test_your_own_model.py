"""Starting from a loaded model, an adapter, another tokenizer or template, or a revision on the hub."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import flat
import runs
import sapwood
import tiny
from sapwood.errors import ConfigError
from sapwood.policy.model.identity import model_identity
from sapwood.policy.model.loading import ModelSource, load_model
from sapwood.policy.settings import PolicySettings
from sapwood.support.settings import validate

ROWS = [{"prompt": f"Say {number}.", "completion": "It is a number."} for number in range(4)]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} says: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant says: {% endif %}"
)


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return lambda: list((tmp_path / "assets").glob("sapwood/*"))


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def with_adapter(network, name="default", trained=True, **lora):
    lora = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.5} | lora
    return get_peft_model(network, LoraConfig(**{"init_lora_weights": not trained} | lora), name).eval()


def settings(model, **given):
    return validate(PolicySettings, {"model": model, "precision": "fp32", **given})


def logprobs(network, sample):
    with torch.no_grad():
        return pytest.approx(flat.scores(network, *sample.paths[0][:2])[0].tolist(), abs=2e-4)


def one_step(policy):
    """A sample with the starting weights' logprobs."""
    ((sample,),) = policy.sample(["Hello"], max_new_tokens=6, seed=0)
    policy.forward_backward([sample], [1.0], kl_coef=0.1)
    policy.optim_step(learning_rate=1e-2)
    return sample


def fit(model, output, steps, **given):
    train = {"algorithm": "sft", "steps": steps, "learning_rate": 1e-2, **given.pop("train", {})}
    trainer = sapwood.Trainer(model=model, output=output, precision="fp32", train=train, **given)
    trainer.fit(ROWS)
    return trainer


def test_a_model_that_is_still_as_it_was_loaded_is_not_copied(tiny_model, copies):
    assert settings(plain(tiny_model)).model == str(tiny_model)
    assert not copies()


@pytest.mark.parametrize("change", ["weight", "config"])
def test_a_changed_model_is_the_start_and_the_reference_and_stays_as_it_is(change, tiny_model, tmp_path, copies):
    network = plain(tiny_model)
    if change == "weight":
        network.model.norm.weight.data *= 2
    else:
        network.config.rms_norm_eps = 0.1
        network = AutoModelForCausalLM.from_pretrained(tiny_model, config=network.config)
    with sapwood.Policy(network, precision="fp32") as policy:
        sample = one_step(policy)
        assert sample.logprobs == logprobs(network, sample) != logprobs(plain(tiny_model), sample).expected
        assert policy.logprobs([sample], "reference")[0] == logprobs(network, sample)
        policy.export(tmp_path / "export")
        assert policy.logprobs([sample])[0] == logprobs(plain(tmp_path / "export"), sample)
    assert [Path(settings(network).model)] == copies()


def test_a_model_from_nowhere_needs_a_tokenizer(copies):
    with pytest.raises(ConfigError, match=r"^model: no tokenizer was found .* Pass tokenizer="):
        sapwood.Policy(tiny.model())
    assert not copies()
    assert sapwood.Policy(tiny.model(), tokenizer=tiny.tokenizer()).renderer.encode("a") == (97,)


def test_a_class_whose_copy_would_differ_is_refused(tiny_model):
    class Own(type(tiny.model())):
        pass

    with pytest.raises(ConfigError, match=r"^model: this Own .* your own class"):
        settings(Own.from_pretrained(tiny_model))
    with pytest.raises(ConfigError, match="Give the PeftModel"):
        settings(with_adapter(plain(tiny_model)).get_base_model())


@pytest.mark.parametrize("given", ["object", "named object", "folder", "beside its weights"])
def test_an_adapter_goes_on_training_and_its_start_is_the_reference(given, tiny_model, tmp_path):
    model = adapted = with_adapter(plain(tiny_model), "mine" if given == "named object" else "default", use_rslora=True)
    if "object" not in given:
        adapted.save_pretrained(model := tmp_path / "adapter")
        if given == "beside its weights":
            shutil.copytree(tiny_model, model, dirs_exist_ok=True)
    with sapwood.Policy(model, precision="fp32", lora_rank=2 if given == "folder" else None) as policy:
        assert policy.description.trained_parameters == adapted.get_nb_trainable_parameters()[0]
        sample = one_step(policy)
        assert sample.logprobs == logprobs(adapted, sample)
        assert policy.logprobs([sample], "reference")[0] == logprobs(adapted, sample)
        assert policy._backend.learner.scorer("reference") is policy._backend.learner.model
        (after,) = policy.logprobs([sample])
        policy.export(tmp_path / "export")
    assert after != logprobs(adapted, sample)
    assert after == logprobs(plain(tmp_path / "export"), sample)
    assert after == logprobs(PeftModel.from_pretrained(plain(tiny_model), tmp_path / "export" / "adapter"), sample)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_runs_own_adapter_is_served_as_its_export_and_trains_on(family, tmp_path):
    base = tiny.save(tmp_path / "base", family)
    fit(base, tmp_path / "first", 1, train={"lora_rank": 2}, chat_template=TEMPLATE)
    export = tmp_path / "first" / "model"
    served, merged = load_model(settings(export / "adapter")).network.state_dict(), plain(export).state_dict()
    assert served.keys() == merged.keys() and all(served[name].equal(merged[name]) for name in merged)

    fit(export / "adapter", tmp_path / "second", 1)
    fit(export, tmp_path / "merged", 1)
    assert runs.column(tmp_path / "second", "loss") == pytest.approx(runs.column(tmp_path / "merged", "loss"), abs=1e-4)
    assert json.loads((tmp_path / "second/model/adapter/adapter_config.json").read_text())["r"] == 2
    with sapwood.Policy(export / "adapter") as policy, pytest.raises(ConfigError, match="started from"):
        policy.export(export)


def test_an_adapter_is_evaluated_as_its_merged_model(tiny_model, tmp_path):
    adapted = with_adapter(plain(tiny_model))
    adapted.save_pretrained(folder := tmp_path / "adapter")
    replies = [
        sapwood.Trainer(
            model=model, output=tmp_path / "run", judges=["exact"], rollout={"max_new_tokens": 12}, precision="fp32"
        )
        .best_of_n([{"prompt": "Hello", "answer": "1"}])[0]
        .rollout.leaf.tokens
        for model in (folder, adapted.merge_and_unload(), tiny_model)
    ]
    assert replies[0] == replies[1] != replies[2]


def test_an_adapter_on_the_hub_is_trained_at_the_rate_for_lora(tiny_model, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--adapter"
    with_adapter(plain(tiny_model)).save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for steps in (1, 2):
        train = {"algorithm": "sft", "steps": steps}
        sapwood.Trainer(model="someone/adapter", output=tmp_path / "run", train=train).fit(ROWS)
    assert runs.column(tmp_path / "run", "learning_rate") == [2e-4, 2e-4]


def test_a_script_that_makes_its_model_anew_resumes_unless_the_model_differs(tmp_path):
    def script(steps, seed=0):
        network = tiny.model(seed=seed)
        torch.manual_seed(steps)  # The new adapter's random half differs from one start to the next.
        return fit(with_adapter(network, trained=False), tmp_path / "run", steps, tokenizer=tiny.tokenizer())

    assert not ModelSource(script(1).config.policy).has_trained_adapter
    script(2)
    assert runs.column(tmp_path / "run", "step") == [1, 2]
    with pytest.raises(ConfigError, match="differs in its weights"):
        script(3, seed=1)


def test_the_identity_covers_the_adapter_and_the_tokenizer(tiny_model):
    def weights(**lora):
        torch.manual_seed(lora.pop("seed", 0))
        return model_identity(settings(with_adapter(plain(tiny_model), **lora)))["weights"]

    own = model_identity(settings(tiny_model))
    assert len({own["weights"], weights(), weights(), weights(seed=1), weights(lora_alpha=1)}) == 4
    other = model_identity(settings(tiny_model, tokenizer=tiny.tokenizer(("<a>", "<b>", "<c>"))))
    assert [part for part in own if own[part] != other[part]] == ["tokenizer"]


@pytest.mark.parametrize(
    ("lora", "problem"),
    [
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "also has .*lm_head"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        (None, "another kind"),
    ],
)
def test_an_adapter_that_is_more_than_lora_is_refused(lora, problem, tiny_model, tmp_path):
    network = plain(tiny_model)
    adapted = with_adapter(network, **lora) if lora else get_peft_model(network, IA3Config())
    adapted.save_pretrained(tmp_path / "adapter")
    for model in (adapted, tmp_path / "adapter"):
        with pytest.raises(ConfigError, match=f"^model: only plain LoRA.*{problem}.*merge_and_unload"):
            load_model(settings(model))


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_that_does_not_fit_is_refused(tiny_model, tmp_path):
    base, folder = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "adapter"
    with_adapter(plain(base)).save_pretrained(folder)
    with pytest.raises(ConfigError, match=r"train\.lora_rank: .* its own 2, not 4"):
        sapwood.Policy(folder, lora_rank=4).sample(["Hello"])
    file = folder / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    with pytest.raises(ConfigError, match="does not fit its base model"):
        load_model(settings(folder))
    shutil.rmtree(base)
    with pytest.raises(ConfigError, match=r"the base model in .*adapter_config\.json\): cannot load .*base"):
        sapwood.Policy(folder)


def test_lora_takes_its_targets(tiny_model, tmp_path):
    with sapwood.Policy(tiny_model, lora_rank=2, lora_targets=["q_proj", "mlp.up_proj"], precision="fp32") as policy:
        sample = one_step(policy)
        policy.export(tmp_path / "export")
        assert policy.logprobs([sample])[0] == logprobs(plain(tmp_path / "export"), sample)
    before, after = plain(tiny_model).state_dict(), plain(tmp_path / "export").state_dict()
    assert {name.split(".")[-2] for name in before if not before[name].equal(after[name])} == {"q_proj", "up_proj"}
    with pytest.raises(ConfigError, match=r"lora_targets: .* 'v_prj'\. Did you mean 'v_proj'"):
        sapwood.Policy(tiny_model, lora_rank=2, lora_targets=["q_proj", "v_prj"]).sample(["Hello"])
    with pytest.raises(ConfigError, match="lora_targets: without lora_rank"):
        sapwood.Policy(tiny_model, lora_targets="q_proj")


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_lora_on_a_tied_head_is_refused(tmp_path):
    tied = tiny.save(tmp_path / "tied", tie_word_embeddings=True)
    with pytest.raises(ConfigError, match="lm_head shares its weight"):
        sapwood.Policy(tied, lora_rank=2, lora_targets="lm_head").sample(["Hello"])


def test_a_chat_template_is_used_stored_exported_and_compared(tiny_model, tmp_path):
    (file := tmp_path / "template.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    trainer = fit(tiny_model, tmp_path / "run", 1, chat_template=file)
    assert (
        trainer.config.chat_template == AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template == TEMPLATE
    )
    rendered = sapwood.Policy(tiny_model, chat_template=TEMPLATE).renderer.render([{"role": "user", "content": "Hi"}])
    assert rendered == "user says: Hi<|end|>assistant says: "
    file.write_text(TEMPLATE.replace("says", "writes"))
    with pytest.raises(ConfigError, match="chat_template: the run in"):
        fit(tiny_model, tmp_path / "run", 2, chat_template=file)


@pytest.mark.parametrize(
    ("template", "problem"),
    [("chatml", "neither"), ("{% for %}", "fails on"), ("{{ 1 }}", "does not write"), (False, "data.chat_template")],
)
def test_a_bad_chat_template_is_refused(template, problem, tiny_model):
    with pytest.raises(ConfigError, match=f"^chat_template: .*{problem}"):
        sapwood.Policy(tiny_model, chat_template=template)


def test_a_revision_picks_the_weights_and_the_tokenizer_and_is_named_by_the_adapter(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate({"main": "a" * 40, "old": "b" * 40}.items()):
        folder = Path(tiny.save(repository / "snapshots" / commit, seed=seed))
        (repository / "refs" / branch).write_text(commit)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with sapwood.Policy("someone/tiny", revision="old", lora_rank=2, precision="fp32") as policy:
        assert policy.renderer.tokenizer.chat_template == TEMPLATE
        sample = one_step(policy)
        assert sample.logprobs == logprobs(plain(folder), sample)
        policy.export(tmp_path / "export")
        served = load_model(settings(tmp_path / "export" / "adapter")).network
    assert served.lm_head.weight.equal(plain(folder).lm_head.weight)
    assert model_identity(settings("someone/tiny", revision="old")) == model_identity(settings(folder))


def test_a_loaded_model_without_its_head_is_refused(tiny_model):
    with pytest.raises(ConfigError, match="a LlamaModel cannot write text"):
        validate(PolicySettings, {"model": AutoModelForCausalLM.from_pretrained(tiny_model).model})


def test_frozen_weights_are_not_trained_in_silence(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.get_input_embeddings().requires_grad_(False)
    with pytest.raises(ConfigError, match="some of this model's weights are frozen"):
        validate(PolicySettings, {"model": model})
    # PEFT's merge_and_unload() leaves every weight frozen, which says nothing about what to train.
    assert validate(PolicySettings, {"model": model.requires_grad_(False)}).model == str(Path(tiny_model).resolve())
