import json
import subprocess
import sys

import pytest

import runs

HEAVY = "assert not {'torch', 'transformers'} & set(sys.modules)"


@pytest.fixture
def config(tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, runs.ROWS)))
    (tmp_path / "rewards.py").write_text("def brief(completion):\n    return -len(completion)\n")
    (tmp_path / "job.yaml").write_text(
        f"model: {tiny_model}\n"
        "data: {train: rows.jsonl, eval: rows.jsonl}\n"
        "judges: [{name: correct, use: math}, {name: brief, use: 'rewards.py:brief', weight: 0.1}]\n"
        "rollout: {group_size: 2, max_new_tokens: 4}\n"
    )
    return tmp_path / "job.yaml"


def sapwood(*arguments, then="pass"):
    script = f"import sys\nfrom sapwood.cli import main\ntry:\n    main()\nfinally:\n    {then}"
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)


def test_run_then_eval(config):
    trained = sapwood("run", "--config", config, "train.steps=2")
    assert trained.returncode == 0, trained.stderr
    assert "Held-out accuracy" in trained.stdout + trained.stderr
    assert runs.column(config.parent / "runs" / "job", "step") == [1, 2]
    results = json.loads(sapwood("eval", config, "eval.samples=2").stdout)
    assert {"accuracy", "accuracy_low", "pass@2", "best_of_n"} <= results.keys()
    assert results["model"].endswith("runs/job/model")


def test_help_loads_nothing_heavy():
    assert sapwood("--help", then="assert not {'torch', 'pydantic', 'rich'} & set(sys.modules)").returncode == 0


@pytest.mark.parametrize("command", ["run", "dev"])
def test_bad_input_exits_2_with_no_traceback_before_anything_heavy_loads(command, config):
    bad_key = sapwood(command, config, "train.step=2", then=HEAVY)
    with (config.parent / "rows.jsonl").open("a") as rows:
        rows.write('\n{"prompt": "No answer."}')
    bad_row = sapwood(command, config, then=HEAVY)
    assert (bad_key.returncode, bad_row.returncode) == (2, 2)
    assert "Did you mean 'steps'?" in bad_key.stderr
    assert "rows.jsonl, row 21, answer" in bad_row.stderr
    assert "Traceback" not in bad_key.stderr + bad_row.stderr
