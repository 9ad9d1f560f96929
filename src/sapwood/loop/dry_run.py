"""`sapwood dev`: the real loop for one small step, on the caller's thread, with a report of what it saw."""

import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sapwood.config.load import with_changes
from sapwood.config.schema import Config
from sapwood.errors import DataError, RunError
from sapwood.loop.evaluation import sample_tasks
from sapwood.loop.filters import group_filter
from sapwood.loop.placement import place_locally
from sapwood.loop.preflight import Checked, needs_of
from sapwood.loop.training import open_loop
from sapwood.model.codec import Codec
from sapwood.monitor import Monitor, advice
from sapwood.monitor.terminal import printable
from sapwood.records import Group, Item, Task
from sapwood.store import RunStore

PROMPTS, REPLIES = 2, 8
# Up to about this many rows, a step of the sampler takes no longer for having more of them.
FREE_ROWS = 32


async def dry_run(checked: Checked, scratch: Path) -> None:
    config, keeps, kept = checked.config, group_filter(checked.config.buffer.filter), []

    def try_filter(items: Sequence[Item]) -> bool:
        """A full step has more and larger groups to choose from, so a refusal here proves nothing."""
        kept.append(bool(keeps(items)))
        return True

    small = with_changes(_shrunk(config, scratch), buffer={"filter": try_filter})
    with RunStore(":memory:") as store, Monitor(small, small.train.steps or 1, dry=True) as monitor:
        for warning in checked.warnings:
            monitor.warn(warning)
        others: list[Group] = []
        try:
            async with open_loop(replace(checked, config=small), store, monitor, place_locally, dry=True) as loop:
                for step in range(1, loop.schedule.steps + 1):
                    row, groups = await loop.step(step)
                tasks = _other_kinds(checked, groups)
                if needs_of(config, "eval") == "prompt":
                    others = await sample_tasks(loop.runner, tasks, 1, config.rollout.temperature)
                elif tasks:
                    await loop.keeper.measure(tasks, step)
        except RunError as error:
            raise DataError(*_failures([group for group, _ in store.history()]) or [str(error)]) from error
        if failures := _failures([*(group for group, _ in store.history()), *others]):
            raise DataError(*failures)
    _report(checked, small, row, groups)
    refused = ["buffer.filter refused every group that was tried."] if kept and not any(kept) else []
    for warning in advice([row], groups, config, patience=1) + refused:
        Console().print(Text(f"Warning: {printable(warning)}", "yellow"))


def _shrunk(config: Config, scratch: Path) -> Config:
    train, warmup = config.train, min(config.train.sft_warmup_steps, 1)
    return with_changes(
        config,
        output=scratch,
        mode="both",
        rollout={"group_size": min(config.rollout.group_size, REPLIES), "partial": 0},
        synchronizer={"sync_interval": 1, "sync_offset": 0},
        train={
            "steps": warmup + 1,
            "sft_warmup_steps": warmup,
            "prompts_per_step": min(train.prompts_per_step, PROMPTS),
            "demonstrations_per_step": PROMPTS,
        },
    )


def _other_kinds(checked: Checked, tried: Sequence[Group]) -> list[Task]:
    """A held-out row, and a row for each `data_source` that the step did not draw, so that every judge has run."""
    held_out = checked.tasks.get("eval")
    seen, tasks = {repr(group.task.data_source) for group in tried}, held_out[:1] if held_out else []
    if needs_of(checked.config, "train") == "prompt":
        splits = filter(None, (checked.tasks["train"], held_out))
        for task in (task for split in splits for task in split.one_of_each_data_source()):
            if len(tasks) < 32 and repr(task.data_source) not in seen:
                seen.add(repr(task.data_source))
                tasks.append(task)
    return tasks


def _failures(groups: Sequence[Group]) -> list[str]:
    items = [item for group in groups for item in group.items]
    judges = (f"{i.data.origin}, judge {name}: {error}" for i in items for name, error in i.judger.errors.items())
    rollouts = (f"{item.data.origin}: {item.left_out}" for item in items if item.rollout.finish_reason == "failed")
    return list(dict.fromkeys([*judges, *rollouts]))


def _report(checked: Checked, small: Config, row: Mapping[str, float | None], groups: Sequence[Group]) -> None:
    console, config = Console(highlight=False), checked.config
    console.print(Text(", ".join(f"data.{split}: {len(tasks):,} rows" for split, tasks in checked.tasks.items())))
    console.rule(Text(f"{printable(str(groups[0].task.origin))}, with its trained tokens between ⟦ and ⟧"))
    console.print(_marked(groups[0].items[0], checked.codec))
    table = Table("row", "reply", "scores", "advantage", show_lines=True)
    for item in (item for group in groups for item in group.items[:4]):
        scores = "\n".join(
            f"{name}: {'none' if score is None else f'{score:.3g}'}" for name, score in item.judger.reward.items()
        )
        if item.judger.shaped_reward is not None:
            scores += f"\nshaped: {item.judger.shaped_reward:.3g}"
        reply = item.rollout.response if len(item.rollout.response) <= 300 else f"{item.rollout.response[:300]}…"
        cells = str(item.data.origin.row), reply, scores, item.left_out or f"{item.advantage or 0:+.2f}"
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console.print(table)

    tried, real = (c.train.prompts_per_step * (1 if c.train.offline else c.rollout.group_size) for c in (small, config))
    seconds = (row.get("sample_seconds") or 0) * max(1, real / max(tried, FREE_ROWS))
    seconds += (row.get("judge_seconds") or 0) + (row["update_seconds"] or 0) * real / tried
    console.print(f"All checks passed. A full step should take about {seconds:.2g} s and {_peak_gib():.1f} GiB.")


def _marked(item: Item, codec: Codec) -> Text:
    text = Text()
    for node in item.rollout.leaves[-1].path():
        words = printable(codec.decode(node.tokens, special=True))
        text.append(*((f"⟦{words}⟧", "bold green") if node.author == "policy" else (words, "dim")))
    return text


def _peak_gib() -> float:
    """A pass has a fixed budget, so a full step needs little more than a small one."""
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
