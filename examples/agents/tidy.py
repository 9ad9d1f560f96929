"""A shell task in which the right file can only be found by reading another. Run this file to write its data."""

import json
import random
from pathlib import Path

HELD_OUT = ["Ada", "Ben", "Cleo", "Dan", "Eve", "Finn", "Gus", "Hana"]
NAMES = ["Ivan", "Jo", "Kim", "Leo", "Mia", "Ned", "Omar", "Pia", "Raj", "Sam", "Tess", "Uma", "Vic", "Wen", "Yara"]
FILES = 3


async def tidied(sandbox, kept):
    """1 if the branch's own workspace has exactly the files that should be left."""
    return float((await sandbox.run("ls")).stdout.split() == sorted(kept))


def task(names, draw):
    logs = dict(zip(draw.sample(names, FILES), (f"{number}.log" for number in draw.sample(range(10, 100), FILES))))
    owner = draw.choice(list(logs))
    index = "\n".join(f"{name}: {log}" for name, log in logs.items())
    row = {
        "prompt": f"The file index says who owns each log. Delete the log of {owner}.",
        "setup": f"echo '{index}' > index; touch {' '.join(logs.values())}",
        "kept": ["index", *(log for name, log in logs.items() if name != owner)],
    }
    return row, index, list(logs.values())


def demonstration(names, draw):
    """It shows how to call the tool, and deletes a log at random. Which one is right is left for the rewards."""
    row, index, logs = task(names, draw)
    log, messages = draw.choice(logs), [{"role": "user", "content": row["prompt"]}]
    for command, output in (("cat index", index), (f"rm -v {log}", f"removed '{log}'")):
        call = {"type": "function", "function": {"name": "shell", "arguments": {"command": command}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": output}]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}]}


if __name__ == "__main__":
    draw = random.Random(0)
    files = {
        "train": [task(NAMES, draw)[0] for _ in range(160)],
        "test": [task(HELD_OUT, draw)[0] for _ in range(64)],
        "demonstrations": [demonstration(NAMES, draw) for _ in range(40)],
    }
    folder = Path(__file__).with_name("tidy_data")
    folder.mkdir(exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
