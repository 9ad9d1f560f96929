"""What each piece of `sapwood/support/tuning.py`, and each hand-written gradient, is worth in time and in peak memory.

For each piece, two fresh processes open the same policy, and one has the piece switched off. They take the same
training steps in turns, so a machine that drifts slows both. A piece stays if removing it costs 3% or more.

    python benchmarks/tuning.py                              # every piece, in under four minutes
    python benchmarks/tuning.py creep_guard --seconds 200    # a longer look at one, which slow creep needs
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from importlib import import_module
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORTH_KEEPING = 0.03
ENDING_SECONDS = 3


def nothing(*_):
    pass


@contextmanager
def no_change():
    yield


def plain_norm(inputs, norm):
    return import_module("torch.nn.functional").rms_norm(inputs, inputs.shape[-1:], norm.weight, norm.variance_epsilon)


def plain_gate(gate, up):
    return import_module("torch.nn.functional").silu(gate) * up


def unfused_linear(inputs, other, weight, bias, operation):
    return getattr(import_module("sapwood.support.tuning").onednn_linear(inputs, weight, bias), f"{operation}_")(other)


# For each piece: the workload that it is meant for, the name to replace, and what takes its place.
PIECES = {
    "garbage_collector": ("short", "support.tuning:collecting_rarely", no_change),
    "spinning": ("busy", None, None),
    "helper_threads": ("short", "support.tuning:dismiss_helper_threads", nothing),
    "keep_freed_memory": ("short", "support.tuning:keep_freed_memory", nothing),
    "return_freed_memory": ("short", "support.tuning:return_freed_memory", nothing),
    "creep_guard": ("ragged", "support.tuning:CreepGuard.check", nothing),
    "onednn_sampling": ("short", "support.tuning:onednn_takes", nothing),
    "onednn_fused_outputs": ("short", "support.tuning:onednn_linear_with", unfused_linear),
    "onednn_fp32_training": ("fp32", "policy.model.linear:_Linear.apply", "linear"),
    "rms_norm": ("long", "policy.model.llama:_normalise", plain_norm),
    "gate": ("long", "policy.model.linear:_Gate.apply", plain_gate),
}
# The policy's settings, the prompts in a step, their range of lengths, the replies to each, and their length.
WORKLOADS = {
    "short": ({}, 4, (40, 56), 8, 16),
    "ragged": ({}, 2, (40, 500), 4, 8),  # Each step has new shapes.
    "busy": ({}, 2, (40, 56), 8, 8),  # Other processes keep every core busy, as judges would.
    "fp32": ({"precision": "fp32"}, 2, (40, 56), 8, 8),
    "long": ({"lora_rank": 16}, 2, (400, 416), 2, 4),
}


def switch_off(piece):
    """Call it before the policy's modules are imported, since they bind the names of `tuning`."""
    _, target, replacement = PIECES[piece]
    if piece == "spinning":
        del os.environ["GOMP_SPINCOUNT"]
        return
    if replacement == "linear":
        replacement = import_module("torch.nn.functional").linear
    module, _, path = target.partition(":")
    owner, (*outer, name) = import_module(f"sapwood.{module}"), path.split(".")
    owner = getattr(owner, outer[0]) if outer else owner
    getattr(owner, name)  # A piece that is gone must not be reported as worthless.
    setattr(owner, name, replacement)


def work(model, workload, pieces):
    """One of the two processes. It takes a step for each line that it reads, and answers with the step's seconds."""
    import sapwood

    for piece in pieces:
        switch_off(piece)
    policy_class = sapwood.Policy
    import psutil
    import torch

    torch.ones(10**6).exp()  # A script that has computed anything has an OpenMP team on its own thread.
    settings, prompts, prompt_lengths, replies, reply_length = WORKLOADS[workload]
    draws = random.Random(0)
    with policy_class(model, device="cpu", **settings) as policy, tempfile.TemporaryDirectory() as folder:
        print(time.process_time(), flush=True)
        while sys.stdin.readline().strip():
            lengths = [draws.randrange(*prompt_lengths) for _ in range(prompts)]
            batch = [draws.choices(range(32, 250), k=length) for length in lengths]
            started = time.perf_counter()
            samples = [one for group in policy.sample(batch, replies, max_new_tokens=reply_length) for one in group]
            policy.forward_backward(samples, [(-1.0) ** index for index in range(len(samples))])
            policy.optim_step(learning_rate=1e-7)
            print(time.perf_counter() - started, flush=True)
        policy.export(folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([peak, psutil.Process().memory_info().rss]), flush=True)


@contextmanager
def running(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, *arguments], env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def answer(process):
    if not (line := process.stdout.readline()):
        sys.exit("A worker failed.")
    return json.loads(line)


def step(process):
    print("step", file=process.stdin)
    return answer(process)


def compare(piece, model, seconds):
    """The relative cost of doing without the piece, by metric, and that of each timed step."""
    deadline, workload = time.monotonic() + seconds - ENDING_SECONDS, PIECES[piece][0]
    worker = [__file__, "--model", model, "--worker", workload]
    with running(*worker) as tuned, running(*worker, piece) as plain:
        start = answer(plain) / answer(tuned)
        with ExitStack() as others:
            for _ in os.sched_getaffinity(0) if workload == "busy" else ():
                others.enter_context(running("-c", "while True: pass"))
            ratios, round_seconds = [], 0
            while len(ratios) < 3 or time.monotonic() + round_seconds < deadline:
                times = {process: step(process) for process in ((tuned, plain) if len(ratios) % 2 else (plain, tuned))}
                ratios.append(times[plain] / times[tuned])
                round_seconds = sum(times.values())
        for process in (tuned, plain):
            print(file=process.stdin)
        peak, afterwards = (without / with_it for without, with_it in zip(answer(plain), answer(tuned)))
    steps = [ratio - 1 for ratio in ratios[1:]]  # The first step builds the kernels.
    return {"step": median(steps), "start": start - 1, "peak": peak - 1, "closed": afterwards - 1}, steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pieces", nargs="*", help=f"Any of: {', '.join(PIECES)}.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seconds", type=float, default=225, help="For all the pieces together.")
    parser.add_argument("--worker", choices=WORKLOADS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.pieces) - set(PIECES):
        parser.error(f"there is no piece {min(unknown)!r}")
    if options.worker:
        return work(options.model, options.worker, options.pieces)

    pieces, deadline = options.pieces or list(PIECES), time.monotonic() + options.seconds
    print("The cost of removing each piece: in a step's time, CPU time to start, peak memory, and memory once closed.")
    print(f"{'piece':<22}{'step':>8}{'start':>8}{'peak':>8}{'closed':>8}  {'verdict':<8}steps")
    for done, piece in enumerate(pieces):
        costs, steps = compare(piece, options.model, (deadline - time.monotonic()) / (len(pieces) - done))
        # Only the garbage collector acts before the first step. For the others, that column shows the noise.
        judged = [costs["step"], costs["peak"], costs["start"] * (piece == "garbage_collector")]
        verdict = "keep" if max(judged) >= WORTH_KEEPING else "remove"
        spread = f"{len(steps)}, from {min(steps):+.1%} to {max(steps):+.1%}"
        print(f"{piece:<22}{''.join(f'{cost:>+8.1%}' for cost in costs.values())}  {verdict:<8}{spread}", flush=True)


if __name__ == "__main__":
    main()
