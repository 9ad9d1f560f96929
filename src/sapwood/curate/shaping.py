"""Scoring experiences with a recipe, and shaping their rewards with its stats."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from sapwood.config.curate import ShapingRule
from sapwood.config.schema import Config
from sapwood.curate.operators import Context
from sapwood.curate.recipe import MAX_FAILURES_IN_A_ROW, build
from sapwood.curate.rows import Row
from sapwood.curate.sentence import recipe_for, save_recipe
from sapwood.curate.stats import is_number
from sapwood.errors import ConfigError, RunError, suggestion
from sapwood.records import Origin, Record

RECIPE_FILE = "experience_recipe.yaml"
MOST_REPLIES = 65_536
OPERATIONS = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul, "DIV": operator.truediv}


class Experiences(Record):
    """The replies of one group, as they travel to the processor."""

    origin: Origin
    columns: dict[str, Any]
    prompt_text: str
    responses: Annotated[list[str], Field(max_length=MOST_REPLIES, fail_fast=True)]
    rewards: Annotated[list[float], Field(max_length=MOST_REPLIES, fail_fast=True)]

    @model_validator(mode="after")
    def _one_reward_a_reply(self) -> Self:
        if len(self.responses) != len(self.rewards):
            raise ValueError("give one reward for each response")
        return self


class Verdict(Record):
    stats: dict[str, Any] = Field(default_factory=dict)
    reward: float | None = None
    left_out: str | None = None


def shape(reward: float, stats: Mapping[str, Any], rules: Sequence[ShapingRule]) -> float:
    """Raises ArithmeticError with the reason where there is no finite result."""
    for rule in rules:
        stat = stats.get(rule.stats_key)
        if stat is None or not is_number(stat):
            raise ArithmeticError(f"it has no {rule.stats_key}")
        if rule.op_type == "DIV" and rule.weight * stat == 0:
            raise ArithmeticError(f"its {rule.stats_key} is 0, which DIV cannot divide by")
        reward = OPERATIONS[rule.op_type](reward, rule.weight * stat)
    if not math.isfinite(reward):
        raise ArithmeticError("its shaped reward is not finite")
    return reward


class Shaper:
    """The experience pipeline's work, in this process. Several threads may call `judge` at once."""

    def __init__(self, config: Config, trial: bool = False) -> None:
        settings = config.data_processor and config.data_processor.experience_pipeline
        assert settings
        self._rules = settings.reward_shaping
        self._reward_key = settings.format.reward_key or "reward"
        self._context = Context(
            config, ["prompt_text", "response_text"], "response_text", experiences=True, trial=trial
        )
        self._saved = config.output / RECIPE_FILE
        self._failures_in_a_row = 0
        with self._context.resources as resources:
            self._recipe, self._recipe_file = recipe_for(settings, self._context, self._saved)
            self._operators = build(self._recipe, self._context, self._recipe_file)
            self._check_rules()
            self._context.resources = resources.pop_all()
        self.warnings = self._context.warnings

    def start(self) -> None:
        if not (self._recipe_file or self._context.trial):
            save_recipe(self._recipe, self._saved)

    def close(self) -> None:
        self._context.resources.close()

    def _check_rules(self) -> None:
        computed = {stat for each in self._operators for stat in each.stats}
        for place, rule in enumerate(self._rules):
            if rule.stats_key not in computed:
                hint = suggestion(rule.stats_key, computed) if computed else "Add a filter that does."
                raise ConfigError(
                    f"data_processor.experience_pipeline.reward_shaping.{place}.stats_key: "
                    f"no operator of the recipe computes {rule.stats_key!r}. {hint}"
                )

    def judge(self, group: Experiences) -> list[Verdict]:
        shared = group.columns | {"prompt_text": group.prompt_text}
        rows = [
            Row(
                Origin(f"{group.origin}, replies", place),
                shared | {"response_text": response, self._reward_key: reward},
            )
            for place, (response, reward) in enumerate(zip(group.responses, group.rewards, strict=True), 1)
        ]
        places = {row.origin: place for place, row in enumerate(rows)}
        verdicts = [Verdict() for _ in rows]
        failures = []
        for step in self._operators:
            rows, arrived = list(step.run(rows)), [row.origin for row in rows]
            if sorted(row.origin for row in rows) != sorted(arrived):
                raise ConfigError(f"{step.name} splits or joins rows, which replies do not allow. Remove it.")
            for row in rows:
                verdict = verdicts[places[row.origin]]
                verdict.stats = row.stats
                if row.failure:
                    failures.append(f"{step.name} failed: {row.failure}")
                    verdict.left_out = failures[-1]
                elif row.dropped:
                    verdict.left_out = f"{step.name} dropped it: {row.dropped}"
            rows = [row for row in rows if not (row.failure or row.dropped)]
        for verdict, reward in zip(verdicts, group.rewards):
            try:
                verdict.reward = None if verdict.left_out else shape(reward, verdict.stats, self._rules)
            except ArithmeticError as error:
                verdict.left_out = str(error)
                failures.append(verdict.left_out)
        self._stop_if_broken(failures, verdicts)
        return verdicts

    def _stop_if_broken(self, failures: list[str], verdicts: list[Verdict]) -> None:
        any_passed = any(not verdict.left_out for verdict in verdicts)
        self._failures_in_a_row = 0 if any_passed else self._failures_in_a_row + len(failures)
        if failures and self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise RunError(
                f"The experience pipeline failed on {self._failures_in_a_row} replies running. The last: {failures[-1]}"
            )
