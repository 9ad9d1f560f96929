"""The experience pipeline, as the training loop sees it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Self

from pydantic_core import from_json, to_json

from sapwood.config.schema import Config
from sapwood.curate.client import RemoteShaper
from sapwood.curate.rows import STATS, as_text
from sapwood.curate.settings import CurationSettings
from sapwood.curate.shaping import Experiences, Shaper
from sapwood.errors import RunError
from sapwood.records import Group
from sapwood.support.dry import is_dry_run

GROUPS_AT_ONCE = 32
SOURCE = "experience pipeline: "
"""What a reason starts with, for those who read it."""


def experience_pipeline(config: Config) -> "ExperiencePipeline | None":
    """The run's experience pipeline, if it has one."""
    settings = CurationSettings.of(config) if config.data_processor else None
    if not (settings and settings.data_processor.experiences.active):
        return None
    return ExperiencePipeline(settings, imitates=config.train.method.imitates)


class ExperiencePipeline:
    """Scores, filters and shapes each judged group. Building it checks the recipe."""

    def __init__(self, settings: CurationSettings, imitates: bool = False) -> None:
        """`imitates` says that the replies which are kept are trained on by SFT, whatever their rewards."""
        self._shaper = RemoteShaper(settings) if settings.data_processor.data_processor_url else Shaper(settings)
        self._threads = ThreadPoolExecutor(GROUPS_AT_ONCE, "experiences")
        self._has_worked = False
        self._last_failure: str | None = None
        self._imitates = imitates
        self.warnings = self._shaper.warnings

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self._shaper.start)
        return self

    async def __aexit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self._shaper.close)
        if is_dry_run() and self._last_failure and not (self._has_worked or any(error)):
            raise RunError(
                f"The experience pipeline failed on every reply that was tried. The last: {self._last_failure}"
            )

    async def process(self, group: Group) -> None:
        """Shape and filter a group's replies. It starts from the judges' rewards, so a second call changes nothing."""
        judged = [
            item
            for item in group.items
            if item.judger.weighted_reward is not None and (item.filtered or not item.left_out)
        ]
        items = [item for item in judged if not item.failure]
        if not items:
            return
        # The task's own stats describe the task. Passed on, they would be taken for every reply's.
        columns = {key: value for key, value in group.task.row.items() if key != STATS}
        any_reasoning = any(item.rollout.content is not None for item in items)
        experiences = Experiences(
            origin=group.task.origin,
            columns=from_json(to_json(columns, bytes_mode="base64", fallback=str)),
            prompt_text=as_text(group.task.prompt),
            responses=[item.rollout.response for item in items],
            parts=[(item.rollout.reasoning, item.rollout.final) for item in items] if any_reasoning else [],
            rewards=[item.judger.weighted_reward or 0.0 for item in items],
        )
        if is_dry_run():
            verdicts = self._shaper.judge(experiences)
        else:
            verdicts = await asyncio.wrap_future(self._threads.submit(self._shaper.judge, experiences))
        rewards = [item.judger.weighted_reward or 0.0 for item in judged]
        average = min(fmean(rewards), max(rewards))  # Rounding must not put equal rewards below their own mean.
        for item, reward, verdict in zip(items, experiences.rewards, verdicts, strict=True):
            self._has_worked |= verdict.reward is not None
            self._last_failure = verdict.failure or self._last_failure
            if verdict.unwanted and reward < average and not self._imitates:
                # Left out, it would escape its penalty, and the policy would learn to get its bad replies filtered.
                verdict.failure, verdict.left_out = verdict.left_out, None
            item.judger.stats = verdict.stats
            item.judger.shaped_reward = verdict.reward
            item.leave_out(verdict.left_out and SOURCE + verdict.left_out, by="pipeline")
            item.failure = verdict.failure and SOURCE + verdict.failure
