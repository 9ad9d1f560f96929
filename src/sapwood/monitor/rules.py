"""The signs of a run that looks healthy and learns nothing. Each warning names the setting to change."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from sapwood.config.schema import Config
from sapwood.monitor.history import Row
from sapwood.records import Group

PATIENCE = 5
"""Steps in a row that must show a sign."""
CUT_OFF_PATIENCE = 3
NEARLY_ALL = 0.95
LOW_ENTROPY = 0.1
WIDE_GAP = 0.1

Findings = Iterator[tuple[str, str]]
"""What each warning is about, by which it is given only once, and its text."""


def advice(rows: Sequence[Row], groups: Sequence[Group], config: Config, patience: int = PATIENCE) -> list[str]:
    """Warnings about the last `patience` of a run's `rows`, and about the `groups` of its latest step."""
    return [text for _, text in findings(rows, groups, config, patience)]


def evidence(rows: Sequence[Row]) -> list[Row]:
    """Those of a run's rows that `findings` can still need."""
    updates = _updates(rows)
    needed = {id(row) for row in (*updates[:PATIENCE], *updates[-PATIENCE:], *rows[-PATIENCE:])}
    return [row for row in rows if id(row) in needed]


def _updates(rows: Sequence[Row]) -> list[Row]:
    """A step in which no reply had an advantage measures neither entropy nor the gap."""
    return [row for row in rows if row.get("entropy") is not None]


def findings(rows: Sequence[Row], groups: Sequence[Group], config: Config, patience: int) -> Findings:
    yield from _judge_errors(groups)
    yield from _divergence(rows[-1] if rows else {})
    cut_off = list(_cut_off(rows, config, min(patience, CUT_OFF_PATIENCE)))
    yield from cut_off
    if len(rows) < patience:
        return
    last, updates = rows[-patience:], _updates(rows)
    yield from _failing_judges(last)
    if not cut_off:
        yield from _no_variance(last, config)
    if len(updates) < patience:
        return
    if not _scores_between(last, 0.9, 1):  # a model that has solved its tasks is rightly sure of itself
        yield from _entropy_collapse(updates[:patience], updates[-patience:])
    yield from _sampler_gap(updates[:patience], updates[-patience:], config)


def _column(rows: Sequence[Row], key: str) -> list[float]:
    """A figure in each row. If one row lacks it there is no evidence, and the list is empty."""
    values = [value for row in rows if (value := row.get(key)) is not None and math.isfinite(value)]
    return values if len(values) == len(rows) else []


def _always(rows: Sequence[Row], key: str, at_least: float = -math.inf, at_most: float = math.inf) -> bool:
    values = _column(rows, key)
    return bool(values) and at_least <= min(values) and max(values) <= at_most


def _scores_between(rows: Sequence[Row], low: float, high: float) -> bool:
    """Each judge's own scores show this, whatever its weight."""
    keys = [key for key in rows[-1] if key.startswith("reward/")] or ["reward"]
    return all(_always(rows, key, low, high) for key in keys)


def _during(rows: Sequence[Row]) -> str:
    return "in this step" if len(rows) == 1 else f"in the last {len(rows)} steps"


def _judge_errors(groups: Sequence[Group]) -> Findings:
    seen = set()
    for item in (item for group in groups for item in group.items):
        for judge, error in item.judger.errors.items():
            if judge not in seen:
                seen.add(judge)
                yield (
                    f"judge error {judge}",
                    f"Judge {judge!r} failed on {item.data.origin}: {error.strip().rstrip('.'):.1000}. "
                    "Its score is left out. Check that row, and this entry of judges.",
                )


def _failing_judges(last: Sequence[Row]) -> Findings:
    for key in last[-1]:
        if key.startswith("judge_failures/") and _always(last, key, at_least=0.25):
            judge = key.removeprefix("judge_failures/")
            yield (
                key,
                f"Judge {judge!r} failed on {fmean(_column(last, key)):.0%} of the replies {_during(last)}. "
                "Fix this entry of judges, or raise its timeout if it is slow.",
            )


def _divergence(row: Row) -> Findings:
    for key in ("loss", "grad_norm"):
        if row.get(key) is not None and not math.isfinite(row[key]):
            yield "divergence", f"{key} is {float(row[key])}. Lower the learning_rate, or set precision: fp32."
            return


def _cut_off(rows: Sequence[Row], config: Config, patience: int) -> Findings:
    last = rows[-patience:]
    if len(last) < patience or not _always(last, "cut_off", at_least=NEARLY_ALL):
        return
    replies = "Every reply" if _always(last, "cut_off", at_least=1) else "Nearly every reply"
    sign = f"{replies} {_during(last)} was cut off at {config.rollout.max_new_tokens} tokens"
    fix = "Raise rollout.max_new_tokens, or end replies with rollout.stop."
    if _always(last, "no_signal", at_least=NEARLY_ALL):
        yield "cut off, no signal", f"{sign} and the rewards do not vary, so nothing is being learned. {fix}"
    else:
        yield "cut off", f"{sign}, so the judges score unfinished text. {fix}"


def _no_variance(last: Sequence[Row], config: Config) -> Findings:
    compares_siblings = config.train.algorithm != "ppo" and config.rollout.group_size > 1
    if not (compares_siblings and _always(last, "no_signal", at_least=NEARLY_ALL) and _column(last, "reward")):
        return
    if _scores_between(last, NEARLY_ALL, 1):
        cause = "The tasks are too easy: put harder ones in data.train."
    elif _always(last, "unparsed", at_least=0.5):
        cause = "The judges find no answer in most replies: ask for their format in the prompts of data.train."
    elif _scores_between(last, -math.inf, 1 - NEARLY_ALL):
        cause = (
            "The tasks are too hard: put easier ones in data.train, raise rollout.group_size, "
            "or teach the task first with train.sft_warmup_steps."
        )
    else:
        cause = (
            "Each task is too hard or too easy, or the judges cannot tell replies apart: "
            "raise rollout.temperature or rollout.group_size, or change data.train."
        )
    yield "no variance", f"Rewards did not vary within groups {_during(last)}, so nothing is being learned. {cause}"


def _entropy_collapse(first: Sequence[Row], last: Sequence[Row]) -> Findings:
    before = _column(first, "entropy")
    if any(before) and _always(last, "entropy", at_most=min(LOW_ENTROPY, fmean(before) / 5)):
        yield (
            "entropy",
            f"Entropy has collapsed from {fmean(before):.2g} to {last[-1]['entropy']:.2g}, so the model hardly "
            "explores. Lower train.learning_rate, or raise train.entropy_coef, train.clip_high or train.kl_coef.",
        )


def _sampler_gap(first: Sequence[Row], last: Sequence[Row], config: Config) -> Findings:
    if not _always(last, "logprob_gap", at_least=WIDE_GAP):
        return
    before, now = _column(first, "logprob_gap"), fmean(_column(last, "logprob_gap"))
    grown = f", up from {fmean(before):.2g}" if before and now > 2 * fmean(before) else ""
    sign = f"The sampler's and the trainer's logprobs differ by {now:.2g} a token{grown}."
    if not any(row.get("staleness") for row in last):
        fix = "Check that sampler serves this model and these sampling settings." if config.sampler else ""
        yield "gap", f"{sign} Their weights should be the same. {fix or 'Set precision: fp32.'}"
    elif grown:
        yield (
            "gap",
            f"{sign} The samples are too old: lower synchronizer.sync_interval, synchronizer.sync_offset, "
            "buffer.max_staleness or train.learning_rate.",
        )
