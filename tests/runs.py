"""Small runs of the tiny model, and readers of what they leave."""

import json

from safetensors.torch import load_file

import sapwood

ROWS = [{"prompt": f"Say {number}.", "answer": str(number)} for number in range(20)]


def digits(completion):
    return sum(character.isdigit() for character in completion) / 8


async def digits_at_once(completion):
    """For runs in which it matters when a score comes. On a busy machine, a judge on a thread may take many steps."""
    return digits(completion)


def trainer(model, output, **changes):
    """A mapping in `changes` is merged into the section of that name."""
    settings = {
        "model": model,
        "output": output,
        "precision": "fp32",
        "judges": [{"use": digits, "isolate": False}],
        "rollout": {"group_size": 4, "max_new_tokens": 8},
        "train": {"steps": 3, "prompts_per_step": 2, "learning_rate": 1e-3},
    }
    for key, change in changes.items():
        settings[key] = settings.get(key, {}) | change if isinstance(change, dict) else change
    return sapwood.Trainer(**settings)


def rows_of(output, name="metrics"):
    return [json.loads(line) for line in (output / f"{name}.jsonl").read_text().splitlines()]


def column(output, key, name="metrics"):
    return [row[key] for row in rows_of(output, name)]


def history(output):
    """Every stored training group, with the steps that trained on it."""
    from sapwood.store import RunStore

    with RunStore(output / "run.db", read_only=True) as store:
        return [(group, steps) for group, steps in store.history() if group.split == "train"]


def same_weights(first, second):
    ours, theirs = (load_file(output / "model" / "model.safetensors") for output in (first, second))
    return all(ours[name].equal(theirs[name]) for name in theirs)
