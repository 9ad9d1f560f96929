"""The quickstart on Ray, in a loopback-only network namespace. The model must be in the hub's cache already.

python benchmarks/cluster_quickstart.py learn      # examples/cluster.yaml on two nodes of one core each
python benchmarks/cluster_quickstart.py overhead   # the same steps in one process, and on one node
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests" / "cluster"))

from loopback import restart_isolated, start_cluster  # noqa: E402

STORE_BYTES = 2**30


def run(example, overrides):
    """The run's rows of metrics and of evaluations."""
    from sapwood import Trainer

    with tempfile.TemporaryDirectory() as output:
        Trainer.from_config(ROOT / "examples" / example, [f"output={output}", *overrides]).fit()
        files = [Path(output, name) for name in ("metrics.jsonl", "evals.jsonl")]
        return [list(map(json.loads, file.read_text().splitlines())) if file.exists() else [] for file in files]


def learn(overrides):
    start_cluster(*[{"num_cpus": 1, "object_store_memory": STORE_BYTES}] * 2)
    started = time.perf_counter()
    steps, evaluations = run("cluster.yaml", overrides)
    print("held-out accuracy:", ", ".join(f"{row['accuracy']:.0%} at step {row['step']}" for row in evaluations))
    print(f"{median(row['step_seconds'] for row in steps):.2f} s a step, {time.perf_counter() - started:.0f} s in all")
    print(f"largest logprob_gap {max(row['logprob_gap'] for row in steps):.4f}")


def overhead(overrides):
    overrides = ["train.steps=8", "data.eval=null", "eval.every=null", *overrides]
    here, _ = run("quickstart.yaml", overrides)
    start_cluster({"num_cpus": len(os.sched_getaffinity(0)), "object_store_memory": STORE_BYTES})
    there, _ = run("quickstart.yaml", [*overrides, "cluster.address=auto"])
    same = all(one[key] == other[key] for one, other in zip(here, there) for key in ("reward", "tree_tokens"))
    print(f"the two runs have the same rewards and trees at every step: {same}")
    here, there = here[2:], there[2:]  # The first two steps allocate memory.
    for key in ("sample_seconds", "update_seconds", "step_seconds"):
        local, ray = (fmean(row[key] for row in rows) for rows in (here, there))
        print(f"{key}: {local:.3f} in one process, {ray:.3f} on Ray ({ray / local - 1:+.1%})")
    print("step by step:", *(f"{b['step_seconds'] / a['step_seconds'] - 1:+.0%}" for a, b in zip(here, there)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["learn", "overhead"])
    parser.add_argument("overrides", nargs="*", metavar="key.path=value")
    arguments = parser.parse_args()
    restart_isolated()
    {"learn": learn, "overhead": overhead}[arguments.measure](arguments.overrides)
