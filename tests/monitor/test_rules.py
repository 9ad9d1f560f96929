import math

import pytest

import stored
from sapwood.config.schema import Config
from sapwood.monitor import Monitor
from sapwood.monitor.rules import PATIENCE, findings
from sapwood.records.item import Turn

HEALTHY = {"reward": 0.4, "cut_off": 0.2, "no_signal": 0.5, "entropy": 1.0, "logprob_gap": 0.01, "staleness": 0}
STUCK = {"no_signal": 1.0, "reward": 0.0}


def advice(rows, groups, config, patience=PATIENCE):
    return [text for _, text in findings(rows, groups, config, patience)]


def rows(change, count=5):
    return [HEALTHY] * 5 + [HEALTHY | change] * count


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cut_off": 1.0, **STUCK}, ["nothing is being learned", "rollout.max_new_tokens", "512"]),
        ({"cut_off": 1.0}, ["unfinished", "rollout.max_new_tokens"]),
        ({"cut_off": 0.8}, ["80% of the replies", "rollout.max_new_tokens"]),
        ({**STUCK, "reward": 1.0, "outages": 3}, ["keep failing"]),
        ({**STUCK, "reward": 1.0, "judge_failures/a": 0.1}, ["keep failing"]),
        ({**STUCK, "reward": 1.0, "filtered": 0.4}, ["experience pipeline"]),
        ({**STUCK, "trained_tokens": 0}, ["0 tokens were trained", "too hard:"]),
        (STUCK, ["too hard:", "data.train"]),
        ({**STUCK, "reward": 3.0, "reward/a": 1.0}, ["too easy:", "data.train"]),
        ({**STUCK, "reward": 0.5}, ["too hard or too easy", "rollout.temperature"]),
        ({**STUCK, "unparsed": 0.9}, ["no answer"]),
        ({"entropy": 0.02}, ["from 1 to 0.02", "train.learning_rate"]),
        ({"logprob_gap": 0.3, "staleness": 2}, ["up from 0.01", "synchronizer.sync_interval"]),
        ({"logprob_gap": 0.3}, ["precision"]),
        ({"judge_failures/style": 0.5}, ["'style' failed on 50%", "judges"]),
    ],
)
def test_a_sign_gives_one_warning_and_only_once_it_has_lasted(change, words):
    [warning] = advice(rows(change), [], Config())
    assert all(word in warning for word in words)
    assert advice(rows(change, count=2), [], Config()) == []
    assert advice([*rows(change), HEALTHY], [], Config()) == []


@pytest.mark.parametrize(
    ("history", "settings"),
    [
        ([], {}),
        (rows({}), {}),
        (rows({"entropy": 0.02, "reward": 0.93}), {}),  # solved
        ([HEALTHY | {"entropy": 0.02}] * 10, {}),  # sure of itself from the start
        ([HEALTHY | {"logprob_gap": 0.15, "staleness": 4}] * 10, {}),  # steady, and asked for
        (rows(STUCK), {"train": {"algorithm": "ppo"}}),  # its baseline is not the group
        ([dict.fromkeys(HEALTHY)] * 10, {"train": {"algorithm": "sft"}}),
    ],
)
def test_no_warning_without_evidence(history, settings):
    assert advice(history, [], Config(**settings)) == []


def test_a_single_step_is_enough_for_a_dry_run():
    [warning] = advice([HEALTHY | STUCK | {"cut_off": 1.0}], [], Config(), patience=1)
    assert warning.startswith("Every reply in this step was cut off")


def test_a_loss_that_is_not_finite_is_reported_though_it_is_stored_as_null(tmp_path, capsys):
    with Monitor(Config(output=tmp_path), 100) as monitor:
        monitor.step({"step": 1, "loss": math.nan})
    assert "Warning: loss is nan" in capsys.readouterr().out


def test_each_judges_first_failure_is_reported_at_once_and_only_once(tmp_path, capsys):
    group = stored.group(0, row=17)
    group.items[1].judger.errors = {"style": "KeyError: 'tone'", "tests": "timed out"}
    with Monitor(Config(output=tmp_path), 100) as monitor:
        monitor.step({"step": 1, **HEALTHY}, [group])
        first = capsys.readouterr().out
        monitor.step({"step": 2, **HEALTHY}, [group])
    assert "Judge 'style' failed on train.jsonl, row 17: KeyError: 'tone'" in first and "Judge 'tests'" in first
    assert "Warning" not in capsys.readouterr().out


def test_entropy_is_compared_with_the_start_of_the_run_after_a_resume(tmp_path, capsys):
    for first, entropy in ((1, 1.0), (21, 0.02)):
        with Monitor(Config(output=tmp_path), 40, first) as monitor:
            for step in range(first, first + 20):
                monitor.step({"step": step, **HEALTHY, "entropy": entropy})
    assert capsys.readouterr().out.count("Entropy has collapsed from 1 ") == 1


@pytest.mark.parametrize(
    ("change", "warning"), [({"entropy": 0.02}, "collapsed from 1 to"), ({"logprob_gap": 0.3}, "up from 0.01")]
)
def test_steps_that_trained_on_nothing_hide_no_sign(tmp_path, capsys, change, warning):
    idle = HEALTHY | {"no_signal": 1.0, "entropy": None, "logprob_gap": 0.0}
    with Monitor(Config(output=tmp_path), 100) as monitor:
        for step, row in enumerate((row for update in rows(change) for row in (idle, idle, update)), 1):
            monitor.step({"step": step, **row})
        monitor.step({"step": step + 1, **idle})
    shown = capsys.readouterr().out
    assert shown.count("Warning") == shown.count(warning) == 1
    assert "entropy" not in shown.splitlines()[-1]


@pytest.mark.parametrize("is_outage", [False, True])
def test_a_judge_is_not_blamed_for_an_outage(is_outage):
    group = stored.group(0)
    for item in group.items:
        item.judger.errors["style"] = "it went wrong"
        item.judger.outages = type(item.judger.outages)(["style"] * is_outage)
    warning = advice(rows({"judge_failures/style": 0.5}), [group], Config())[-1]
    assert ("outages" in warning, "Fix this entry" in warning) == (is_outage, not is_outage)


@pytest.mark.parametrize(("reply", "is_at_the_limit"), [("12345678", True), ("123", False)])
def test_an_episode_with_no_room_left_does_not_blame_the_limit_on_one_reply(reply, is_at_the_limit):
    group = stored.group(0, [(reply, 0.0)])
    group.items[0].rollout.finish_reason = "length"
    [warning] = advice(rows({"cut_off": 1.0}), [group], Config(agent={}, rollout={"max_new_tokens": 8}))
    assert ("max_new_tokens" in warning, "no room left" in warning) == (is_at_the_limit, not is_at_the_limit)


def test_an_outside_agents_short_replies_may_be_its_own_limit():
    group = stored.group(0, [("123", 0.0)])
    group.items[0].rollout.finish_reason = "length"
    [warning] = advice(rows({"cut_off": 1.0}), [group], Config(agent=lambda base_url: None))
    assert "the agent's own max_tokens" in warning and "rollout.max_new_tokens" not in warning


def test_a_rewarded_role_that_never_plays_is_named():
    group = stored.group(0)
    for item, roles in zip(group.items, (["first"], ["first", "second"])):
        item.agent.turns = [Turn(node=item.rollout.leaf, role=role) for role in roles]
        item.agent.role_rewards = {"first": 1, "second": -1}
    assert advice(rows({}), [group], Config()) == []
    group.items[1].agent.role_rewards = {"first": 1, "secnod": -1}
    [warning] = advice(rows({}), [group], Config())
    assert "'secnod' was rewarded" in warning and "'first', 'second'" in warning
