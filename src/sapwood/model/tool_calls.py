"""Tool calls as models write them: reading them from a reply, and showing tools to templates that have none."""

import json
import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import groupby
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from sapwood.records import Message

if TYPE_CHECKING:
    from sapwood.model.codec import Codec

Call = dict[str, Any]

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MISTRAL, LLAMA = "[TOOL_CALLS]", "<|python_tag|>"
FORM = '{"name": "the tool\'s name", "arguments": {...}}'
_NAME = re.compile(r'"name"\s*:\s*"([^"\\]*)"')
_NAMED_FIRST = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(.*)", re.DOTALL)
_BARE_CALL = re.compile(r'\s*\{\s*"(?:type"\s*:\s*"function"|name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")')


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)  # Models put raw line breaks in code.


def parse_reply(text: str, codec: "Codec") -> Message:
    """The assistant's message in `text`, which is decoded with its special tokens, since some mark calls.

    A call that cannot be read is kept, with empty arguments, its `text`, and an `error` to give the model.
    """
    thought, end_of_thought, said = text.rpartition("</think>")
    if end_of_thought and OPEN in thought and CLOSE not in thought.rpartition(OPEN)[2] and CLOSE in said:
        thought, end_of_thought, said = "", "", text  # The tag is part of a call's arguments.
    content, calls = _split(said, "ipython" in str(codec.tokenizer.chat_template))
    content = thought + end_of_thought + content
    for token in codec.tokenizer.added_tokens_decoder.values():
        if token.special:
            content = content.replace(token.content, "")
    if not calls:
        return {"role": "assistant", "content": content}
    for index, call in enumerate(calls):
        call["id"] = call_id(text, index)
    return {"role": "assistant", "content": content.rstrip(), "tool_calls": calls}


def call_opening(codec: "Codec", name: str | None = None) -> str:
    """The start of a reply that has no choice but to be a call: of the tool `name`, if one is given."""
    template = str(codec.tokenizer.chat_template)
    mark = OPEN + "\n" if OPEN + "\\n" in template or OPEN + "\n" in template else OPEN
    return mark + ('{"name":' if name is None else f'{{"name": {json.dumps(name)}, "arguments":')


def call_id(*parts: object) -> str:
    """Nine letters and digits, which is the only form that Mistral's templates accept."""
    return blake2b(ascii(parts).encode()).hexdigest()[:9]


def _split(text: str, writes_bare_json: bool) -> tuple[str, list[Call]]:
    if OPEN in text:
        return _split_tagged(text)
    if MISTRAL in text:
        content, *parts = text.split(MISTRAL)
        return content, [call for part in parts for call in _mistral_calls(part)]
    if LLAMA in text or (writes_bare_json and _BARE_CALL.match(text)):
        content, _, body = text.rpartition(LLAMA)
        return content, list(_calls(body))
    return text, []


def _split_tagged(text: str) -> tuple[str, list[Call]]:
    content, calls = [], list[Call]()
    while text:
        before, opened, text = text.partition(OPEN)
        content.append(before)
        if opened:
            try:  # The closing tag may also stand inside a string.
                json_end = _decode(text)[1]
            except ValueError:
                json_end = 0
            rest, _, after = text[json_end:].partition(CLOSE)
            calls += _calls(text[:json_end] + rest)
            text = after
    return "".join(content), calls


def _mistral_calls(text: str) -> Iterator[Call]:
    """Older models write a JSON list, and newer ones `name[ARGS]{...}`."""
    named = _NAMED_FIRST.match(text)
    return _calls(f'{{"name": "{named[1]}", "arguments": {named[2]}}}' if named else text)


def _calls(text: str) -> Iterator[Call]:
    """One or more JSON objects, in a list or one after another."""
    while True:
        try:
            value, end = _decode(text)
            yield from [_call(entry) for entry in (value if value and isinstance(value, list) else [value])]
        except ValueError as problem:
            name = _NAME.search(text)
            error = f"The tool call cannot be read: {problem}. Write it as {FORM}."
            yield {**_function(name[1] if name else "", {}), "error": error, "text": text.strip()}
            return
        if not (text := text[end:].lstrip(",; \t\r\n")):
            return


def _call(value: Any) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("it has no name")
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = _decode(arguments)[0]
    if arguments is None and value.keys() <= {"name", "type", "id", "arguments", "parameters"}:
        arguments = {}
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return _function(value["name"], arguments)


def _function(name: str, arguments: dict[str, Any]) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _decode(text: str) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
        # Half a surrogate pair cannot be stored, nor can nesting past this parser's 200 levels.
        from_json(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value, end


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]] | None, template: str) -> list[Message]:
    """The conversation with whatever `template` would drop written out: the tools, the calls and their results."""
    shows_tools = "tools" in template
    if not (shows_tools and "tool_calls" in template):
        messages = list(_calls_as_text(messages))
    if shows_tools or not tools:
        return messages
    schemas = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    guide = f"You can use these tools:\n{schemas}\nTo call one, write {OPEN}{FORM}{CLOSE}"
    first, *rest = messages  # Some templates refuse a system message, so none is added.
    parts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *rest]


def _calls_as_text(messages: list[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in run:
            calls = [
                OPEN + (call.get("text") or json.dumps(call["function"], ensure_ascii=False)) + CLOSE
                for call in message.get("tool_calls") or ()
            ]
            yield (
                {"role": "assistant", "content": (message.get("content") or "") + "".join(calls)} if calls else message
            )
