"""A chat completion as server-sent events, whose pieces add up to exactly the whole one."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import Any

from starlette.responses import StreamingResponse
from tokenizers.decoders import DecodeStream

from sapwood.errors import RunError
from sapwood.model.tool_calls import OPEN
from sapwood.sampling.endpoint.answering import Answer, usage
from sapwood.sampling.endpoint.http import ApiError


def stream(answer: Answer, growth: AsyncIterable[None] | None = None) -> StreamingResponse:
    """`growth` yields whenever the choices have grown, and ends when they are finished."""

    def events(choices: Iterator[dict[str, Any]]) -> bytes:
        return b"".join(_event(answer.envelope("chat.completion.chunk", [choice])) for choice in choices)

    async def lines() -> AsyncIterator[bytes]:
        writers = [_Writer(answer, index) for index in range(len(answer.choices))]
        yield events(writer.chunk({"role": "assistant", "content": ""}) for writer in writers)
        if growth:
            try:
                async for _ in growth:
                    if text := events(chunk for writer in writers for chunk in writer.advance()):
                        yield text
            except RunError as error:
                yield _event(ApiError(str(error), status=500).body)
                return
        yield events(chunk for writer in writers for chunk in writer.finish())
        if answer.ask.stream_options.include_usage:
            counts = usage(answer.prompt_tokens, answer.choices)
            yield _event(answer.envelope("chat.completion.chunk", []) | {"usage": counts})
        yield b"data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


def _event(body: dict[str, Any]) -> bytes:
    """In ASCII, since some clients also break lines at characters such as U+2028."""
    return f"data: {json.dumps(body)}\n\n".encode()


class _Writer:
    """One choice. It holds back text that may turn out to be a stop string or a tool call."""

    def __init__(self, answer: Answer, index: int) -> None:
        self.answer, self.index, self.choice = answer, index, answer.choices[index]
        self._marks = [*answer.stop, OPEN] if answer.ask.may_call else answer.stop
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._tokens_read = self._characters_sent = 0
        self._held = ""
        self._holds_the_rest = answer.ask.forces_call

    def chunk(self, delta: dict[str, Any], logprobs: Any = None, reason: str | None = None) -> dict[str, Any]:
        return {"index": self.index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def advance(self) -> Iterator[dict[str, Any]]:
        if self._holds_the_rest:
            return
        codec, start = self.answer.codec, self._tokens_read
        # The model's thread appends a token first and its logprob second.
        for token in self.choice.tokens[start : len(self.choice.logprobs)]:
            marks_call = self.answer.ask.may_call and not codec.decode([token]) and codec.decode([token], special=True)
            if marks_call or token in codec.end_tokens:
                self._holds_the_rest = True
                break
            self._held += self._decoder.step(codec.tokenizer.backend_tokenizer, token) or ""
            self._tokens_read += 1
        text, logprobs = self._release(), self.answer.logprobs(self.choice, start, self._tokens_read)
        if text or (logprobs and logprobs["content"]):
            yield self.chunk({"content": text}, logprobs)

    def finish(self) -> Iterator[dict[str, Any]]:
        message = self.answer.message(self.index)
        delta: dict[str, Any] = {"content": (message["content"] or "")[self._characters_sent :]}
        if calls := message.get("tool_calls"):
            delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(calls)]
        yield self.chunk(delta, self.answer.logprobs(self.choice, self._tokens_read, len(self.choice.tokens)))
        yield self.chunk({}, reason=self.answer.finish_reason(self.choice, message))

    def _release(self) -> str:
        held, may_call = self._held, self.answer.ask.may_call
        may_be_bare_call = may_call and not self._characters_sent and held.lstrip().startswith("{")
        if may_be_bare_call or any(mark in held for mark in self._marks):
            self._holds_the_rest = True
            return ""
        begun = (at for at in range(len(held)) if any(mark.startswith(held[at:]) for mark in self._marks))
        safe = held[: next(begun, None)] if self._marks else held
        safe = safe.rstrip() if may_call else safe
        self._held, self._characters_sent = held[len(safe) :], self._characters_sent + len(safe)
        return safe
