"""From tasks to judged groups. Training, evaluation and the dry run all come through here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from sapwood.config.schema import Config
from sapwood.judges.panel import Panel
from sapwood.model.codec import Codec
from sapwood.monitor.timer import StageTimer
from sapwood.records import Group, Task, TokenTree
from sapwood.rollout.stage import Stage
from sapwood.rollout.workflow import Workflow
from sapwood.sampling.request import Sampler, Sampling


@dataclass
class Runner:
    config: Config
    codec: Codec
    sampler: Sampler
    panel: Panel
    workflow: Workflow
    timer: StageTimer = field(default_factory=StageTimer)
    tree: TokenTree = field(default_factory=TokenTree)

    def new_groups(self, tasks: Sequence[Task], ids: Iterable[int], step: int, split: str = "train") -> list[Group]:
        tasks = [self.workflow.prepare(task) for task in tasks]
        prompts = self.tree.add_prompts(self.codec.encode_all([self.codec.prompt_text(task) for task in tasks]))
        return [
            Group(id=number, task=task, prompt=prompt, version=self.sampler.version, step=step, split=split)
            for number, task, prompt in zip(ids, tasks, prompts)
        ]

    async def complete(
        self,
        group: Group,
        size: int,
        temperature: float,
        changed: Callable[[], None] = lambda: None,
        sampled: Callable[[], None] = lambda: None,
    ) -> None:
        """Sample and judge what the group still lacks. `sampled` is called between the two."""
        settings = self.config.rollout
        sampling = Sampling(settings.max_new_tokens, temperature, settings.top_p, settings.top_k, tuple(settings.stop))
        stage = Stage(self.config, self.codec, self.sampler, self.panel, group, size, sampling, changed)
        try:
            with self.timer("sample"):
                await self.workflow.run(stage)
            sampled()
            with self.timer("judge"):
                await self.panel.score_group(group.items, max(group.step - 1, 0))
                for judging in stage.judging:
                    await judging
        finally:
            for judging in stage.judging:
                judging.cancel()
