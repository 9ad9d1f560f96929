"""Three real steps on each side, so that the policy has left the reference when the last is compared."""

import datasets
import pytest
import torch
import transformers
import trl

import tiny

STEPS = 3
# TRL also trains what a template writes after the end token, which no policy can sample.
TEMPLATE = tiny.CHAT_TEMPLATE.replace("<|end|>\n{% endfor %}", "<|end|>{% endfor %}")
MARKING_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}{{ '\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|end|>{% endgeneration %}{% else %}{{ message.content }}<|end|>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def turns(*texts, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def as_chat(row):
    return {key: turns(text, first="user" if key == "prompt" else "assistant") for key, text in row.items()}


def with_trl(kind, model, rows, folder, **settings):
    gradients = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
            gradients.append({name: weight.grad.clone() for name, weight in trained})

    arguments = getattr(trl, f"{kind}Config")(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(rows),
        max_steps=STEPS,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Recorder()]
    )
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row], gradients


def assert_same(run, log, gradients):
    losses = [row["loss"] for row in log]
    assert len(set(losses)) == STEPS
    assert run.column("loss") == pytest.approx(losses, abs=2e-4)
    for ours, theirs in zip(run.gradients, gradients, strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize("chat", [False, True], ids=["plain text", "chat"])
def test_dpo_has_the_losses_and_gradients_of_trl(fit, model_with, pairs, tmp_path, chat):
    model, rows = model_with(TEMPLATE if chat else None), list(map(as_chat, pairs)) if chat else pairs
    log, gradients = with_trl("DPO", model, rows, tmp_path, beta=0.3)
    for budget in (None, 8):
        train = {"steps": STEPS, "dpo_beta": 0.3, "max_grad_norm": None, "tokens_per_pass": budget}
        assert_same(run := fit("dpo", rows, model=model, train=train), log, gradients)
        assert run.column("pair_margin") == pytest.approx([row["rewards/margins"] for row in log], abs=2e-3)
        assert run.column("pair_accuracy")[1:] == [row["rewards/accuracies"] for row in log[1:]]


@pytest.mark.parametrize("chat", [False, True], ids=["plain text", "chat"])
def test_sft_has_the_losses_and_gradients_of_trl(fit, model_with, pairs, tmp_path, chat):
    rows = [{"prompt": pair["prompt"], "completion": pair["rejected"]} for pair in pairs]
    model, rows = model_with(TEMPLATE if chat else None), list(map(as_chat, rows)) if chat else rows
    run = fit("sft", rows, model=model, train={"steps": STEPS, "max_grad_norm": None, "adam_betas": (0.5, 0.9)})
    assert_same(run, *with_trl("SFT", model, rows, tmp_path, adam_beta1=0.5, adam_beta2=0.9))


def test_a_conversation_trains_the_assistant_alone_as_trl_can(fit, model_with, tmp_path):
    rows = [{"messages": turns("Hi", "Hello", "Count", "1 2 3", "More", "4")}, {"messages": turns("Hi", "Good day")}]
    model = model_with(MARKING_TEMPLATE)
    run = fit("sft", rows, model=model, train={"steps": STEPS, "max_grad_norm": None, "tokens_per_pass": 16})
    assert_same(run, *with_trl("SFT", model, rows, tmp_path, assistant_only_loss=True))
