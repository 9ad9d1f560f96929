"""The signs of a run that looks healthy and learns nothing. Each warning names the setting to change."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import fmean

from sapwood.config.agent import AgentConfig
from sapwood.config.schema import Config
from sapwood.monitor.history import Row
from sapwood.records import Group

PATIENCE = 5
"""Steps in a row that must show a sign."""
CUT_OFF_PATIENCE = 3
NEARLY_ALL = 0.95
MOST = 0.5
LOW_ENTROPY = 0.1
WIDE_GAP = 0.1
CUT_OFF_AND_STUCK = "cut off, no signal"

Findings = Iterator[tuple[str, str]]
"""What each warning is about, by which it is given only once, and its text."""


def evidence(rows: Sequence[Row]) -> list[Row]:
    """Those of a run's rows that `findings` can still need."""
    updates = _updates(rows)
    needed = {id(row) for row in (*updates[:PATIENCE], *updates[-PATIENCE:], *rows[-PATIENCE:])}
    return [row for row in rows if id(row) in needed]


def _updates(rows: Sequence[Row]) -> list[Row]:
    """A step in which no reply had an advantage measures neither entropy nor the gap."""
    return [row for row in rows if row.get("entropy") is not None]


def findings(rows: Sequence[Row], groups: Sequence[Group], config: Config, patience: int) -> Findings:
    """Warnings about the last `patience` of a run's `rows`, and about the `groups` of its latest step."""
    yield from _failures(groups)
    yield from _unplayed_roles(groups)
    yield from _divergence(rows[-1] if rows else {})
    yield from _nothing_trained(rows[-1] if rows else {}, groups)
    cut_off = list(_cut_off(rows, groups, config, min(patience, CUT_OFF_PATIENCE)))
    yield from cut_off
    if len(rows) < patience:
        return
    last, updates = rows[-patience:], _updates(rows)
    yield from _failing_judges(last, groups)
    if CUT_OFF_AND_STUCK not in dict(cut_off):
        yield from _no_variance(last, config)
    if len(updates) < patience:
        return
    if not _scores_between(last, 0.9, 1):  # a model that has solved its tasks is rightly sure of itself
        yield from _entropy_collapse(updates[:patience], updates[-patience:])
    yield from _sampler_gap(updates[:patience], updates[-patience:], config)


def evaluation_findings(row: Row, groups: Sequence[Group], config: Config) -> Findings:
    yield from _failures(groups)
    for name, metrics in row.get("sets", {"the evaluation": row}).items():
        if (share := metrics.get("cut_off") or 0) > MOST:
            limit, fix = _what_cut_off(groups, config)
            sign = f"{share:.0%} of the replies in {name} were {limit}"
            yield "cut off in evaluation", f"{sign}, so the judges score unfinished text. {fix}"


def _column(rows: Sequence[Row], key: str) -> list[float]:
    """A metric in each row. If one row lacks it there is no evidence, and the list is empty."""
    values = [value for row in rows if (value := row.get(key)) is not None and math.isfinite(value)]
    return values if len(values) == len(rows) else []


def _always(rows: Sequence[Row], key: str, at_least: float = -math.inf, at_most: float = math.inf) -> bool:
    values = _column(rows, key)
    return bool(values) and at_least <= min(values) and max(values) <= at_most


def _mostly(rows: Sequence[Row], *keys: str) -> bool:
    """Whether one of these metrics is above 0 in most of the rows."""
    return fmean(any(row.get(key) for key in keys) for row in rows) > MOST


def _scores_between(rows: Sequence[Row], low: float, high: float) -> bool:
    """Each judge's own scores show this, whatever its weight."""
    keys = [key for key in rows[-1] if key.startswith("reward/")] or ["reward"]
    return all(_always(rows, key, low, high) for key in keys)


def _during(rows: Sequence[Row]) -> str:
    return "in this step" if len(rows) == 1 else f"in the last {len(rows)} steps"


def _failures(groups: Sequence[Group]) -> Findings:
    """The first failure of each judge and of a rollout, and the first outage of each judge."""
    found: dict[str, str] = {}
    penalty = "Such a reply earns the lower of 0 and its group's lowest reward, and is never correct."
    for item in (item for group in groups for item in group.items):
        origin, judger = item.data.origin, item.judger
        for judge, error in judger.errors.items():
            sign = f"Judge {judge!r} failed on {origin}: {_sentence(error)}"
            if judge in judger.outages:
                found.setdefault(f"judge outage {judge}", f"{sign} That is an outage, so the reply has no score.")
            else:
                found.setdefault(f"judge error {judge}", f"{sign} {penalty} Check that row, and this entry of judges.")
        if item.failure and not judger.errors:
            about = "failed rollout" if item.crashed else "cut-off rollout"
            found.setdefault(about, f"A reply to {origin} failed: {_sentence(item.failure)} {penalty}")
        elif item.rollout.finish_reason == "failed" and item.left_out:
            found.setdefault("rollout outage", f"A rollout of {origin} is left out: {_sentence(item.left_out)}")
    yield from found.items()


def _sentence(text: str) -> str:
    return f"{text.strip().rstrip('.'):.1000}."


def _nothing_trained(row: Row, groups: Sequence[Group]) -> Findings:
    """Equal rewards alone empty a step of a healthy run now and then, so `_no_variance` waits for several."""
    if row.get("trained_tokens") != 0:
        return
    items = [item for group in groups for item in group.items]
    if reasons := Counter(item.left_out for item in items if item.left_out and item.advantage is None):
        yield (
            "nothing trained",
            f"Step {row['step']} trained on 0 tokens. Of {len(items)} replies, {reasons.total()} were left out before "
            f"they could be compared with the rest, as in: {_sentence(reasons.most_common(1)[0][0])}",
        )


def _failing_judges(last: Sequence[Row], groups: Sequence[Group]) -> Findings:
    judgements = [item.judger for group in groups for item in group.items]
    for key in last[-1]:
        if key.startswith("judge_failures/") and _always(last, key, at_least=0.25):
            judge = key.removeprefix("judge_failures/")
            fix = "Fix this entry of judges, or raise its timeout if it is slow."
            if 2 * sum(judge in one.outages for one in judgements) > sum(judge in one.errors for one in judgements):
                fix = "These are outages: check the service that it needs, or raise its retries."
            yield (
                key,
                f"Judge {judge!r} failed on {fmean(_column(last, key)):.0%} of the replies {_during(last)}. {fix}",
            )


def _unplayed_roles(groups: Sequence[Group]) -> Findings:
    """One game may end before a role's first move. If every game does, its name is more likely misspelt."""
    agents = [item.agent for group in groups for item in group.items]
    played = {turn.role for agent in agents for turn in agent.turns}
    for role in sorted({role for agent in agents for role in agent.role_rewards} - played if played else ()):
        names = ", ".join(map(repr, sorted(played)))
        sign = f"The role {role!r} was rewarded but had no turn in this step, so its rewards trained nothing."
        yield f"role {role}", f"{sign} Check its name against the roles that played: {names}."


def _divergence(row: Row) -> Findings:
    for key in ("loss", "grad_norm"):
        if row.get(key) is not None and not math.isfinite(row[key]):
            yield "divergence", f"{key} is {float(row[key])}. Lower the learning_rate, or set precision: fp32."
            return


def _what_cut_off(groups: Sequence[Group], config: Config) -> tuple[str, str]:
    """The limit that ended most of the replies that were cut off, and what to do about it."""
    limit = config.rollout.max_new_tokens
    leaves = [item.rollout.leaf for group in groups for item in group.items if item.rollout.finish_reason == "length"]
    # A single reply always has room for `limit` tokens. An episode's last reply may have had less.
    replies = [takewhile(lambda node: node.author == "policy", reversed(leaf.path())) for leaf in leaves if leaf]
    if config.agent and replies and fmean(sum(node.length for node in reply) < limit for reply in replies) > MOST:
        fix = "Shorten the prompts or the tools' results, allow fewer turns, or use a model with a longer context."
        if isinstance(config.agent, AgentConfig):
            return "cut off because the episode had no room left", fix
        limits = "cut off by the agent's own max_tokens, or because the episode had no room left"
        return limits, f"Have the agent ask for more. If it asks for enough: {fix[0].lower()}{fix[1:]}"
    return f"cut off at {limit} tokens", "Raise rollout.max_new_tokens, or end replies with rollout.stop."


def _cut_off(rows: Sequence[Row], groups: Sequence[Group], config: Config, patience: int) -> Findings:
    last = rows[-patience:]
    if len(last) < patience or not _always(last, "cut_off", at_least=MOST):
        return
    share, (limit, fix) = fmean(_column(last, "cut_off")), _what_cut_off(groups, config)
    if share <= MOST:
        return
    sign = f"{share:.0%} of the replies {_during(last)} were {limit}"
    if share == 1:
        sign = f"Every reply {_during(last)} was {limit}"
    if config.train.method.needs_rewards and _always(last, "no_signal", at_least=NEARLY_ALL):
        yield CUT_OFF_AND_STUCK, f"{sign} and the rewards do not vary, so nothing is being learned. {fix}"
    elif config.is_scored:
        yield "cut off", f"{sign}, so the judges score unfinished text. {fix}"


def _no_variance(last: Sequence[Row], config: Config) -> Findings:
    compares_siblings = (
        config.train.method.needs_rewards and config.train.method.compares_replies and config.rollout.group_size > 1
    )
    if not (compares_siblings and _always(last, "no_signal", at_least=NEARLY_ALL) and _column(last, "reward")):
        return
    if _mostly(last, "failures", "outages", *(key for key in last[-1] if key.startswith("judge_failures/"))):
        cause = "Judges or rollouts keep failing: mend those first, as their own warnings say."
    elif _mostly(last, "filtered"):
        cause = "The experience pipeline drops the replies that differ: loosen data_processor.experience_pipeline."
    elif _scores_between(last, NEARLY_ALL, 1):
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
    result = "0 tokens were trained and " if _always(last, "trained_tokens", at_most=0) else ""
    sign = f"Rewards did not vary within groups {_during(last)}, so {result}nothing is being learned."
    yield "no variance", f"{sign} {cause}"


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
