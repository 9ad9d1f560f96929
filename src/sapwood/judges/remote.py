"""A judge that is a service: each reply, or each group, is one JSON POST."""

import json
import os
import ssl
from collections.abc import Callable
from functools import cache
from typing import Any

import httpx
from pydantic_core import to_json

from sapwood.config.judges import JudgeConfig
from sapwood.errors import ConfigError
from sapwood.judges.scores import JudgeFailure

MAX_RESPONSE_BYTES = 1 << 24


class Refused(JudgeFailure):
    """An error status. The address and the body stay out of the message, since either may hold a key."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"the service answered {response.status_code} {response.reason_phrase}")
        self.response = response


@cache
def tls_context() -> ssl.SSLContext:
    """The only costly part of a client. With it shared, each call can have a client of its own."""
    return httpx.create_ssl_context()


def secret(variable: str, key: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise ConfigError(f"{key}: the environment variable that it names is not set. Export it before the run.")
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{key}: the value of {variable} has characters that a key cannot have.")
    return value


def openai_key(base_url: str | None, variable: str | None, key: str) -> str:
    """From `variable`, which the setting `key` names. OPENAI_API_KEY goes only to the endpoint that it was set for."""
    if variable:
        return secret(variable, key)
    usual = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    if (base_url or usual).rstrip("/") == usual.rstrip("/") and os.environ.get("OPENAI_API_KEY", "").strip():
        return secret("OPENAI_API_KEY", key)
    return ""


def service(config: JudgeConfig) -> Callable[..., Any]:
    headers = {"Content-Type": "application/json"}
    if config.token_env:
        headers["Authorization"] = f"Bearer {secret(config.token_env, f'judges.{config.name}.token_env')}"
    tls_context()

    async def post(body: Any) -> Any:
        content = bytearray()
        async with (
            httpx.AsyncClient(verify=tls_context(), timeout=None, headers=headers) as client,
            client.stream("POST", str(config.url), content=to_json(body, inf_nan_mode="null")) as response,
        ):
            if not response.is_success:
                raise Refused(response)
            async for piece in response.aiter_bytes():
                content += piece
                if len(content) > MAX_RESPONSE_BYTES:
                    raise JudgeFailure(f"the service sent more than {MAX_RESPONSE_BYTES:,} bytes")
        return _scores(json.loads(content))

    def request(response: Any, prompt: Any, label: Any, extra_info: Any) -> dict[str, Any]:
        return {"response": response, "prompt": prompt, "label": label, "extra_info": extra_info or {}} | config.args

    async def one(completion: str, prompt: Any, answer: Any = None, extra_info: Any = None) -> Any:
        return await post(request(completion, prompt, answer, extra_info))

    async def group(completion: list[str], prompt: list[Any], answer: Any = None, extra_info: Any = None) -> Any:
        absent = [None] * len(completion)
        return await post(list(map(request, completion, prompt, answer or absent, extra_info or absent)))

    return group if config.whole_group else one


def _scores(body: Any) -> Any:
    if isinstance(body, list):
        return [_scores(entry) for entry in body]
    if not isinstance(body, dict):
        return body
    for key in ("score", "reward", "scores", "rewards"):
        if key in body:
            return _scores(body[key])
    raise JudgeFailure(f"the service's answer has no 'score' or 'reward', only {list(body)!r:.100}")
