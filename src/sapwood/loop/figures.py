"""What a step's groups contribute to its row of metrics."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from sapwood.loop.filters import varied
from sapwood.records import Group, Item


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def reply_figures(items: Sequence[Item]) -> dict[str, float | None]:
    figures = {"reward": _mean(item.reward for item in items if not item.filtered)}
    for name in dict.fromkeys(name for item in items for name in item.judger.reward):
        judged = [item.judger for item in items if name in item.judger.reward]
        figures[f"reward/{name}"] = _mean(judger.reward[name] for judger in judged)
        figures[f"judge_failures/{name}"] = _mean(name in judger.errors for judger in judged)
    finished = [item for item in items if item.rollout.finished]
    if any(item.agent.turns for item in finished):
        figures["turns"] = _mean(len(item.agent.turns) for item in finished)
        figures["tool_errors"] = _mean(item.agent.extra_info.get("tool_errors") for item in finished)
    return figures | {
        "unparsed": _mean(bool(item.judger.unparsed) for item in finished),
        "cut_off": _mean(item.rollout.finish_reason == "length" for item in finished),
        "reply_length": _mean(item.rollout.num_return_tokens for item in finished),
        "sampled_tokens": sum(len(node.tokens) for node in {n for item in items for n in item.rollout.policy_nodes}),
    }


def batch_figures(groups: Sequence[Group], step: int) -> dict[str, float | None]:
    sampled = [group for group in groups if group.items[0].uid.env != "demonstration"]
    scored = [[item for item in group.items if item.reward is not None and not item.filtered] for group in sampled]
    return reply_figures([item for group in sampled for item in group.items]) | {
        "no_signal": _mean(not varied(items) for items, group in zip(scored, sampled) if len(group.items) > 1),
        "staleness": _mean(step - 1 - group.version for group in sampled),
        "left_out": sum(item.left_out is not None for group in groups for item in group.items),
    }
