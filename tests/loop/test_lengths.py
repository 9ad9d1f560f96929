import random

import pytest

from sapwood.config.schema import Config
from sapwood.data import load_tasks
from sapwood.loop import lengths
from sapwood.model.codec import Codec
from sapwood.rollout.demonstrations import demonstration_groups
from sapwood.rollout.runner import Workflow

WORDS = ["pears", "Überraschung", "1234", "<|end|>", "\n", "数学", "a"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


@pytest.fixture(scope="module", params=["bytes", "words"])
def codec(request, tiny_model):
    """With words as tokens, a row's bytes are a loose bound."""
    codec = Codec(Config(model=tiny_model))
    if request.param == "words":
        codec.tokenizer.add_tokens([f"{word} " for word in WORDS[:3]])
    return codec


def mixed_rows():
    chance = random.Random(0)

    def text():
        return " ".join(["so", *chance.choices(WORDS, k=chance.randrange(30))])

    def chat():
        return [{"role": role, "content": text()} for role in ("user", "assistant", "user")]

    for _ in range(20):
        for prompt in ({"prompt": text()}, {"prompt": chat()}, {"prompt": text(), "tools": TOOLS}):
            yield prompt | {"chosen": text(), "rejected": text()}


def exact_length(codec, task, needs):
    if needs == "prompt":
        return len(codec.encode(codec.prompt_text(task)))
    (group,) = demonstration_groups(codec, [task], [0], 0, paired=needs == "pair")
    return max(len(leaf.context()) for item in group.items for leaf in item.rollout.leaves)


@pytest.mark.parametrize("needs", ["prompt", "response", "pair"])
def test_the_rows_that_stay_are_those_whose_exact_length_is_within_the_limit(codec, needs, monkeypatch):
    monkeypatch.setattr(lengths, "BATCH_ROWS", 50)
    tasks = load_tasks(mixed_rows(), Config().data, needs=needs)
    exact = {task.origin: exact_length(codec, task, needs) for task in tasks}
    for limit in sorted(exact.values())[8::17]:
        setting = (
            {"data": {"max_prompt_tokens": limit}} if needs == "prompt" else {"train": {"max_sequence_tokens": limit}}
        )
        kept, _ = lengths.fit_to_context(tasks, "train", needs, Config(**setting), codec, Workflow())
        assert [task.origin for task in kept] == [origin for origin, length in exact.items() if length <= limit]
