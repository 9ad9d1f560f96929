"""All the judges of a run, from checking the rows to each reply's weighted reward."""

import asyncio
from collections.abc import Awaitable, Collection, Iterable, Sequence
from math import fsum, isfinite
from types import SimpleNamespace
from typing import Any, Self
from weakref import WeakValueDictionary

from pydantic import ValidationError

from sapwood.config.judges import JudgeConfig, with_names
from sapwood.errors import ConfigError
from sapwood.judges.judge import Judge
from sapwood.judges.routing import Router, Unroutable, Weights
from sapwood.judges.runner import Runner
from sapwood.judges.scores import Unparsed, Verdict, describe
from sapwood.records import Item, Task


class Panel:
    """`inline` runs every judge on the caller's thread. `provided` names what the caller will pass to `score`."""

    def __init__(
        self,
        judges: Sequence[JudgeConfig],
        inline: bool = False,
        provided: Collection[str] = (),
        total_steps: int | None = None,
    ) -> None:
        try:
            configs = with_names([JudgeConfig.model_validate(judge) for judge in judges])
        except ValidationError as error:
            raise ConfigError(*(f"judges: {detail['msg']}" for detail in error.errors())) from None
        except ValueError as error:
            raise ConfigError(f"judges: {error}") from None
        self._runners = {str(config.name): Runner(Judge(config, provided), inline) for config in configs}
        self._router = Router(configs)
        self._total_steps = total_steps
        self._scoring: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self.names = list(self._runners)

    async def __aenter__(self) -> Self:
        try:
            await _together([runner.start() for runner in self._runners.values()])
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for runner in self._runners.values():
            await runner.close()

    def problems(self, tasks: Iterable[Task]) -> list[str]:
        """Why rows cannot be scored, each with its file, row and field."""
        problems: list[str] = []
        unclaimed: list[Task] = []
        picked_by_name = False
        for task in tasks:
            source = task.data_source
            try:
                names = self._router.weights(source)
            except Unroutable as error:
                problems.append(f"{task.origin}, data_source: {error}")
                continue
            if source and isinstance(source, str):
                picked_by_name |= source in self._runners
                if self._router.is_ambiguous(source):
                    unclaimed.append(task)
            for name in names:
                problems += (f"{task.origin}, {problem}" for problem in self._runners[name].judge.problems(task))
        if picked_by_name:
            problems += (
                f"{task.origin}, data_source: other rows name their judge, but none is called {task.data_source!r}. "
                f"Choose from {', '.join(self.names)}, or list it under `data_source` in the judges that serve it."
                for task in unclaimed
            )
        return problems

    def warnings(self, tasks: Iterable[Task]) -> list[str]:
        """The judges that no row picks."""
        unused = set(self.names)
        for task in tasks:
            unused.difference_update(self._chosen(task))
            if not unused:
                break
        return [
            f"Judge {name!r} scores no row, because no row's data_source picks it. "
            "To use it on every row, give it data_source: '*'."
            for name in sorted(unused)
        ]

    async def score(self, item: Item, **provided: Any) -> None:
        """Run the judges of single replies that have not scored `item` yet."""
        if not _has_reply(item):
            return
        async with self._scoring.setdefault(id(item), asyncio.Lock()):
            calls = []
            for name in self._chosen(item.data):
                runner = self._runners[name]
                if name in item.judger.reward or runner.judge.parameters.whole_group:
                    continue
                try:
                    arguments = runner.judge.parameters.for_reply(item, provided, runner.judge.is_async)
                    if verdict := runner.at_once(arguments):
                        _record(name, [item], verdict)
                    else:
                        calls.append(_call(runner, item, arguments))
                except Exception as error:
                    _record(name, [item], error)
            await _together(calls)

    async def score_group(self, items: Sequence[Item], step: int = 0) -> None:
        """Give every finished reply all its scores and its `weighted_reward`."""
        items = [item for item in items if _has_reply(item)]
        state = SimpleNamespace(global_step=step, max_steps=self._total_steps)
        chosen = [self._chosen(item.data) for item in items]
        calls = [
            self.score(item) for item, names in zip(items, chosen) if not names.keys() <= item.judger.reward.keys()
        ]
        for name, runner in self._runners.items():
            members = [item for item, names in zip(items, chosen) if name in names]
            if runner.judge.parameters.whole_group and any(name not in item.judger.reward for item in members):
                calls.append(_call_on_group(runner, members, state))
        await _together(calls)
        for item in items:
            self._weigh(item)

    def forget_failures(self, items: Iterable[Item]) -> None:
        """So that the judges that failed on these items are asked again."""
        for judger in (item.judger for item in items):
            for name in judger.errors.keys() & self._runners.keys():
                del judger.errors[name], judger.reward[name]

    def _chosen(self, task: Task) -> Weights:
        try:
            return self._router.weights(task.data_source)
        except Unroutable:
            return {}

    def _weigh(self, item: Item) -> None:
        judger = item.judger
        weights = {name: 1.0 for name in judger.reward if name not in self._runners}
        try:
            weights |= self._router.weights(item.data.data_source)
        except Unroutable as error:
            judger.errors["data_source"] = str(error)
        terms = []
        for name, weight in weights.items():
            if (score := judger.reward.get(name)) is None:
                continue
            if isfinite(weight * score):
                terms.append(weight * score)
            else:
                judger.reward[name], judger.errors[name] = None, f"gave {weight * score}, not a finite number"
        judger.weighted_reward = fsum(terms) if terms and not judger.errors else None


def _has_reply(item: Item) -> bool:
    return item.rollout.finish_reason not in ("failed", "paused")


async def _together(calls: Sequence[Awaitable[None]]) -> None:
    if len(calls) == 1:
        await calls[0]
    elif calls:
        await asyncio.gather(*calls)


async def _call(runner: Runner, item: Item, arguments: dict[str, Any]) -> None:
    try:
        _record(runner.judge.name, [item], await runner.call(arguments))
    except Exception as error:
        _record(runner.judge.name, [item], error)


async def _call_on_group(runner: Runner, items: Sequence[Item], state: SimpleNamespace) -> None:
    try:
        arguments = runner.judge.parameters.for_group(items, state)
        _record(runner.judge.name, items, await runner.call(arguments, len(items)))
    except Exception as error:
        _record(runner.judge.name, items, error)


def _record(name: str, items: Sequence[Item], outcome: Verdict | Exception) -> None:
    for index, item in enumerate(items):
        judger = item.judger
        if name in judger.reward:
            continue
        if isinstance(outcome, Exception):
            judger.reward[name], judger.errors[name] = None, describe(outcome)
            continue
        score = outcome.scores[index]
        judger.reward[name] = None if score is None else float(score)
        judger.errors.pop(name, None)
        if isinstance(score, Unparsed):
            judger.unparsed.append(name)
        logged = {column: values[index] for column, values in outcome.extras.items() if len(values) == len(items)}
        if logged or outcome.metrics:
            judger.extra_info[name] = logged | outcome.metrics
