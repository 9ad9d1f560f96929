import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from sapwood.model.tool_calls import parse_reply, with_tools_as_text

WEATHER = '{"name": "weather", "arguments": {"city": "Oslo"}}'
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}


def codec(template=tiny.CHAT_TEMPLATE):
    special = {0: SimpleNamespace(content="<|pad|>", special=True)}
    return SimpleNamespace(tokenizer=SimpleNamespace(chat_template=template, added_tokens_decoder=special))


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"Let me see.<|pad|>\n<tool_call>\n{WEATHER}\n</tool_call>", "Let me see.", 1),
        (f"<tool_call>{WEATHER}</tool_call>\n<tool_call>{WEATHER}", "", 2),
        (f"<tool_call>[{WEATHER}, {WEATHER}]</tool_call>", "", 2),
        ('<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>', "", 1),
        ('{"name": "weather", "parameters": {"city": "Oslo"}}', "", 1),
        (f"<|python_tag|>{WEATHER}; {WEATHER}", "", 2),
        (f"[TOOL_CALLS] [{WEATHER}]", "", 1),
        ('So.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', "So.", 2),
        (f"<think><tool_call>?</tool_call></think><tool_call>{WEATHER}", "<think><tool_call>?</tool_call></think>", 1),
    ],
)
def test_each_format_gives_the_same_calls(text, content, count):
    message = parse_reply(text, codec("{{ 'ipython' }}"))
    assert message["content"] == content
    assert [call["function"] for call in message["tool_calls"]] == [OSLO] * count
    assert len({call["id"] for call in message["tool_calls"]}) == count


def test_a_json_answer_is_no_call():
    assert parse_reply(WEATHER, codec()) == {"role": "assistant", "content": WEATHER}
    assert "tool_calls" not in parse_reply('{"name": "Oslo", "size": 7}', codec("{{ 'ipython' }}"))


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ('{"city":', ""),
        ('{"name": "weather", "arguments": {"city":', "weather"),
        ('{"name": "weather", "city": "Oslo"}', "weather"),
        ('{"name": "weather", "arguments": {"n": NaN}}', "weather"),
        ('{"name": "weather", "arguments": {"city": "\\ud800"}}', "weather"),
        ("[" * 100_000, ""),
        ("", ""),
    ],
    ids=range(7),
)
def test_a_broken_call_is_kept_beside_a_good_one(body, name):
    broken, good = parse_reply(f"<tool_call>{body}</tool_call><tool_call>{WEATHER}</tool_call>", codec())["tool_calls"]
    assert (broken["function"], broken["text"]) == ({"name": name, "arguments": {}}, body)
    assert "cannot be read" in broken["error"]
    assert good["function"] == OSLO and "error" not in good


@given(st.lists(st.sampled_from(["</tool_call>", "<tool_call>", "[TOOL_CALLS]", "\n", '"', "é", "{"])).map("".join))
def test_arguments_may_hold_any_text(text):
    function = {"name": "write", "arguments": {"text": text}}
    message = parse_reply(f"<tool_call>{json.dumps(function)}</tool_call>", codec())
    assert [call["function"] for call in message["tool_calls"]] == [function]


def test_a_template_without_tools_is_given_them_as_text():
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    call = parse_reply(f"<tool_call>{WEATHER}</tool_call>", codec())
    results = [{"role": "tool", "content": text} for text in ("rain", "wind")]
    messages = [{"role": "user", "content": "Is it wet?"}, call, *results]
    question, reply, answer = with_tools_as_text(messages, tools, "{{ messages }}")
    assert '{"name": "weather", "parameters": {}}' in question["content"] and question["content"].endswith("wet?")
    assert parse_reply(reply["content"], codec()) == call
    assert answer["content"] == "<tool_response>rain</tool_response>\n<tool_response>wind</tool_response>"
    assert with_tools_as_text(messages, tools, tiny.CHAT_TEMPLATE) == messages
