"""GRPO on Sapwood and on TRL, side by side: trained reply tokens per second, and peak memory.

Each side of each workload runs in a process of its own, one after the other. The first step is
warm-up and is left out.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

PROMPTS, GROUP, LEARNING_RATE = 4, 8, 1e-6


@dataclass(frozen=True)
class Workload:
    shots: int
    new_tokens: int
    real_judge: bool
    trl_micro_batch: int


WORKLOADS = {
    "plain": Workload(shots=0, new_tokens=128, real_judge=False, trl_micro_batch=8),
    "few-shot": Workload(shots=5, new_tokens=128, real_judge=False, trl_micro_batch=2),
    "math": Workload(shots=0, new_tokens=256, real_judge=True, trl_micro_batch=8),
}


def gsm8k_rows(source, shots, count):
    if Path(source).is_file():
        rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    else:
        import datasets

        rows = datasets.load_dataset(source, "main", split="train").to_list()
    examples = []
    for row in rows[-shots:] if shots else []:
        examples += [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    return [
        {"prompt": [*examples, {"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in rows[:count]
    ]


def varied(completions, **_):
    """A reward that differs between replies, so that no group can be skipped."""
    return [zlib.crc32(reply[0]["content"].encode()) / 2**32 for reply in completions]


def run_sapwood(model, rows, workload, steps, output):
    import sapwood

    sapwood.Trainer(
        model=model,
        output=output,
        judges=[sapwood.judges.math if workload.real_judge else varied],
        data={"shuffle": False},
        rollout={"group_size": GROUP, "max_new_tokens": workload.new_tokens},
        train={"algorithm": "grpo", "steps": steps, "prompts_per_step": PROMPTS, "learning_rate": LEARNING_RATE},
    ).fit(rows)
    metrics = [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]
    return [(row["step_seconds"], row["sampled_tokens"], row["trained_tokens"]) for row in metrics]


def run_trl(model, rows, workload, steps, output):
    import datasets
    import torch
    import transformers
    import trl

    tokens, ends = [], []

    def reward(completions, completion_ids, answer, **_):
        tokens.append(sum(map(len, completion_ids)))
        if not workload.real_judge:
            return varied(completions)
        import sapwood

        return [sapwood.judges.math(completion=c[0]["content"], answer=a) for c, a in zip(completions, answer)]

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    gpu = torch.cuda.is_available()
    capabilities = torch.cpu.get_capabilities()
    bf16 = gpu or any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    micro_batch = PROMPTS * GROUP if gpu and not workload.shots else workload.trl_micro_batch
    settings = trl.GRPOConfig(
        output_dir=output,
        use_cpu=not gpu,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.bfloat16 if bf16 else torch.float32},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=workload.new_tokens,
        learning_rate=LEARNING_RATE,
        max_steps=steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    dataset = datasets.Dataset.from_list(rows)
    trl.GRPOTrainer(model, reward_funcs=reward, args=settings, train_dataset=dataset, callbacks=[Clock()]).train()
    return [(end - start, count, count) for start, end, count in zip(ends, ends[1:], tokens)]


def measure(options):
    """One side of one workload, in this process."""
    (name,) = options.workloads
    workload = WORKLOADS[name]
    rows = gsm8k_rows(options.data, workload.shots, options.steps * PROMPTS)
    run = {"sapwood": run_sapwood, "trl": run_trl}[options.side]
    with tempfile.TemporaryDirectory() as output:
        steps = run(options.model, rows, workload, options.steps, output)[1:]
    seconds, sampled, trained = map(sum, zip(*steps))

    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    return {
        "step_seconds": seconds / len(steps),
        "sampled_per_second": sampled / seconds,
        "trained_per_second": trained / seconds,
        "peak_gib": peak / 2**30,
    }


def compare(options):
    print("| workload | side | s a step | sampled tokens/s | trained tokens/s | peak GiB |\n|---|---|---|---|---|---|")
    for name in options.workloads:
        results = {}
        for side in ("trl", "sapwood"):
            arguments = ["--side", side, "--model", options.model, "--data", options.data, f"--steps={options.steps}"]
            child = subprocess.run([sys.executable, __file__, name, *arguments], capture_output=True, text=True)
            if child.returncode:
                sys.exit(child.stderr)
            results[side] = json.loads(child.stdout.splitlines()[-1])
            print(f"| {name} | {side} |", *(f"{value:.2f} |" for value in results[side].values()), flush=True)
        ratios = (
            f"{ours / theirs:.2f}x |" for ours, theirs in zip(results["sapwood"].values(), results["trl"].values())
        )
        print(f"| {name} | ratio |", *ratios, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K's train.jsonl, or its hub name")
    parser.add_argument("--steps", type=int, default=3, help="steps a side, warm-up included")
    parser.add_argument("--side", choices=["sapwood", "trl"], help="run one side and print JSON")
    options = parser.parse_args()
    if options.side:
        print(json.dumps(measure(options)))
    else:
        compare(options)
