"""What the loop costs and gains: the dry run's speed, overlap, partial rollouts, and memory over many steps."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import psutil
from against_trl import varied

import sapwood

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = [
    {"prompt": [{"role": "user", "content": json.loads(line)["question"]}]}
    for line in (ROOT / "examples/sums/train.jsonl").read_text().splitlines()
]


def steps_of(steps, judge=varied, model=MODEL, prompts=4, **settings):
    """The metrics of a run. Its learning rate is 0, so that every step does the same kind of work."""
    train = {"steps": steps, "prompts_per_step": prompts, "learning_rate": 0}
    with tempfile.TemporaryDirectory() as output, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        sapwood.Trainer(model=model, output=output, judges=[judge], train=train, **settings).fit(SUMS)
        return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def total(rows, key):
    return sum(row[key] for row in rows)


def dev():
    good = json.dumps({"question": "What is 59 + 63?", "answer": "122"}) + "\n"
    cases = {
        "a misspelt key": ("", ["train.step=1"]),
        "a row with no answer, the last of 100,000": ('{"question": "?"}', []),
        "a row too long for the context, the last of 100,000": (
            json.dumps({"question": "a " * 9000, "answer": "1"}),
            [],
        ),
    }
    for name, (last, overrides) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rows.jsonl").write_text(good * 99_999 + last)
            Path(folder, "job.yaml").write_text(f"model: {MODEL}\ndata: {{train: rows.jsonl}}\njudges: [math]")
            started = time.perf_counter()
            command = [sys.executable, "-m", "sapwood", "dev", f"{folder}/job.yaml", *overrides]
            assert subprocess.run(command, capture_output=True).returncode == 2
            print(f"dev reports {name} in {time.perf_counter() - started:.2f} s")


def overlap():
    rollout = {"max_new_tokens": 8}
    unjudged = steps_of(4, rollout=rollout)[1:]
    seconds = total(unjudged, "step_seconds") / len(unjudged)
    print(
        f"sampling and training take {seconds:.2f} s, of which the store {total(unjudged, 'store_seconds') / 3:.4f} s"
    )

    async def slow(completions):
        await asyncio.sleep(seconds)
        return varied(completions)

    paces = []
    for offset, steps in ((0, 6), (1, 24)):
        rows = steps_of(steps, slow, rollout=rollout, synchronizer={"sync_offset": offset})
        paces.append(total(rows, "step_seconds") / steps)
        print(f"sync_offset {offset}: {paces[-1]:.2f} s a step, over all {steps} steps")
    print(f"overlap gains {paces[0] / paces[1]:.2f}x")


def partial():
    paces = []
    for extra in (0, 4):
        rows = steps_of(7, prompts=4, rollout={"max_new_tokens": 256, "group_size": 4, "partial": extra})[1:]
        paces.append(total(rows, "trained_tokens") / total(rows, "step_seconds"))
        means = {key: round(total(rows, key) / len(rows), 2) for key in ("step_seconds", "reply_length", "staleness")}
        print(f"partial {extra}: {paces[-1]:.0f} trained tokens/s, {means}")
    print(f"partial rollouts gain {paces[1] / paces[0]:.2f}x")


def memory():
    sys.path.append(str(ROOT / "tests"))
    import tiny

    held = {}

    async def noting(completions, trainer_state):
        held[trainer_state.global_step + 1] = psutil.Process().memory_info().rss / 2**20
        return varied(completions)

    with tempfile.TemporaryDirectory() as folder:
        steps_of(1000, noting, tiny.save(folder), prompts=2, rollout={"max_new_tokens": 8, "group_size": 4})
    print(", ".join(f"step {step}: {held[step]:.0f} MiB" for step in (10, 100, 250, 500, 750, 1000)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dev, overlap, partial, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        parts[name]()
