"""Everything that can be checked before the model loads. `run`, `dev` and `eval` all start here."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from sapwood import monitor
from sapwood.config.schema import Config
from sapwood.data import Needs, Split, TaskSet, load_tasks
from sapwood.errors import ConfigError, DataError, InputError, suggestion
from sapwood.judges.panel import Panel
from sapwood.loop.triage import group_filter
from sapwood.records import Group
from sapwood.rollout.workflow import Workflow
from sapwood.support.dry import is_dry_run

if TYPE_CHECKING:
    from sapwood.policy.rendering.renderer import Renderer
    from sapwood.policy.settings import PolicySettings


class RewardPipeline(Protocol):
    """Changes the rewards of a judged group before it is stored, as curation's experience pipeline does."""

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *error: Any) -> object: ...

    async def process(self, group: Group) -> None: ...


@dataclass
class Inputs:
    """The rows, and the parts that sample and score them, as far as they can be checked without the model."""

    config: Config
    tasks: dict[Split, TaskSet]
    panel: Panel
    workflow: Workflow
    pipeline: RewardPipeline | None
    warnings: list[str]

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the datasets that decide what the run ends with."""
        selects = self.config.eval.selects
        return {split: tasks.fingerprint for split, tasks in self.tasks.items() if split != "eval" or selects}

    @property
    def samples(self) -> bool:
        """Whether this process samples any replies."""
        splits = self.tasks.keys() - ({"train"} if self.config.mode == "train" else set())
        return any(needs_of(self.config, split) == "prompt" for split in splits)


@dataclass
class Checked(Inputs):
    """Inputs whose rows all go through the model's chat template and fit its context."""

    renderer: "Renderer"
    longest_row: int = 0
    """In tokens, of the rows that are trained on. An episode's later turns are not known yet."""

    def memory_plan(self, settings: "PolicySettings") -> str:
        """What training this run on a policy with `settings` takes. Refuses what cannot fit."""
        from sapwood.policy.planning import announce_plan

        return announce_plan(settings, self.longest_row)


def check_inputs(
    config: Config,
    sources: dict[Split, Any],
    make_workflow: Callable[[Config], Workflow],
    make_pipeline: Callable[[Config], RewardPipeline | None],
) -> Inputs:
    """`sources` has the splits that are needed. Raises one error with every problem that was found."""
    problems, tasks, warnings = _Problems(), {}, []
    with problems.collect():
        _check_settings(config)
    with problems.collect():
        monitor.check(config)
    pipeline, panel, workflow = None, None, Workflow()
    with problems.collect():
        pipeline = make_pipeline(config)
    with problems.collect():
        workflow = make_workflow(config)
    with problems.collect():
        panel = Panel(config.judges, provided=workflow.provides, total_steps=config.train.steps)
        if config.eval.judge and config.eval.judge not in panel.names and not workflow.gives_reward:
            raise ConfigError(
                f"eval.judge: there is no judge {config.eval.judge!r}. {suggestion(config.eval.judge, panel.names)}"
            )
    for split, source in sources.items():
        with problems.collect():
            if source is None:
                raise ConfigError(f"data.{split}: missing. Give a file, a folder, a hub dataset or rows.")
            tasks[split] = load_tasks(source, config.data, split, needs_of(config, split))
            warnings += tasks[split].warnings
    sampled = [tasks[split] for split in tasks if needs_of(config, split) == "prompt"]
    will_sample = sampled or ("train" not in sources and needs_of(config, "train") == "prompt")
    with problems.collect():
        if will_sample and not (config.judges or config.agent):
            if config.is_scored:
                raise ConfigError("judges: missing. Add one, such as {use: math} or {use: 'rewards.py:score'}.")
            if "eval" in tasks:
                raise ConfigError(
                    "data.eval: an evaluation needs judges. Add one, with `weight: 0` if it should only measure, "
                    "or remove data.eval."
                )
    for task_set in sampled:
        if found := workflow.problems(task_set) + (panel.problems(task_set) if panel else []):
            problems.errors.append(DataError(*_once(found, len(task_set))))
    problems.raise_any()
    assert panel
    warnings += panel.warnings(task for task_set in sampled for task in task_set) if sampled else []
    return Inputs(config, tasks, panel, workflow, pipeline, warnings)


def check_with_model(inputs: Inputs) -> Checked:
    """It comes second, because the tokenizer takes seconds to import and a bad row should not wait for that."""
    from sapwood.loop.lengths import Limit, fit_to_context
    from sapwood.policy.model.hardware import choose_device
    from sapwood.policy.model_files import model_files
    from sapwood.policy.rendering.renderer import Renderer

    config, problems = inputs.config, _Problems()
    with problems.collect():
        if is_dry_run() or not config.cluster:  # On a cluster, the devices are the workers'.
            choose_device(config.device)
    checked = Checked(**vars(inputs), renderer=Renderer(config.policy))
    if model_files(config).adapter:  # Only its files show that a hub name is an adapter.
        config.train.default_learning_rate(lora=True)
    for split, tasks in inputs.tasks.items():
        needs, limits = needs_of(config, split), []
        if needs == "prompt" or config.data.max_prompt_tokens:
            limits.append(Limit("data.max_prompt_tokens", config.data.max_prompt_tokens, "prompt"))
        if needs != "prompt":
            limits.append(Limit("train.max_sequence_tokens", config.train.max_sequence_tokens, needs))
        with problems.collect():
            checked.tasks[split], notes, longest_row = fit_to_context(
                tasks, split, limits, config.rollout.max_new_tokens, checked.renderer, inputs.workflow.prepare
            )
            checked.warnings += notes
            if split != "eval":
                checked.longest_row = max(checked.longest_row, longest_row)
    problems.raise_any()
    return checked


def needs_of(config: Config, split: Split) -> Needs:
    """Without judges, SFT and DPO are evaluated by their loss on held-out replies."""
    if split == "demonstrations":
        return "response"
    return config.train.method.data if split == "train" or not config.judges else "prompt"


def _check_settings(config: Config) -> None:
    if config.model is None:
        raise ConfigError("model: missing. Give a hub name or a folder.")
    group_filter(config.buffer.filter)
    if config.train.advantage or config.train.loss:
        config.train.method.advantage_function()
        config.train.method.loss_function()


class _Problems:
    def __init__(self) -> None:
        self.errors: list[InputError] = []

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.errors.append(error)

    def raise_any(self) -> None:
        if self.errors:
            raise type(self.errors[0])(*(problem for error in self.errors for problem in error.problems))


def _once(problems: list[str], rows: int) -> list[str]:
    """What is wrong with every row, such as a judge's misspelt parameter, is said once."""
    alike = defaultdict(list)
    for problem in problems:
        alike[re.sub(r"^.*?, row \d+", "", problem, count=1)].append(problem)
    everywhere = [same for same in alike.values() if len(same) == rows > 1]
    said = {problem for same in everywhere for problem in same}
    return [
        *(f"{same[0]} This goes for all {rows:,} rows." for same in everywhere),
        *(problem for problem in problems if problem not in said),
    ]
