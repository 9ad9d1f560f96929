"""Steps of other shapes than the main benchmark's, each in a process of its own. The second step is timed."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from against_trl import gsm8k_rows, varied

import sapwood

SHAPES = {
    "360M": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    "lora-kl": {"train": {"lora_rank": 16, "kl_coef": 0.01}},
    "groups-of-2": {"rollout": {"group_size": 2}, "train": {"prompts_per_step": 16}},
    "groups-of-32": {"rollout": {"group_size": 32}, "train": {"prompts_per_step": 1}},
    "long-replies": {"rollout": {"max_new_tokens": 1000}, "train": {"prompts_per_step": 1}},
    "long-prompts": {"train": {"prompts_per_step": 1}},
    "fp32": {"precision": "fp32"},
}


def rows_for(name, data):
    if name == "long-replies":
        request = "Write a long story in ten chapters, with ten paragraphs in each chapter."
        return [{"prompt": [{"role": "user", "content": request}]}]
    return gsm8k_rows(data, 20 if name == "long-prompts" else 0, 32)


def measure(name, data):
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", **SHAPES[name]}
    settings["rollout"] = {"max_new_tokens": 128, **settings.get("rollout", {})}
    settings["train"] = {"steps": 2, **settings.get("train", {})}
    with tempfile.TemporaryDirectory() as output:
        sapwood.Trainer(output=output, judges=[varied], **settings).fit(rows_for(name, data))
        row = json.loads(Path(output, "metrics.jsonl").read_text().splitlines()[-1])
    seconds = (f"{row[f'{stage}_seconds']:.1f}" for stage in ("step", "sample", "update"))
    speed, peak = (
        row["trained_tokens"] / row["step_seconds"],
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )
    print("", name, row["trained_tokens"], row["tree_tokens"], *seconds, f"{speed:.0f}", f"{peak:.1f}", "", sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K's train.jsonl, or its hub name")
    parser.add_argument("--here", action="store_true", help="run one shape in this process")
    options = parser.parse_args()
    if options.here:
        measure(*options.shapes, options.data)
    else:
        print("| shape | trained tokens | tree tokens | step s | sampling s | update s | trained tokens/s | peak GiB |")
        for name in options.shapes:
            command = [sys.executable, __file__, name, "--here", "--data", options.data]
            child = subprocess.run(command, capture_output=True, text=True)
            print(child.stderr if child.returncode else child.stdout.splitlines()[-1].strip(), flush=True)
