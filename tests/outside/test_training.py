import json
import sys
from pathlib import Path

import openai
import pytest

from sapwood import Trainer
from sapwood.errors import DataError
from sapwood.store import RunStore

EXAMPLE = Path(__file__).parents[2] / "examples/outside_agent/config.yaml"
ROWS = [{"prompt": f"Say {number}."} for number in range(4)]
CLIENT = openai.OpenAI(base_url="http://127.0.0.1", api_key="unused")


def chatter(messages, base_url):
    for _ in range(3):
        chat = CLIENT.with_options(base_url=base_url).chat
        reply = chat.completions.create(model="policy", messages=messages, temperature=1.7).choices[0].message
        messages += [reply, {"role": "user", "content": "More."}]
    return sum(map(ord, reply.content)) % 10


def trainer(tiny_model, tmp_path, agent, **rollout):
    rollout = {"group_size": 4, "max_new_tokens": 8, "temperature": 0.6, **rollout}
    train = {"steps": 3, "prompts_per_step": 2, "learning_rate": 1e-3}
    return Trainer(model=tiny_model, output=tmp_path, precision="fp32", agent=agent, rollout=rollout, train=train)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_trainer_scores_the_very_tokens_that_an_agent_was_given(tiny_model, tmp_path):
    trainer(tiny_model, tmp_path, chatter).fit(ROWS, ROWS[:1])
    for row in metrics(tmp_path):
        assert row["logprob_gap"] < 1e-5 and row["grad_norm"] > 0 and row["trained_tokens"] == row["sampled_tokens"]
    with RunStore(tmp_path / "run.db", read_only=True) as store:
        items = [item for group in store.batch(3) for item in group.items]
    assert {(len(item.agent.turns), len(item.rollout.leaves)) for item in items} == {(3, 1)}


def test_dev_runs_the_agent_in_this_process_and_reports_its_faults(tiny_model, tmp_path, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_locals["prompt"]))

    def debugged(prompt, messages, base_url):
        breakpoint()
        return chatter(messages, base_url)

    trainer(tiny_model, tmp_path, debugged, group_size=2).dev(ROWS[:1])
    assert stops == ["Say 0."] * 4 and not any(tmp_path.iterdir())
    with pytest.raises(DataError, match=r"row 1: .*KeyError: 'city' \(in <lambda>, line"):
        trainer(tiny_model, tmp_path, lambda task, base_url: task["city"]).dev(ROWS[:1])


def test_the_example_trains(tiny_model, tmp_path):
    small = ["train.steps=1", "train.prompts_per_step=1", "rollout.group_size=2", "eval.rows=1", "precision=fp32"]
    Trainer.from_config(EXAMPLE, [f"model={tiny_model}", f"output={tmp_path}", "train.kl_coef=0.1", *small]).fit()
    (row,) = metrics(tmp_path)
    assert row["trained_tokens"] == row["sampled_tokens"] > 0 and row["logprob_gap"] < 1e-5
