"""Seconds of training until the quickstart's held-out accuracy reaches 70%, on Sapwood and on TRL.

Both take the quickstart's settings: 8 prompts x 8 replies of up to 16 tokens a step, GRPO at a constant rate of 1e-5,
and the `math` judge. Accuracy is greedy, and is measured every five steps. Loading and evaluating are not timed.
TRL is tried with bf16 weights, which are faster, and with fp32 weights, which keep small updates.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

from against_trl import apart, correct

import sapwood

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MODEL, TARGET, EVERY = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.7, 5
PROMPTS, GROUP, NEW_TOKENS, LEARNING_RATE = 8, 8, 16, 1e-5
SIDES = ("sapwood", "trl-bfloat16", "trl-float32")


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def rows_of(split):
    rows = read(EXAMPLES / "sums" / f"{split}.jsonl")
    return [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]


def sapwood_curve(seed, steps, output):
    """The step, the seconds of training so far and the accuracy, at each evaluation."""
    sapwood.Trainer(
        model=MODEL,
        output=output,
        seed=seed,
        judges=["math"],
        rollout={"group_size": GROUP, "max_new_tokens": NEW_TOKENS},
        train={"steps": steps, "prompts_per_step": PROMPTS, "learning_rate": LEARNING_RATE},
        eval={"every": EVERY},
    ).fit(rows_of("train"), rows_of("test"))
    seconds = [row["step_seconds"] for row in read(Path(output, "metrics.jsonl"))]
    return [(row["step"], sum(seconds[: row["step"]]), row["accuracy"]) for row in read(Path(output, "evals.jsonl"))]


def greedy_accuracy(model, tokenizer):
    rows = rows_of("test")
    chats = [row["prompt"] for row in rows]
    padding = {"padding": True, "tokenizer_kwargs": {"padding_side": "left"}}
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt", **padding)
    tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True)
    replies = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return sum(sapwood.judges.math(completion=text, answer=row["answer"]) for text, row in zip(replies, rows)) / len(
        rows
    )


def trl_curve(seed, steps, output, dtype):
    import datasets
    import transformers
    import trl

    curve, seconds = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, _, state, control, model, processing_class, **__):
            seconds.append(time.perf_counter() - self.start)
            if state.global_step % EVERY == 0:
                curve.append((state.global_step, sum(seconds), greedy_accuracy(model, processing_class)))
                control.should_training_stop |= curve[-1][2] >= TARGET

    settings = trl.GRPOConfig(
        output_dir=output,
        seed=seed,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": dtype},
        per_device_train_batch_size=16,
        gradient_accumulation_steps=PROMPTS * GROUP // 16,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        loss_type="grpo",
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trl.GRPOTrainer(MODEL, correct, settings, datasets.Dataset.from_list(rows_of("train")), callbacks=[Clock()]).train()
    return curve


def measure(side, seed, steps):
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        if side == "sapwood":
            return sapwood_curve(seed, steps, output)
        return trl_curve(seed, steps, output, side.removeprefix("trl-"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", default=SIDES, help=", ".join(SIDES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=30, help="the most that a side may take")
    options = parser.parse_args()
    for seed in options.seeds:
        for side in options.sides:
            curve = apart(measure, side, seed, options.steps)
            reached = next((f"{seconds:.0f} s" for _, seconds, accuracy in curve if accuracy >= TARGET), "not reached")
            points = ", ".join(f"{accuracy:.0%} at step {step} ({seconds:.0f} s)" for step, seconds, accuracy in curve)
            print(f"seed {seed}, {side}: {reached}. {points}", flush=True)
