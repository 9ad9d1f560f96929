"""What the default learning rates learn on the quickstart's sums, and whether the export is the model that was scored.

python benchmarks/learning_rates.py sft dpo grpo
python benchmarks/learning_rates.py sft --lora-rank 16 --learning-rate 1e-5 --precision fp32
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = Path(__file__).resolve().parents[1] / "examples" / "sums"
STEPS = {"sft": 10, "dpo": 10, "grpo": 20}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rows_for(algorithm, split):
    """SFT imitates the bare answer, and DPO prefers it to one in a sentence."""
    rows = read(SUMS / f"{split}.jsonl")
    if algorithm == "sft":
        return [{"prompt": row["question"], "completion": row["answer"]} for row in rows]
    if algorithm == "dpo":
        return [{"prompt": r["question"], "chosen": r["answer"], "rejected": f"It is {r['answer']}."} for r in rows]
    return rows


@torch.no_grad()
def plain_sft_loss(folder, rows):
    """By transformers alone, in bf16."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokenizer, losses = AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        messages = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0].float()
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none").tolist()
    return sum(losses) / len(losses)


def measure(algorithm, seed, options):
    train = {"algorithm": algorithm, "steps": STEPS[algorithm], "prompts_per_step": 8, "lora_rank": options.lora_rank}
    if options.learning_rate:
        train["learning_rate"] = options.learning_rate
    sampling = {"judges": ["math"], "rollout": {"max_new_tokens": 16}} if algorithm == "grpo" else {}
    figure, held_out = "accuracy" if sampling else "loss", rows_for(algorithm, "test")
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        trainer = sapwood.Trainer(
            model=MODEL, output=output, seed=seed, precision=options.precision, train=train, **sampling
        )
        trainer.fit(rows_for(algorithm, "train"), held_out)
        before, after = (row[figure] for row in read(Path(output, "evals.jsonl")))
        line = f"{algorithm} at {trainer.config.train.learning_rate:g}, seed {seed}: "
        line += f"held-out {figure} {before:.3f} to {after:.3f}"
        if algorithm == "sft":
            line += f"; the export in bf16 {plain_sft_loss(Path(output, 'model'), held_out):.3f}"
        if sampling:
            line += f"; the export {trainer.evaluate(held_out)['accuracy']:.3f}"
    print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algorithms", nargs="+", choices=STEPS)
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--precision", choices=["bf16", "fp32", "auto"], default="bf16")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for name in arguments.algorithms:
        for number in arguments.seeds:
            measure(name, number, arguments)
