"""The examples at a tiny size. Those of agents, control and offline training run beside the tests of those parts."""

from pathlib import Path

import pytest

import runs
import sapwood

EXAMPLES = Path(__file__).parents[1] / "examples"
TINY = ("train.steps=1", "train.prompts_per_step=2", "rollout.group_size=2", "rollout.max_new_tokens=4", "eval.rows=2")


def run(example, model, output, *overrides):
    trainer = sapwood.Trainer.from_config(EXAMPLES / example, [f"model={model}", f"output={output}", *TINY, *overrides])
    trainer.dev()
    trainer.fit()
    assert runs.column(output, "step") == [1]
    assert runs.column(output, "step", "evals") == [0, 1]
    return [group for group, _ in runs.history(output)]


@pytest.mark.parametrize(
    ("example", "overrides"), [("quickstart.yaml", ()), ("cluster.yaml", ("cluster=null",)), ("curation/run.yaml", ())]
)
def test_sums(example, overrides, tiny_model, tmp_path):
    assert all(group.task.prompt.startswith("What is") for group in run(example, tiny_model, tmp_path, *overrides))


def test_gsm8k_from_a_folder(shared_data, tiny_model, tmp_path):
    groups = run(
        "gsm8k.yaml", tiny_model, tmp_path, f"data.train={shared_data}/gsm8k", f"data.eval={shared_data}/gsm8k"
    )
    assert all("####" in group.task.answer and "train.jsonl" in group.task.origin.source for group in groups)
