"""One judge's function, and the filling of its parameters by name."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from sapwood import judges
from sapwood.config.code import load_code
from sapwood.config.judges import JudgeConfig
from sapwood.errors import ConfigError, suggestion
from sapwood.judges import math_answers, text
from sapwood.judges.scores import JudgeFailure
from sapwood.records import Item, Message, Task

REMOTE_RETRIES = 4
_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "math": math_answers.without_algebra,
    "exact": text.exact,
    "format": text.without_pattern,
    "length": text.length,
}
_ANSWER_CHECKS: dict[str, Callable[[Any], Any]] = {"math": math_answers.gold_answers, "exact": text.gold_texts}


def _replies(item: Item) -> list[Message]:
    return item.agent.messages or [{"role": "assistant", "content": item.rollout.response}]


_OF_REPLY: dict[str, Callable[[Item], Any]] = {
    "completion": lambda item: item.rollout.response,
    "prompt": lambda item: item.data.prompt,
    "messages": lambda item: item.data.messages + _replies(item),
    "completion_ids": lambda item: item.rollout.response_ids,
    "finish_reason": lambda item: item.rollout.finish_reason,
}
_OF_GROUP: dict[str, Callable[[Item], Any]] = {
    "prompts": _OF_REPLY["prompt"],
    "completions": lambda item: item.rollout.response if isinstance(item.data.prompt, str) else _replies(item),
    "completion_ids": _OF_REPLY["completion_ids"],
}
_LOGGERS = ("log_extra", "log_metric")
_OF_TASK = ("answer", "data_source", "ability", "tools")


@lru_cache(maxsize=4096)
def _as_parameter(column: str) -> str:
    return re.sub(r"\W+", "_", column.strip().lower())


class Judge:
    def __init__(self, config: JudgeConfig, provided: Collection[str]) -> None:
        assert config.name
        self.config, self.name, self.provided = config, config.name, provided
        self._key = f"judges.{self.name}"
        self.function = self._load()
        name = getattr(self.function, "__name__", None)
        built_in = str(name) if judges.BUILT_IN.get(str(name), "") == getattr(self.function, "__module__", None) else ""
        self.shortcut = _SHORTCUTS.get(built_in)
        self._check_answer = _ANSWER_CHECKS.get(built_in)
        default_retries = REMOTE_RETRIES if config.url or built_in == "llm" else 0
        self.retries = default_retries if config.retries is None else config.retries
        self.is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        self._read_signature(has_options=built_in not in ("", "code"))
        if built_in == "llm":
            from sapwood.judges.llm_verdict import credentials

            credentials(self._args.get("base_url"), self._args.get("api_key_env"))

    def _load(self) -> Callable[..., Any]:
        use = self.config.use
        if use is None:
            from sapwood.judges.remote import service

            return service(self.config)
        if isinstance(use, str) and use in judges.BUILT_IN:
            return getattr(judges, use)
        function = load_code(use, f"{self._key}.use", judges.BUILT_IN)
        if not callable(function) or inspect.isclass(function):
            raise ConfigError(f"{self._key}.use: expected a function or a callable object, not {function!r:.60}.")
        return function

    def _read_signature(self, has_options: bool) -> None:
        try:
            parameters = inspect.signature(self.function).parameters.values()
        except ValueError as error:
            raise ConfigError(f"{self._key}.use: {error}. Wrap it in a function that takes `completion`.") from error
        if any(one.kind is one.POSITIONAL_ONLY and one.default is one.empty for one in parameters):
            raise ConfigError(f"{self._key}.use: parameters are filled by name, so none can be positional-only.")
        named = {one.name: one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._args = {} if self.config.url else dict(self.config.args)
        for name in self._args:
            if name not in named and not self._takes_all:
                raise ConfigError(f"{self._key}.args: the judge takes no {name!r}. {suggestion(name, named)}")
        # A built-in's options come from the config alone, whatever columns a row happens to have.
        options = [one for one in named.values() if has_options and one.kind is one.KEYWORD_ONLY]
        self._check_options(options)
        self._fixed = {*self._args, *getattr(self.function, "keywords", ()), *(one.name for one in options)}
        self._wanted = [name for name in named if name not in self._fixed]

        # Some of TRL's functions name only `completion_ids`, and leave `completions` to **kwargs.
        like_trl = self._takes_all and not {"completion", "messages"} & set(named)
        inferred = bool({"completions", "prompts"} & set(named)) or (
            like_trl and ("completion_ids" in named or not self._wanted)
        )
        self.whole_group = inferred if self.config.whole_group is None else self.config.whole_group
        if self.whole_group and "completion" in self._wanted and not self.config.url:
            raise ConfigError(f"{self._key}: a judge of the whole group takes `completions`, not `completion`.")
        self.loggers = [name for name in _LOGGERS if self.whole_group and self._takes(name)]
        self.takes_provided = not self.whole_group and any(name in self.provided for name in self._wanted)
        self._getters = _OF_GROUP if self.whole_group else _OF_REPLY
        self._supplied = {*_OF_REPLY, *((*_OF_GROUP, *_LOGGERS, "trainer_state") if self.whole_group else ())}
        self._columns = [name for name in self._wanted if name not in self._supplied]
        self._required = [name for name in self._columns if named[name].default is named[name].empty]
        self._getters = {name: get for name, get in self._getters.items() if self._takes(name)}
        self._getters |= {name: get for name, get in _OF_REPLY.items() if name in self._wanted}

    def _check_options(self, options: list[inspect.Parameter]) -> None:
        for option in options:
            key = f"{self._key}.args.{option.name}"
            if option.name in self._args:
                try:
                    adapter = TypeAdapter(option.annotation, config=ConfigDict(allow_inf_nan=False))
                    self._args[option.name] = adapter.validate_python(self._args[option.name])
                except ValidationError as error:
                    raise ConfigError(f"{key}: {error.errors()[0]['msg']}.") from None
            elif option.default is option.empty:
                raise ConfigError(f"{key}: this judge needs it.")

    def _takes(self, name: str) -> bool:
        return name in self._wanted or (self._takes_all and name not in self._fixed)

    def problems(self, task: Task) -> Iterator[str]:
        """What keeps this judge from scoring replies to `task`, each as "field: what, fix"."""
        if not self._required:
            return
        found = self._from_row(task)
        for name in self._required:
            if name not in found and (self.whole_group or name not in self.provided):
                fix = _fix(name, tuple(task.row), self.whole_group)
                yield f"{name}: judge {self.name!r} needs it, and the row has none. {fix}"
        if self._check_answer and "answer" in found:
            try:
                self._check_answer(found["answer"])
            except ValueError as error:
                yield f"answer: {error}"

    def arguments(self, item: Item, provided: Mapping[str, Any]) -> dict[str, Any]:
        found = self._from_row(item.data) | {name: get(item) for name, get in self._getters.items()}
        # Live objects cannot reach a worker process, so a plain judge gets only those that it names.
        found |= {
            name: value
            for name, value in provided.items()
            if name in self._wanted or (self.is_async and self._takes(name))
        }
        if missing := [name for name in self._required if name not in found]:
            raise JudgeFailure(f"needs {missing[0]!r}, which neither the row nor the rollout has")
        return found | self._args

    def group_arguments(self, items: Sequence[Item], state: SimpleNamespace) -> dict[str, Any]:
        each = [self.arguments(item, {}) for item in items]
        names = dict.fromkeys(name for arguments in each for name in arguments)
        lists = {name: [arguments.get(name) for arguments in each] for name in names}
        return lists | self._args | ({"trainer_state": state} if self._takes("trainer_state") else {})

    def _from_row(self, task: Task) -> dict[str, Any]:
        row = task.row
        found = {}
        if self._takes_all:
            named = {_as_parameter(name) for name in self._wanted} | {"prompt", *self._fixed, *self._supplied}
            found = {column: value for column, value in row.items() if _as_parameter(column) not in named}
            if task.answer is not None and "answer" not in self._fixed and not (self.whole_group and "answer" in row):
                found["answer"] = task.answer
        for name in self._columns:
            # TRL's functions expect a column as the file has it, even one called `answer`.
            if name in _OF_TASK and not (self.whole_group and name in row) and getattr(task, name) is not None:
                found[name] = getattr(task, name)
            elif name in row and (row[name] is not None or name != "answer" or self.whole_group):
                found[name] = row[name]
            elif name != "answer":
                for column in row:
                    if _as_parameter(column) == _as_parameter(name):
                        found[name] = row[column]
        return found


@lru_cache(maxsize=256)
def _fix(name: str, columns: tuple[str, ...], whole_group: bool) -> str:
    if name == "answer":
        return "Add it, or name its column in data.answer_key."
    known = {*(_OF_GROUP if whole_group else _OF_REPLY), "answer", *map(_as_parameter, columns)}
    return f"Add the column, or rename the parameter. {suggestion(name, known)}"
