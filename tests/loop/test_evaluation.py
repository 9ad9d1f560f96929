import itertools

import pytest

import runs
from runs import ROWS
from sapwood.loop.evaluation import pass_at, summarise, wilson_interval
from sapwood.records import Group, Item, Judgement, Node, Origin, Task


def group_of(*scores):
    """Each score is (correct, weighted reward)."""
    task = Task(origin=Origin("rows", 1), prompt="?")
    items = [
        Item(data=task, judger=Judgement(reward={"right": right}, weighted_reward=reward)) for right, reward in scores
    ]
    return Group(id=0, task=task, prompt=Node(None, (1,), "prompt"), items=items)


def test_pass_at_k_equals_counting_every_draw():
    for right, k in itertools.product(range(7), range(1, 7)):
        draws = list(itertools.combinations(range(6), k))
        assert pass_at(k, 6, right) == pytest.approx(sum(draw[0] < right for draw in draws) / len(draws))


def test_wilsons_interval():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0.0, 10) == pytest.approx((0.0, 0.2775), abs=1e-4)


def test_best_of_n_picks_by_reward_and_missing_scores_are_left_out():
    groups = [group_of((1, 1.0), (0, 2.0)), group_of((1, 1.0), (None, None)), group_of((None, None), (None, None))]
    results = summarise(groups, None, ["right"])
    assert [results[key] for key in ("accuracy", "pass@2", "best_of_n", "rows", "unscored")] == [0.75, 1, 0.5, 2, 3]


def test_evaluate_measures_the_trained_model_once_there_is_one(tiny_model, tmp_path):
    trainer = runs.trainer(tiny_model, tmp_path, train={"steps": 8, "learning_rate": 1e-2}, eval={"samples": 4})
    trainer.fit(ROWS, ROWS[:5])
    measured = [trainer.evaluate(ROWS[:5], trained=trained)["reward"] for trained in (False, True)]
    assert measured == runs.column(tmp_path, "reward", "evals")
    assert measured[0] != measured[1]
