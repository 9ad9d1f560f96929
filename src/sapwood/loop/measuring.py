"""Sampling and judging with no training: `sapwood eval`, and the pass rates that curation asks for."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from statistics import fmean
from typing import cast

from sapwood.concurrency import run_to_end
from sapwood.config.agent import AgentConfig
from sapwood.config.schema import Config
from sapwood.errors import ConfigError, DataError
from sapwood.judges.panel import Panel
from sapwood.loop.evaluation import best_of, evaluate, marks, sample_tasks
from sapwood.loop.preflight import Checked
from sapwood.model.codec import Codec
from sapwood.model.language_model import LanguageModel
from sapwood.model.loading import load_model
from sapwood.monitor import Monitor
from sapwood.records import Group, Item, Node, Task
from sapwood.rollout.agents import AgentWorkflow
from sapwood.rollout.choice import workflow_for
from sapwood.rollout.runner import Runner, Workflow
from sapwood.sampling.local import local_sampler
from sapwood.sampling.request import Sampler


@asynccontextmanager
async def _runner(
    config: Config, codec: Codec, panel: Panel, workflow: Workflow, model: LanguageModel | None = None
) -> AsyncIterator[Runner]:
    async with panel, workflow, local_sampler(config, codec, model) as sampler:
        yield Runner(config, codec, sampler, panel, workflow)


class _EndpointRunner(Runner):
    """The endpoint applies its own template, so the prompts have no tokens here."""

    def new_groups(self, tasks: Sequence[Task], ids: Iterable[int], step: int, split: str = "train") -> list[Group]:
        return [
            Group(id=number, task=self.workflow.prepare(task), prompt=Node(None, (), "prompt"), step=step, split=split)
            for number, task in zip(ids, tasks)
        ]


@asynccontextmanager
async def _endpoint_runner(checked: Checked) -> AsyncIterator[Runner]:
    from sapwood.rollout.agents.endpoint import EndpointPolicy

    config, workflow = checked.config, checked.workflow
    if not config.agent:  # A single reply is an episode with no tools.
        workflow = AgentWorkflow(config, AgentConfig(max_turns=1))
    if not isinstance(workflow, AgentWorkflow):
        raise ConfigError("eval.base_url: an outside agent is given Sapwood's own endpoint. Remove one or the other.")
    workflow.policy = policy = EndpointPolicy(config, workflow.settings.concurrency)
    async with checked.panel, workflow, policy.client:
        yield _EndpointRunner(config, checked.codec, cast(Sampler, policy), checked.panel, workflow)


async def evaluate_model(checked: Checked) -> tuple[dict[str, float | None], list[Item | None]]:
    """The figures, and each row's best reply, which is None if none has a score."""
    config = checked.config
    tasks = checked.tasks["eval"][: config.eval.rows]
    with Monitor(config, 0, dry=True) as monitor:
        for warning in checked.warnings:
            monitor.warn(warning)
        async with (
            _endpoint_runner(checked)
            if config.eval.base_url
            else _runner(config, checked.codec, checked.panel, checked.workflow)
        ) as runner:
            results, groups = await evaluate(runner, tasks, 0, lambda n: monitor.activity("Evaluating", n, len(tasks)))
    if not results["sampled_tokens"]:  # The endpoint does not report its usage.
        results |= {"sampled_tokens": None, "reply_length": None}
    return results, [best_of(g.items) if any(item.reward is not None for item in g.items) else None for g in groups]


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
