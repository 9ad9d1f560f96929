"""Conversations and tools, from OpenAI's and ShareGPT's forms to the one that chat templates take."""

from typing import Any

from pydantic_core import from_json

from sapwood.data.marks import settle_weight
from sapwood.data.media import media_part, refuse_media_keys
from sapwood.data.rows import EMPTY, BadRow, kind
from sapwood.errors import suggestion
from sapwood.records import Message
from sapwood.records.image_parts import TEXT_PARTS, is_image_part, marked_parts, showing, source_of

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content", "tool_calls": "tool_calls"}


def to_messages(value: Any, field: str, imitated: bool = False) -> list[Message]:
    """A turn that is only context gets `weight: 0`. Where turns are `imitated`, other weights are refused."""
    value = decoded(value, field)
    if type(value) is dict:
        value = [value]
    if type(value) is not list:
        fix = " If this column is the prompt, name it with data.prompt_key." if type(value) is str else ""
        raise BadRow(f"expected {'' if fix else 'text or '}a list of messages, but found {kind(value)}.{fix}", field)
    messages = [_message(entry, f"{field}, message {number}", imitated) for number, entry in enumerate(value, 1)]
    for message in messages:
        if message["role"] == "assistant" or message["content"].strip():
            return messages
    raise BadRow(EMPTY, field)


def to_tools(value: Any, field: str) -> list[dict[str, Any]] | None:
    """Schemas, as given. A column of anything else, such as the names of tools, is just one of the row's columns."""
    tools = decoded(value, field)
    if type(tools) is dict and ("function" in tools or {"name", "parameters"} <= tools.keys()):
        tools = [tools]
    if type(tools) is not list:
        return None
    schemas = [decoded(tool, field) for tool in tools]
    if not any(type(schema) is dict for schema in schemas):
        return None
    if not all(type(schema) is dict and all(type(key) is str for key in schema) for schema in schemas):
        raise BadRow("every tool must be a JSON schema object.", field)
    return schemas


def decoded(value: Any, field: str) -> Any:
    """CSV, and Parquet files that avoid structs, hold lists and objects as JSON text."""
    if type(value) is not str or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return from_json(value)
    except ValueError as error:
        raise BadRow(f"is not valid JSON ({error}).", field) from None


def _message(given: Any, field: str, imitated: bool) -> Message:
    if (
        type(given) is dict
        and tuple(given) == ("role", "content")
        and given["role"] == "user"
        and type(given["content"]) is str
    ):
        return dict(given)  # The commonest message needs no other check.
    if type(given) is str and given.startswith('{"'):
        given = decoded(given, field)
    if type(given) is not dict:
        raise BadRow(
            f'expected {{"role": ..., "content": ...}}, but found {kind(given)}. Give messages or plain text.',
            field,
        )
    message = {KEYS.get(str(key).lower()) or str(key): value for key, value in given.items() if value is not None}
    if "role" not in message:
        raise BadRow("has no role. Add one: system, user, assistant or tool.", field)
    role = str(message["role"]).strip().lower()
    if role not in ROLES:
        raise BadRow(f"unknown role {role!r:.40}. {suggestion(role[:40], set(ROLES.values()))}", field)
    message["role"] = ROLES[role]
    images = []
    if len(message) > 2 or type(message.get("content")) is not str:
        images = _pop_images(message)
        refuse_media_keys(message, field)
        settle_weight(message, field, imitated)
    if role == "function_call":
        message["tool_calls"] = message.pop("content", None)
    if calls := decoded(message.pop("tool_calls", None) or message.pop("function_call", None), field):
        message["tool_calls"] = [_tool_call(call, field) for call in (calls if type(calls) is list else [calls])]
        message.setdefault("content", "")  # Most templates fail on a null, or print "None".
    if type(message.get("content")) is not str:
        message["content"] = to_text(message.get("content", message.get("refusal")), field)
    if images and message["role"] == "assistant":
        raise BadRow("is the assistant's and has an image, but the model writes only text. Remove the image.", field)
    return showing(message, images) if images else message


def _pop_images(message: Message) -> list[Any]:
    """The sources of the images beside its content, as Ollama has them, and of its parts, which become marks."""
    beside = message.pop("images", None) or message.pop("image", None) or []
    images = beside if type(beside) is list else [beside]
    if type(parts := message.get("content")) is list:
        message["content"] = marked_parts(parts, has_images_beside=bool(images))
        images = [*images, *filter(is_image_part, parts)]
    return [source_of(image) for image in images]


def to_text(content: Any, field: str) -> str:
    if type(content) in (str, int, float):
        return str(content)
    if type(content) is not list:
        raise BadRow(f"expected text as content, but found {kind(content)}.", field)
    return "".join(_text_part(part, field) for part in content)


def _text_part(part: Any, field: str) -> str:
    """A part's text is under `text`, `value` or `content`. An image's path may be there too, so the type decides."""
    if type(part) is dict:
        if part.get("type") not in TEXT_PARTS:
            raise media_part(field, f"a part of type {part['type']!r:.40}")
        refuse_media_keys(part, field)
        keys = ("text", "value", "content") if part.get("type") else ("text", "content")
        part = next((part[key] for key in keys if part.get(key) is not None), None)
    if type(part) is not str:
        raise media_part(field)
    return part


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if type(call) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str:
        raise BadRow('a tool call needs {"function": {"name": ..., "arguments": ...}}.', field)
    field = f"{field}, arguments of {function['name']}"
    arguments = decoded(function.get("arguments") or {}, field)
    if type(arguments) is not dict:
        raise BadRow(f"expected a JSON object, but found {kind(arguments)}.", field)
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
