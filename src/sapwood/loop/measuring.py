"""Sampling and judging with no training: `sapwood eval`, and the pass rates that curation asks for."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from statistics import fmean

from sapwood.concurrency import run_to_end
from sapwood.config.schema import Config
from sapwood.errors import ConfigError, DataError
from sapwood.judges.panel import Panel
from sapwood.loop.evaluation import evaluate, marks, sample_tasks
from sapwood.loop.preflight import Checked
from sapwood.model.codec import Codec
from sapwood.model.language_model import LanguageModel
from sapwood.model.loading import load_model
from sapwood.monitor import Monitor
from sapwood.records import Task
from sapwood.rollout.choice import workflow_for
from sapwood.rollout.runner import Runner
from sapwood.rollout.workflow import Workflow
from sapwood.sampling.local import local_sampler


@asynccontextmanager
async def _runner(
    config: Config, codec: Codec, panel: Panel, workflow: Workflow, model: LanguageModel | None = None
) -> AsyncIterator[Runner]:
    async with panel, workflow, local_sampler(config, codec, model) as sampler:
        yield Runner(config, codec, sampler, panel, workflow)


async def evaluate_model(checked: Checked) -> Mapping[str, float | None]:
    tasks = checked.tasks["eval"][: checked.config.eval.rows]
    with Monitor(checked.config, 0, dry=True) as monitor:
        for warning in checked.warnings:
            monitor.warn(warning)
        async with _runner(checked.config, checked.codec, checked.panel, checked.workflow) as runner:
            results, _ = await evaluate(runner, tasks, 0, lambda done: monitor.activity("Evaluating", done, len(tasks)))
    return results


class PassRates:
    """The share of the policy's replies to each task that the run's judges find correct."""

    def __init__(self, config: Config) -> None:
        if not config.judges:
            raise ConfigError("judges: missing. pass_rate_filter scores the policy's replies with them.")
        self.config, self.codec, self.model = config, Codec(config), load_model(config)

    def __call__(self, tasks: Sequence[Task], samples: int) -> list[float | None]:
        return run_to_end(self._measure(tasks, samples))

    async def _measure(self, tasks: Sequence[Task], samples: int) -> list[float | None]:
        config, workflow = self.config, workflow_for(self.config)
        panel = Panel(config.judges, provided=workflow.provides)
        if problems := panel.problems(tasks):
            raise DataError(*problems)
        async with _runner(config, self.codec, panel, workflow, self.model) as runner:
            groups = await sample_tasks(runner, tasks, samples, config.rollout.temperature)
        marked = (marks(group, config.eval.judge, panel.names) for group in groups)
        return [fmean(correct for _, correct in replies) if replies else None for replies in marked]
