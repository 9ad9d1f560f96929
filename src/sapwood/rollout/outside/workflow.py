"""The workflow of an outside agent: a loopback server, on which each attempt has a base URL of its own."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import AsyncExitStack
from typing import Any, Self

from starlette.requests import Request
from starlette.responses import Response

from sapwood.concurrency import task_group
from sapwood.config.base import Section
from sapwood.config.outside import OutsideAgentConfig
from sapwood.config.schema import Config
from sapwood.errors import ConfigError
from sapwood.records import Item, Task, TokenTree
from sapwood.rollout.outside.attempt import REWARD_NAME, Attempt
from sapwood.rollout.outside.function import LLM, MODEL_NAME, AgentFunction
from sapwood.rollout.runner import Workflow
from sapwood.rollout.stage import Stage
from sapwood.sampling.endpoint.answering import model_list
from sapwood.sampling.endpoint.asking import ChatAsk
from sapwood.sampling.endpoint.http import ApiError, application, read
from sapwood.sampling.endpoint.streaming import stream
from sapwood.serving import served

BASE = "/attempt/{key}/v1"


class RewardAsk(Section):
    reward: float


class OutsideWorkflow(Workflow):
    gives_reward = True

    def __init__(self, config: Config, inline: bool = False) -> None:
        """With `inline`, attempts run one at a time, so that a debugger has the terminal to itself."""
        assert isinstance(config.agent, OutsideAgentConfig)
        if any(judge.name == REWARD_NAME for judge in config.judges):
            raise ConfigError(f"judges: {REWARD_NAME!r} is the name of the agent's own reward. Rename that judge.")
        if config.data.reply_prefix:
            raise ConfigError("data.reply_prefix: an outside agent writes its own requests, without it. Remove it.")
        self._function, self._trains = AgentFunction(config.agent.use), config.agent.train
        self._concurrency = 1 if inline else config.agent.concurrency
        self._attempts: dict[str, Attempt] = {}
        self._prompts = TokenTree()
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        routes = {
            f"POST {BASE}/chat/completions": self._chat,
            f"GET {BASE}/models": self._models,
            f"POST {BASE}/reward": self._reward,
        }
        self._url = await self._resources.enter_async_context(served(application(routes)))
        self._resources.callback(self._function.close)
        self._places = asyncio.Semaphore(self._concurrency)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    def problems(self, tasks: Iterable[Task]) -> list[str]:
        return [problem for task in tasks for problem in self._function.problems(task)]

    async def run(self, stage: Stage) -> None:
        async def finish(item: Item) -> None:
            async with self._places:  # Outside the attempt, so that waiting does not count against its time limit.
                await stage.attempt(item, self.episode)
            stage.judge(item)

        await stage.for_each_item(finish)

    async def episode(self, item: Item, stage: Stage) -> None:
        key, run = secrets.token_urlsafe(24), stage.sampling
        settings = {"temperature": run.temperature, "top_p": run.top_p, "max_tokens": run.max_new_tokens}
        llm = LLM(self._url + BASE.format(key=key), settings)
        async with task_group() as work:
            attempt = self._attempts[key] = Attempt(item, stage, self._trains, self._prompts, work)
            try:
                returned = await self._function(item.data, llm, attempt.emit_reward)
            finally:
                self._attempts.pop(key).close()
        attempt.finish(returned)

    def _attempt(self, http: Request) -> Attempt:
        if (attempt := self._attempts.get(http.path_params["key"])) is None:
            raise ApiError("This attempt is over. Use the base URL that each attempt is given.", status=404)
        return attempt

    async def _chat(self, http: Request) -> Response | dict[str, Any]:
        ask = await read(http, ChatAsk)
        try:
            answer = await self._attempt(http).answer(ask, http.headers.get("x-stainless-retry-count", "0") != "0")
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and not task.cancelling():
                self._attempt(http)  # The client is still there, and must learn that its attempt has ended.
            raise
        return stream(answer) if ask.stream else answer.body()

    async def _models(self, http: Request) -> dict[str, Any]:
        return model_list(MODEL_NAME, self._attempt(http).stage.codec.context_length)

    async def _reward(self, http: Request) -> dict[str, Any]:
        self._attempt(http).emit_reward((await read(http, RewardAsk)).reward)
        return {}
