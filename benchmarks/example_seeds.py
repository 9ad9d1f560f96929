"""What the examples learn on several seeds: the held-out accuracy at each evaluation, and the range of the last.

python benchmarks/example_seeds.py quickstart distill tidy
python benchmarks/example_seeds.py quickstart --set precision=bf16
python benchmarks/example_seeds.py quickstart --set train.lora_rank=16 train.quantize=4bit train.learning_rate=1e-4

The teacher of `distill` is the quickstart's model of the same seed. To run another version of Sapwood, put its `src` on
PYTHONPATH.
"""

import argparse
import contextlib
import io
import json
import runpy
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

from against_trl import apart

import sapwood

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def fit(config, seed, output, overrides):
    """The accuracies of a run. One that has finished already is only read."""
    if not (output / "model").exists():
        sapwood.Trainer.from_config(EXAMPLES / config, [f"seed={seed}", f"output={output}", *overrides]).fit()
    evaluations = output / "evals.jsonl"
    return [json.loads(line)["accuracy"] for line in evaluations.open()] if evaluations.exists() else []


def quickstart(seed, output, overrides):
    return fit("quickstart.yaml", seed, output, ["eval.every=null", *overrides])


def distill(seed, output, overrides):
    teacher = output.with_name("quickstart")
    before, _ = quickstart(seed, teacher, overrides)
    fit("distill.yaml", seed, output, [f"train.teacher={teacher}/model", *overrides])
    student = sapwood.Trainer.from_config(
        EXAMPLES / "quickstart.yaml", [f"model={output}/model", f"output={output}-eval"]
    )
    return [before, student.evaluate()["accuracy"]]


def own_loop(seed, _, __):
    example = runpy.run_path(str(EXAMPLES / "own_loop.py"))
    with sapwood.Policy(example["MODEL"], seed=seed) as policy:
        accuracy = partial(example["accuracy"], policy, example["read"]("test.jsonl"), sapwood.judges.math)
        before = accuracy()
        example["train"](policy, example["read"]("train.jsonl"), sapwood.judges.math)
        return [before, accuracy()]


def pictures(training_set, seed, output, _):
    example = runpy.run_path(str(EXAMPLES / "pictures.py"))
    return example["train"](example["TRAINING_SETS"][training_set], output, seed)


RUNS = {
    "quickstart": quickstart,
    "distill": distill,
    "own_loop": own_loop,
    "tidy": partial(fit, "agents/tidy.yaml"),
    "outside_agent": partial(fit, "outside_agent/config.yaml"),
    "pictures": partial(pictures, "pictures"),
    "shuffled_pictures": partial(pictures, "shuffled"),
}


def accuracies(name, seed, folder, overrides):
    with contextlib.redirect_stdout(io.StringIO()):
        return RUNS[name](seed, Path(folder, str(seed), name), overrides)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("examples", nargs="+", choices=RUNS)
    parser.add_argument("--set", nargs="+", default=[], help="key.path=value, for the examples that have a config")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as runs:
        for example in options.examples:
            ends = []
            for number in options.seeds:
                found = apart(accuracies, example, number, runs, options.set)
                ends.append(found[-1])
                print(f"{example}, seed {number}:", ", ".join(f"{one:.1%}" for one in found), flush=True)
            print(f"{example}: mean {fmean(ends):.1%}, range {min(ends):.1%} to {max(ends):.1%}", flush=True)
