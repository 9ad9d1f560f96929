"""GRPO on Sapwood and on TRL, side by side: trained reply tokens per second, peak memory and share of peak arithmetic.

Each side of each workload runs in a process of its own, one after the other. The first step is
warm-up and is left out, and the slowest and fastest of the rest give the range. With a GPU
the models are random ones of 0.5B and 1.5B, and TRL is tried in each of its ways to generate, with the largest
micro-batch that fits. The small shapes of other families write 64 tokens a reply, in micro-batches of 4 for TRL.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import random_models
from arithmetic import Arithmetic, cpu_name, peak_flops, synchronise

GROUP, LEARNING_RATE = 8, 1e-6
CPU_MODEL, CPU_STEPS, GPU_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 6
TRL_GENERATION = {
    "generate": {},
    "continuous": {"use_transformers_continuous_batching": True},
    "vllm": {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048},
}


@dataclass(frozen=True)
class Workload:
    shots: int
    new_tokens: int
    real_judge: bool
    trl_micro_batch: int
    prompts: int = 4


WORKLOADS = {
    "plain": Workload(shots=0, new_tokens=128, real_judge=False, trl_micro_batch=8),
    "few-shot": Workload(shots=5, new_tokens=128, real_judge=False, trl_micro_batch=2),
    "math": Workload(shots=0, new_tokens=256, real_judge=True, trl_micro_batch=8),
    "many-prompts": Workload(shots=0, new_tokens=128, real_judge=False, trl_micro_batch=8, prompts=128),
    "long-replies": Workload(shots=0, new_tokens=1000, real_judge=False, trl_micro_batch=2),
}
USUAL_WORKLOADS = ["plain", "few-shot", "math"]
FAMILY_FLAGS = {"new_tokens": 64, "trl_micro_batch": 4}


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


def run_sapwood(options, rows, workload, output):
    import sapwood

    train = {"steps": options.steps, "prompts_per_step": workload.prompts, "lora_rank": options.lora_rank}
    sapwood.Trainer(
        model=options.model,
        output=output,
        judges=[sapwood.judges.math if workload.real_judge else varied],
        data={"shuffle": False},
        rollout={"group_size": GROUP, "max_new_tokens": workload.new_tokens},
        train={"algorithm": "grpo", "learning_rate": LEARNING_RATE, **train},
    ).fit(rows)
    metrics = [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]
    return [(row["step_seconds"], row["sampled_tokens"], row["trained_tokens"]) for row in metrics]


def correct(completions, answer, **_):
    import sapwood

    return [sapwood.judges.math(completion=c[0]["content"], answer=a) for c, a in zip(completions, answer)]


def trl_dtype():
    import torch

    capabilities = torch.cpu.get_capabilities()
    bf16 = torch.cuda.is_available() or any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if bf16 else torch.float32


def trl_steps(model, rows, workload, output, settings, **arguments):
    """The seconds and the reply tokens of each step of TRL's GRPO. `arguments` are for its trainer."""
    import datasets
    import torch
    import transformers
    import trl

    tokens, ends = [], []

    def reward(completions, completion_ids, **columns):
        tokens.append(sum(map(len, completion_ids)))
        return (correct if workload.real_judge else varied)(completions, **columns)

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            synchronise()
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    config = trl.GRPOConfig(
        output_dir=output,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * GROUP // workload.trl_micro_batch,
        num_generations=GROUP,
        max_completion_length=workload.new_tokens,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trl.GRPOTrainer(model, reward, config, datasets.Dataset.from_list(rows), callbacks=[Clock()], **arguments).train()
    return [(end - start, count) for start, end, count in zip(ends, ends[1:], tokens)]


def run_trl(options, rows, workload, output):
    import peft

    workload = replace(workload, trl_micro_batch=options.trl_micro_batch or workload.trl_micro_batch)
    generation = TRL_GENERATION[options.trl_generation or "generate"]
    settings = {"max_steps": options.steps, "model_init_kwargs": {"dtype": trl_dtype()}, **generation}
    lora = peft.LoraConfig(r=options.lora_rank, target_modules="all-linear") if options.lora_rank else None
    steps = trl_steps(options.model, rows, workload, output, settings, peft_config=lora)
    return [(seconds, count, count) for seconds, count in steps]


def measure(options):
    """One side of one workload, in this process."""
    (name,) = options.workloads
    workload = replace(WORKLOADS[name], new_tokens=options.new_tokens or WORKLOADS[name].new_tokens)
    prompts = workload.prompts
    rows = gsm8k_rows(options.data, workload.shots, options.steps * prompts)
    run = {"sapwood": run_sapwood, "trl": run_trl}[options.side]
    with tempfile.TemporaryDirectory() as output:
        steps = run(options, rows, workload, output)[1:]
    seconds, sampled, trained = map(sum, zip(*steps))

    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    arithmetic = Arithmetic(options.model)
    flops = sum(
        arithmetic.step(rows[index * prompts :][:prompts], prompts * GROUP, *tokens)
        for index, (_, *tokens) in enumerate(steps, start=1)
    )
    rates = [count / step_seconds for step_seconds, _, count in steps]
    return {
        "step_seconds": seconds / len(steps),
        "sampled_per_second": sampled / seconds,
        "trained_per_second": trained / seconds,
        "slowest": min(rates),
        "fastest": max(rates),
        "peak_gib": peak / 2**30,
        "useful_tflops": flops / seconds / 1e12,
    }


def run_side(name, **flags):
    """The figures from a new process, or None, and what it wrote to standard error."""
    arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items() if value]
    child = subprocess.run([sys.executable, __file__, name, *arguments], capture_output=True, text=True)
    lines = [line for line in child.stdout.splitlines() if line.startswith('{"step_seconds"')]
    return json.loads(lines[-1]) if lines else None, child.stderr


def run_trl_settings(name, generations, largest, **flags):
    """For each way to generate that runs here, its figures at the largest micro-batch that fits."""
    for generation in generations:
        micro_batch = largest
        while True:
            figures, errors = run_side(
                name, side="trl", trl_generation=generation, trl_micro_batch=micro_batch, **flags
            )
            if figures or "out of memory" not in errors or micro_batch == 1:
                break
            micro_batch //= 2
        if figures:
            yield f"trl ({generation}, micro-batches of {micro_batch})", figures
        else:
            print(f"TRL did not run with {generation}:", errors, sep="\n", file=sys.stderr)


def compare(options, gpu, **flags):
    """Prints a table for one model. Returns whether TRL ran in every workload."""
    speeds = "s a step | sampled tokens/s | trained tokens/s | slowest step | fastest step"
    print(f"| workload | side | {speeds} | peak GiB | useful TFLOP/s | of peak |")
    print("|---" * 10 + "|")
    flags = {"new_tokens": options.new_tokens, "lora_rank": options.lora_rank} | flags
    micro_batch = flags.pop("trl_micro_batch", None)

    def show(name, side, figures):
        share = figures["useful_tflops"] / options.peak_tflops
        print(f"| {name} | {side} |", *(f"{value:.2f} |" for value in figures.values()), f"{share:.1%} |", flush=True)

    generations = [way for way in TRL_GENERATION if way != "vllm" or find_spec("vllm")] if gpu else ["generate"]
    generations = [options.trl_generation] if options.trl_generation else generations
    generations = [] if options.alone else generations
    complete = True
    for name in options.workloads:
        largest = options.trl_micro_batch or (32 if gpu else micro_batch or WORKLOADS[name].trl_micro_batch)
        ours, errors = run_side(name, side="sapwood", **flags)
        if not ours:
            sys.exit(errors)
        show(name, "sapwood", ours)
        peers = []
        for side, figures in run_trl_settings(name, generations, largest, **flags):
            show(name, side, figures)
            peers.append(figures)
        if peers:
            fastest = max(peers, key=lambda figures: figures["trained_per_second"])
            print(f"| {name} | ratio |", *(f"{ours[key] / fastest[key]:.2f}x |" for key in ours), "|", flush=True)
        complete &= bool(peers) or options.alone
    return complete


def apart(function, *arguments):
    """In a new process, so that this one holds no memory, on a device or off it, while the sides run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def gpu_name():
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def main(options):
    # Both sides get one GPU, and vLLM sends no statistics.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    gpu = apart(gpu_name)
    options.peak_tflops = options.peak_tflops or apart(peak_flops) / 1e12
    print(f"{gpu or cpu_name()}, with a peak of {options.peak_tflops:.3g} TFLOP/s\n")
    shapes = options.shape or (["0.5B", "1.5B"] if gpu and not options.model else [])
    # A random model answers nothing, so the real judge would leave nothing to train on.
    options.workloads = options.workloads or [
        name for name in USUAL_WORKLOADS if not (shapes and WORKLOADS[name].real_judge)
    ]
    steps = options.steps or (GPU_STEPS if gpu else CPU_STEPS)
    if not shapes:
        return compare(options, gpu, model=options.model or CPU_MODEL, data=options.data, steps=steps)
    complete = True
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            apart(random_models.save_model, shape, options.tokenizer, folder)
            prompts = max(WORKLOADS[name].prompts for name in options.workloads)
            random_models.save_rows(steps * prompts + 5, made_up := Path(folder, "rows.jsonl"))
            print(f"Random weights, {shape}\n")
            data = options.data if options.tokenizer else made_up
            flags = FAMILY_FLAGS if shape in random_models.FAMILIES else {}
            complete &= compare(options, gpu, model=folder, data=data, steps=steps, **flags)
            print()
    return complete


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", help=f"on a CPU, {CPU_MODEL} by default")
    models.add_argument("--shape", action="append", choices=random_models.SHAPES, help="a model with random weights")
    parser.add_argument("--tokenizer", help="for random models. Without it, the tokenizer and the rows are made up")
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K's train.jsonl, or its hub name")
    parser.add_argument("--steps", type=int, help=f"a side, warm-up included: {CPU_STEPS}, or {GPU_STEPS} on a GPU")
    parser.add_argument("--peak-tflops", type=float, help="by default it is measured with a large product")
    parser.add_argument("--trl-generation", choices=TRL_GENERATION, help="try only this one")
    parser.add_argument("--trl-micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32], help="the largest to try")
    parser.add_argument("--new-tokens", type=int, help="the most in a reply, in place of the workload's")
    parser.add_argument("--lora-rank", type=int, help="train an adapter of this rank on both sides")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--side", choices=["sapwood", "trl"], help="run one side and print JSON")
    options = parser.parse_args(arguments)
    if set(options.workloads) - set(WORKLOADS):
        parser.error(f"the workloads are {', '.join(WORKLOADS)}")
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2, as the first is not timed")
    if options.side:
        options.model, options.steps = options.model or CPU_MODEL, options.steps or CPU_STEPS
    return options


if __name__ == "__main__":
    options = parse()
    if options.side:
        print(json.dumps(measure(options)))
    elif not main(options):
        sys.exit("TRL did not run in every workload, so some have no ratio.")
