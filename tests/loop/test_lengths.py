import random

import pytest

from sapwood.config.schema import Config
from sapwood.data import load_tasks
from sapwood.errors import DataError
from sapwood.loop import lengths
from sapwood.policy.rendering.renderer import Renderer
from sapwood.rollout.demonstrations import demonstration_groups

WORDS = ["pears", "Überraschung", "1234", "<|end|>", "\n", "数学", "a"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


@pytest.fixture(scope="module", params=["bytes", "words"])
def renderer(request, tiny_model):
    """With words as tokens, a row's bytes are a loose bound."""
    renderer = Renderer(Config(model=tiny_model).policy)
    if request.param == "words":
        renderer.tokenizer.add_tokens([f"{word} " for word in WORDS[:3]])
    return renderer


def mixed_rows():
    chance = random.Random(0)

    def text():
        return " ".join(["so", *chance.choices(WORDS, k=chance.randrange(30))])

    def chat():
        return [{"role": role, "content": text()} for role in ("user", "assistant", "user")]

    for _ in range(20):
        for prompt in ({"prompt": text()}, {"prompt": chat()}, {"prompt": text(), "tools": TOOLS}):
            yield prompt | {"chosen": text(), "rejected": text()}


def fit(tasks, needs, renderer, limit=None):
    return lengths.fit_to_context(
        tasks, "train", [lengths.Limit("limit", limit, needs)], 512, renderer, lambda task: task
    )


def exact_length(renderer, task, needs):
    if needs == "prompt":
        return len(renderer.encode(renderer.prompt_text(task)))
    (group,) = demonstration_groups(renderer, [task], [0], 0, paired=needs == "pair")
    return max(len(leaf.context()) for item in group.items for leaf in item.rollout.leaves)


@pytest.mark.parametrize("needs", ["prompt", "response", "pair"])
def test_the_rows_that_stay_are_those_whose_exact_length_is_within_the_limit(renderer, needs, monkeypatch):
    monkeypatch.setattr(lengths, "BATCH_ROWS", 50)
    tasks = load_tasks(mixed_rows(), Config().data, needs=needs)
    exact = {task.origin: exact_length(renderer, task, needs) for task in tasks}
    for limit in sorted(exact.values())[8::17]:
        kept, _, longest_row = fit(tasks, needs, renderer, limit)
        assert [task.origin for task in kept] == [origin for origin, length in exact.items() if length <= limit]
        assert longest_row == limit + 512 * (needs == "prompt")


HUGE = "pears and plums " * 30_000
HI = {"role": "user", "content": "Hi"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"text": HUGE}}}]}


@pytest.mark.parametrize(
    ("row", "needs"),
    [
        ({"prompt": HUGE}, "prompt"),
        ({"prompt": "q", "system": HUGE}, "prompt"),
        ({"prompt": "q", "tools": [{"name": "add", "description": HUGE}]}, "prompt"),
        ({"prompt": "q", "completion": HUGE}, "response"),
        ({"messages": [HI, CALL]}, "response"),
        ({"messages": [HI, {"role": "assistant", "content": "Hello to you too."}] * 400}, "response"),
        ({"prompt": "q", "chosen": "a", "rejected": HUGE}, "pair"),
    ],
)
def test_a_row_far_past_the_context_is_refused_after_little_tokenising(renderer, row, needs, monkeypatch):
    encode_all, seen = renderer.encode_all, []
    monkeypatch.setattr(renderer, "encode_all", lambda texts: seen.extend(texts) or encode_all(texts))
    monkeypatch.setattr(renderer, "context_length", 2000)
    tasks = load_tasks([row, {"prompt": "q", "chosen": "a", "rejected": "b"}], Config().data, needs=needs)
    with pytest.raises(DataError, match=r"row 1, \w+: has over [\d,]+ tokens"):
        fit(tasks, needs, renderer)
    assert sum(map(len, seen)) < 100_000
    kept, notes, _ = fit(tasks, needs, renderer, 500)
    assert [task.origin.row for task in kept] == [2] and notes[0].startswith("1 of 2 rows")


def test_a_large_row_that_just_fits_stays(renderer, monkeypatch):
    monkeypatch.setattr(renderer, "context_length", 10**6)
    tasks = load_tasks([{"prompt": HUGE[:70_000]}, {"prompt": HUGE[:70_000] + "?"}], Config().data)
    kept, *_ = fit(tasks, "prompt", renderer, exact_length(renderer, tasks[0], "prompt"))
    assert [task.origin.row for task in kept] == [1]
