"""The GPU's tests and then its benchmarks, in the present environment, with no network and in under eight minutes.

Each job has its share of the time, and what earlier ones left over. One that runs out is stopped, and the report keeps
what it had printed. The models have random weights.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BENCHMARK = "benchmarks/against_trl.py --steps 4"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
MOST_LINES = 150
SECONDS_TO_STOP = 1.5


class Job(NamedTuple):
    title: str
    seconds: float
    arguments: str
    """For Python."""


JOBS = [
    Job("Tests", 100, "-m pytest -v -k on_a_gpu --tb=short -p no:cacheprovider"),
    Job("Beside TRL", 170, f"{BENCHMARK} plain few-shot --shape 0.5B"),
    Job("128 prompts a step", 45, f"{BENCHMARK} many-prompts --shape 0.5B --alone"),
    Job("Long replies", 45, f"{BENCHMARK} long-replies --shape 0.5B --alone"),
    Job("A hybrid", 35, f"{BENCHMARK} plain --shape hybrid --alone"),
    Job("7B with LoRA", 75, f"{BENCHMARK} plain --shape 7B --lora-rank 16 --alone"),
]


def run(job, seconds, scratch):
    """How the job ended, and what it printed. Its temporary files go in `scratch`."""
    source = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    child = subprocess.Popen(
        [sys.executable, *job.arguments.split()],
        cwd=ROOT,
        env=os.environ | OFFLINE | {"PYTHONPATH": source, "TMPDIR": scratch},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # So that the sides which it starts can be stopped with it.
    )
    try:
        printed, _ = child.communicate(timeout=seconds)
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
        os.killpg(child.pid, signal.SIGINT)  # pytest then prints the failures that it has.
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        if isinstance(stop, KeyboardInterrupt):
            raise
        return "out of time", child.communicate()[0]
    return "failed" if child.returncode else "done", printed


def write_report(jobs, path):
    """Returns whether every job was done."""
    deadline, outcomes = time.monotonic(), []
    with path.open("w") as report, tempfile.TemporaryDirectory() as scratch:
        for job in jobs:
            start, deadline = time.monotonic(), deadline + job.seconds
            outcome, printed = run(job, deadline - start, scratch)
            heading = f"{job.title}: {outcome} after {time.monotonic() - start:.0f} s"
            lines = [f"python {job.arguments}", "", *printed.splitlines()[-MOST_LINES:]]
            print(f"## {heading}\n", *(f"    {line}" for line in lines), "", sep="\n", file=report, flush=True)
            print(heading, flush=True)
            outcomes.append(outcome)
    return set(outcomes) == {"done"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    path = parser.parse_args().report

    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU in this environment. `make bench` measures a CPU.")
    is_whole = write_report(JOBS, path)
    print(f"The report is in {path}.")
    sys.exit(not is_whole)
