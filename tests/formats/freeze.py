"""Makes the run folders that test_formats.py opens: `python tests/formats/freeze.py tests/formats/NAME`.

Those that exist stand for users' runs, so they are never made again. A new version of a format gets a new folder.
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import date
from decimal import Decimal
from pathlib import Path
from string import ascii_letters
from tempfile import TemporaryDirectory
from unittest.mock import patch

ROWS = [
    {"prompt": f"Say {n}.", "answer": "<|end|>", "day": date(2020, 1, n), "price": Decimal("0.10"), "raw": b"\xff"}
    for n in range(1, 5)
]
OBSERVATIONS = [[0.1, -0.2, 0.3], [-1.0, 0.0, 5.0]]
HOME = "/frozen"
"""Stands for the folder that holds the runs and the model, in the saved configs."""


class Echo:
    """Three turns, with no threads, so that a run always stops at the same place."""

    async def reset(self):
        self.turns = 0
        return "Go."

    async def step(self, action):
        self.turns += 1
        return "Again <|end|>", sum(action.encode()) % 7, self.turns == 3


def language_run(home, steps):
    import runs
    import tiny

    return runs.trainer(
        tiny.save(home / "base", num_hidden_layers=1),
        home / "language",
        device="cpu",
        judges=[f"{home}/freeze.py:brevity"],
        agent={"environment": f"{home}/freeze.py:Echo"},
        rollout={"group_size": 2, "max_new_tokens": 32, "stop": list(ascii_letters)},
        train={"steps": steps, "prompts_per_step": 1, "algorithm": "ppo", "lora_rank": 1, "save_every": 2},
    )


def brevity(completion):
    return 1 / (1 + len(completion))


def control_run(home, steps):
    from sapwood import Trainer

    sizes = {
        "envs": 2,
        "steps_per_env": 8,
        "fragment_length": 8,
        "batch_size": 8,
        "hidden_sizes": [2],
        "memory_size": 2,
    }
    control = {"env": "Pendulum-v1", "policy": "gru", "total_steps": 16 * steps, "kl_coef": 0.1, **sizes}
    return Trainer(control=control, output=home / "control", device="cpu")


def actions(folder):
    import gymnasium

    from sapwood.control import Agent

    agent = Agent.load(folder, gymnasium.make("Pendulum-v1"))
    return [agent.act(observation).item() for observation in OBSERVATIONS]


def stop_in_step_4(home):
    """It leaves the checkpoint of step 2, the batch of step 3, and a group with turns that only the journal has."""
    from sapwood.errors import RunError
    from sapwood.store import RunStore

    def save_and_stop(store, groups, save=RunStore.save_progress):
        save(store, groups)
        if (
            store.last_batch() == 3
            and store.database.connection.execute("SELECT * FROM journal WHERE turns").fetchall()
        ):
            raise RunError("stopped")

    with patch.object(RunStore, "save_progress", save_and_stop), suppress(RunError):
        language_run(home, 4).fit(ROWS, ROWS[:1])


def freeze(home, frozen):
    from sapwood.control.training import build_policy
    from sapwood.store.export import export

    shutil.copy(__file__, home)
    stop_in_step_4(home)
    control_run(home, 2).fit()
    for name in ("language", "control"):
        shutil.copytree(home / name, frozen / name, ignore=shutil.ignore_patterns(".*", "tokenizer"))
        (frozen / name / "config.yaml").write_text((home / name / "config.yaml").read_text().replace(str(home), HOME))
    with closing(sqlite3.connect(frozen / "language" / "run.db")) as db:  # Small pages make it a fifth of the size.
        db.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 512; VACUUM; PRAGMA journal_mode = WAL;")
    export(home / "language", frozen / "rollouts.jsonl")
    (frozen / "actions.json").write_text(json.dumps(actions(home / "control" / "model")))
    parameters = build_policy(control_run(home, 2).config).named_parameters()
    (frozen / "parameters.txt").write_text("".join(f"{name}\n" for name, _ in parameters))


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    with TemporaryDirectory() as folder:
        freeze(Path(folder).resolve(), Path(sys.argv[1]))
