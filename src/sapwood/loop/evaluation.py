"""Accuracy, pass@k and Best-of-N on held-out tasks, with confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from sapwood.concurrency import together
from sapwood.config.agent import AgentConfig
from sapwood.errors import RunError
from sapwood.loop.figures import reply_figures
from sapwood.records import Group, Item, Task
from sapwood.rollout.agents.credit import TurnTree
from sapwood.rollout.runner import Runner

REPLIES_AT_ONCE = 1024
REWARD_TIE = 1e-5
Z_95 = 1.959964


async def sample_tasks(
    runner: Runner,
    tasks: Sequence[Task],
    samples: int,
    temperature: float,
    step: int = 0,
    progress: Callable[[int], None] = lambda done: None,
) -> list[Group]:
    """Judged groups that are not for training. Their seeds are the same at every step."""
    groups = runner.new_groups(tasks, range(len(tasks)), step, "eval")
    waiting, done = iter(groups), 0

    async def work() -> None:
        nonlocal done
        for group in waiting:
            await runner.complete(group, samples, temperature)
            group.state, done = "consumed", done + 1
            progress(done)

    progress(0)
    await together(work() for _ in groups[: max(1, REPLIES_AT_ONCE // samples)])
    return groups


async def evaluate(
    runner: Runner, tasks: Sequence[Task], step: int, progress: Callable[[int], None]
) -> tuple[dict[str, float | None], list[Group]]:
    config = runner.config
    temperature = config.eval.temperature
    if temperature is None:
        temperature = 0.0 if config.eval.samples == 1 else config.rollout.temperature
    groups = await sample_tasks(runner, tasks, config.eval.samples, temperature, step, progress)
    searched = isinstance(config.agent, AgentConfig) and config.agent.search is not None and config.eval.samples > 1
    return summarise(groups, config.eval.judge, runner.panel.names, searched), groups


def summarise(
    groups: Sequence[Group], judge: str | None, judges: Sequence[str], searched: bool = False
) -> dict[str, float | None]:
    """A reply with no score is left out, and counted in `unscored`.

    The leaves of a search are not independent. So they give no pass@k, and each counts toward the accuracy by the
    chance that a single rollout would have ended there.
    """
    shares: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        if not (marked := marks(group, judge, judges)):
            continue
        scored, correct = [item for item, _ in marked], [float(is_right) for _, is_right in marked]
        shares["accuracy"].append(TurnTree(scored).values(correct)[None] if searched else fmean(correct))
        if (size := len(group.items)) > 1 and not searched:
            for k in sorted({2**power for power in range(1, size.bit_length())} | {size}):
                shares[f"pass@{k}"].append(pass_at(min(k, len(scored)), len(scored), int(sum(correct))))
        if size > 1 or searched:
            best = best_of(scored)
            shares["best_of_n"].append(next(is_right for item, is_right in marked if item is best))
    items = [item for group in groups for item in group.items]
    if not shares:
        reason = next((why for item in items for why in (item.left_out, *item.judger.errors.values()) if why), None)
        raise RunError(f"No reply of the evaluation has a score: {reason or 'no judge gave one'}")
    results = {
        **reply_figures(items),
        "rows": len(shares["accuracy"]),
        "unscored": sum(i.reward is None for i in items),
        **({"leaves": len(items) / len(groups)} if searched else {}),
    }
    for name, values in shares.items():
        results[name] = fmean(values)
        results[f"{name}_low"], results[f"{name}_high"] = wilson_interval(fmean(values), len(values))
    return results


def marks(group: Group, judge: str | None, judges: Sequence[str]) -> list[tuple[Item, bool]]:
    """The scored replies, and whether each is correct."""
    marked = []
    for item in group.items:
        scores = item.judger.reward
        names = [judge] if judge and judge in scores else [*judges, *scores]
        score = next((scores[name] for name in names if scores.get(name) is not None), None)
        if item.reward is not None and score is not None:
            marked.append((item, score >= 1))
    return marked


def best_of(items: Sequence[Item]) -> Item:
    """The highest reward wins, and of those that tie, the one with the fewest turns."""
    highest = max(item.reward for item in items if item.reward is not None)
    tied = (item for item in items if item.reward is not None and item.reward >= highest - REWARD_TIE)
    return min(tied, key=lambda item: len(item.agent.turns))


def pass_at(k: int, count: int, right: int) -> float:
    """The chance that k of `count` replies, drawn without replacement, include a right one."""
    return 1 - math.comb(count - right, k) / math.comb(count, k)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """95%, counting rows and not replies, since replies to one row are not independent."""
    pull = Z_95**2 / count
    centre, spread = share + pull / 2, Z_95 * math.sqrt((share * (1 - share) + pull / 4) / count)
    return max(0.0, (centre - spread) / (1 + pull)), min(1.0, (centre + spread) / (1 + pull))
