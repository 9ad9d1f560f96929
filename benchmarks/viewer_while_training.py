"""Whether watching a run slows it: one run's steps, with the overview open and closed by turns.

The model is tiny and random, so that every step is CPU-bound and every poll of the page finds news to draw. The viewer
and Chromium share the run's cores. Its learning rate is 0, so that every step does the same kind of work.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import random_models
from store_scale import browser_page, viewer

from sapwood.monitor.history import read_history

JOB = """
model: model
output: run
data: {train: rows.jsonl}
judges: ["judge.py:varied"]
rollout: {group_size: 8, max_new_tokens: 128}
train: {steps: 1000000, prompts_per_step: 4, learning_rate: 0}
"""


def steps_done(folder):
    return sum(1 for _ in read_history(folder / "run" / "metrics.jsonl"))


def wait_for_a_step(folder, training):
    before = steps_done(folder)
    while (now := steps_done(folder)) == before:
        assert training.poll() is None, "the run has stopped"
        time.sleep(0.02)
    return now, time.perf_counter()


def cpu_seconds(training):
    """Of the viewer's server, and of the browser with its driver."""
    seconds = [0.0, 0.0]
    for child in psutil.Process().children():
        if child.pid != training.pid:
            for process in (child, *child.children(recursive=True)):
                seconds[child.exe() != psutil.Process().exe()] += sum(process.cpu_times()[:4])
    return seconds


def compare(folder, training, turns, seconds):
    spent = defaultdict(list)
    with viewer(folder / "run") as url, browser_page() as page:
        for turn in range(turns):
            for state in ("closed", "open")[:: -1 if turn % 2 else 1]:
                page.goto(f"{url}/#overview" if state == "open" else "about:blank")
                time.sleep(1)  # opening the page is not following the run
                (first, start), before = wait_for_a_step(folder, training), cpu_seconds(training)
                time.sleep(seconds)
                last, end = wait_for_a_step(folder, training)
                server, browser = ((now - then) / (end - start) for now, then in zip(cpu_seconds(training), before))
                spent[state].append((end - start) / (last - first))
                print(
                    f"{state}: {spent[state][-1]:.3f} s a step; of a core, server {server:.1%}, browser {browser:.1%}"
                )
    closed, watched = (sum(spent[state]) / turns for state in ("closed", "open"))
    print(f"A step takes {closed:.3f} s, and {watched:.3f} s while it is watched: {watched / closed - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=6, help="of each measurement")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        random_models.save_model("tiny", None, folder / "model")
        random_models.save_rows(1000, folder / "rows.jsonl")
        (folder / "judge.py").write_text("def varied(completion):\n    return len(completion) % 7 / 7\n")
        (folder / "job.yaml").write_text(JOB)
        command = [sys.executable, "-m", "sapwood", "run", folder / "job.yaml"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as training:
            try:
                wait_for_a_step(folder, training)
                compare(folder, training, options.turns, options.seconds)
            finally:
                training.kill()


if __name__ == "__main__":
    main()
