"""Anthropic's Messages API, as a translation from and to chat completions."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from sapwood.records import Message
from sapwood.server.chat_messages import MOST_TOOLS, as_object, as_parts, image_part, text_part
from sapwood.server.dialects import Block, BlockDialect, Event
from sapwood.server.requests import MOST_MESSAGES, ApiRequest, ChatRequest, Stops
from sapwood.support.json_api import ApiError, validated

UNREADABLE = "invalid_json"
"""A call's input must be an object here, so a broken call's text is given under this key."""
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {404: "not_found_error", 429: "rate_limit_error", 500: "api_error"}


class ImageSource(BaseModel):
    url: str = ""
    media_type: str = ""
    data: str = ""


class ContentBlock(BaseModel):
    """Each type has only some of the fields."""

    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    source: ImageSource = Field(default_factory=ImageSource)
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "Blocks" = Field(default_factory=list)


Blocks = Annotated[list[ContentBlock], Field(fail_fast=True), BeforeValidator(as_parts)]


class MessageParam(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    parameters: dict[str, Any] = Field(validation_alias="input_schema")
    strict: bool | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> Any:
        named = {"type": "function", "function": {"name": self.name}}
        return {"any": "required", "tool": named}.get(self.type, self.type)


class Thinking(BaseModel):
    type: str


class OutputConfig(BaseModel):
    format: dict[str, Any] | None = None
    effort: str | None = None


class MessagesRequest(ApiRequest):
    """The body of `POST /v1/messages`."""

    messages: Annotated[list[MessageParam], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    system: Blocks = Field(default_factory=list)
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: dict[str, Any] | None = None
    """The older name of `output_config.format`."""
    max_tokens: PositiveInt | None = None
    stop_sequences: Stops = Field(default_factory=list)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False


class MessagesDialect(BlockDialect):
    schema = MessagesRequest

    def __init__(self, body: MessagesRequest, http: Request) -> None:
        self._body = body
        # A client that has not asked for thinking expects the first block to be the answer.
        self.shows_reasoning = body.thinking is not None and body.thinking.type != "disabled"
        switch = {"enable_thinking": self.shows_reasoning} if body.thinking else {}
        system = [{"role": "system", "content": "\n\n".join(part.text for part in body.system)}] if body.system else []
        format = body.output_config.format or body.output_format
        functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in body.tools)
        chat = body.model_dump(include={"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}) | {
            "messages": system + [message for turn in body.messages for message in _as_messages(turn)],
            "continue_final_message": body.messages[-1].role == "assistant",
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": body.tool_choice.for_chat(),
            "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
            "response_format": format and {"type": format.get("type"), "json_schema": format},
            "reasoning_effort": body.output_config.effort,
            "chat_template_kwargs": switch | body.chat_template_kwargs,
            "stop": body.stop_sequences,
        }
        super().__init__(validated(ChatRequest, chat))

    @staticmethod
    def error(error: ApiError) -> Event:
        kind = ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def finished(self) -> dict[str, Any]:
        return self._message() | {"content": [_content(block) for block in self.blocks]} | self._ending()

    def first_events(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message()}

    def block_started(self) -> Iterator[Event]:
        yield self._block_event("start", content_block=_content(self.blocks[-1]))

    def block_grew(self, text: str) -> Iterator[Event]:
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
        }
        kind = self.blocks[-1].kind  # A call comes in one piece.
        delta = deltas.get(kind) or {"type": "input_json_delta", "partial_json": json.dumps(_input(text))}
        yield self._block_event("delta", delta=delta)

    def block_ended(self) -> Iterator[Event]:
        yield self._block_event("stop")

    def last_events(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._message()["usage"]}
        yield {"type": "message_stop"}

    def _message(self) -> dict[str, Any]:
        """The message with no content yet."""
        completion, counts = self.completion, self.completion.usage()
        usage = {"input_tokens": counts["prompt_tokens"], "output_tokens": counts["completion_tokens"]}
        head = {"id": f"msg_{completion.id}", "type": "message", "role": "assistant", "model": completion.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _ending(self) -> dict[str, Any]:
        reason, stop = self.completion.choice(0)["finish_reason"], self.completion.reply(0).stop
        if reason == "stop" and stop in self._body.stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": STOP_REASONS[reason], "stop_sequence": None}

    def _block_event(self, name: str, **fields: Any) -> Event:
        return {"type": f"content_block_{name}", "index": len(self.blocks) - 1, **fields}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> dict[str, Any]:
    read = as_object(arguments)
    return {UNREADABLE: arguments} if read is None else read


def _as_messages(turn: MessageParam) -> Iterator[Message]:
    """Each result of a tool is a message of its own, and comes before what the user says in that turn."""
    results = [block for block in turn.content if block.type == "tool_result"]
    for result in results:
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": _parts(result.content)}
    if (parts := _parts(turn.content)) or not results:
        reasoning = "".join(block.thinking for block in turn.content)
        calls = [_call(block) for block in turn.content if block.type == "tool_use"]
        yield {"role": turn.role, "content": parts, "reasoning_content": reasoning, "tool_calls": calls}


def _call(block: ContentBlock) -> dict[str, Any]:
    arguments = block.input[UNREADABLE] if list(block.input) == [UNREADABLE] else block.input
    return {"id": block.id, "function": {"name": block.name, "arguments": arguments}}


def _parts(blocks: list[ContentBlock]) -> list[dict[str, Any]]:
    parts = []
    for block in blocks:
        if block.type == "text":
            parts.append(text_part(block.text))
        elif block.type == "image":
            source = block.source
            parts.append(image_part(source.url or f"data:{source.media_type};base64,{source.data}"))
    return parts
