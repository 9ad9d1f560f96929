import asyncio
import json
import threading

import pytest

import stored
from sapwood.config.curate import ShapingRule
from sapwood.config.schema import Config
from sapwood.curate import ExperiencePipeline, experience_pipeline
from sapwood.curate.shaping import shape
from sapwood.errors import ConfigError, DataError, RunError
from sapwood.loop.figures import batch_figures
from sapwood.store import RunStore
from sapwood.store.export import export

QUALITY = "llm_quality_score_filter"
OPERATORS = """
def length(row):
    return len(row["response_text"])

def polite(row):
    return "idiot" not in row["response_text"]

def brittle(row):
    return 1 / len(row["response_text"])

def seen(row):
    return row["n"] + row["score"] + len(row["prompt_text"])
"""


@pytest.fixture(autouse=True)
def operators(project):
    project.write("ops.py", OPERATORS)


def process(config, *groups, trial=False):
    async def run():
        async with ExperiencePipeline(config, trial) as pipeline:
            for group in groups:
                await pipeline.process(group)

    asyncio.run(run())
    return groups[0].items


@pytest.mark.parametrize(("op_type", "result"), [("ADD", 1.4), ("SUB", 0.6), ("MUL", 0.4), ("DIV", 2.5)])
def test_each_operation(op_type, result):
    assert shape(1, {"s": 0.8}, [ShapingRule(stats_key="s", op_type=op_type, weight=0.5)]) == pytest.approx(result)


def test_rules_apply_in_order_once_and_the_original_reward_stays(project):
    config = project.experiences(["ops.py:length"], ("length", "ADD", 1), ("length", "MUL", 2))
    group = stored.group(0, [("yes", 1.0), ("no", 0.0)])
    items = process(config, group, group)
    assert [(item.judger.weighted_reward, item.reward) for item in items] == [(1, 24), (0, 8)]
    assert [item.judger.extra_info["stats"] for item in items] == [{"length": 3}, {"length": 2}]


def test_a_recipe_sees_the_prompt_the_reward_and_the_tasks_columns(project):
    config = project.experiences(["ops.py:seen"], ("seen",), format={"reward_key": "score"})
    (item,) = process(config, stored.group(100, [("yes", 0.5)], prompt="Is it?"))
    assert item.judger.extra_info["stats"] == {"seen": 106.5}


def test_filtered_and_failed_replies_are_left_out_and_never_scored_zero(project):
    config = project.experiences(["ops.py:polite", "ops.py:brittle"], ("brittle",))
    group = stored.group(0, [("ok", 1.0), ("idiot", 1.0), ("", 1.0), ("unjudged", None), ("late", 1.0)])
    group.items[-1].left_out = "timed out"
    assert [(item.judger.shaped_reward, item.left_out) for item in process(config, group, group)] == [
        (1.5, None),
        (None, "experience pipeline: polite dropped it: it returned False"),
        (None, "experience pipeline: brittle failed: ZeroDivisionError: division by zero"),
        (None, None),
        (None, "timed out"),
    ]


def test_dividing_by_a_zero_stat_leaves_the_reply_out(project):
    items = process(project.experiences(["ops.py:length"], ("length", "DIV")), stored.group(0, [("", 1), ("ab", 1)]))
    assert "length is 0, which DIV cannot divide by" in items[0].left_out
    assert items[1].reward == 0.5


def test_a_pipeline_that_fails_on_everything_stops_the_run(project):
    groups = [stored.group(number, [("", 1.0)] * 8) for number in range(8)]
    with pytest.raises(RunError, match=r"failed on 64 replies running.*ZeroDivisionError"):
        process(project.experiences(["ops.py:brittle"]), *groups)


def test_a_model_scores_each_reply_and_not_its_task(project, model):
    group = stored.group(0, [("rate 5", 1.0), ("rate 3", 1.0), ("rate 1", 1.0), ("mumble", 1.0)])
    group.task.row["__dj__stats__"] = {"llm_quality_score": 0.8}
    items = process(project.experiences([QUALITY], ("llm_quality_score",)), group)
    assert [item.judger.shaped_reward for item in items] == [2.0, 1.6, None, None]
    assert [item.judger.extra_info["stats"]["llm_quality_score"] for item in items] == [1.0, 0.6, 0.2, None]


def test_the_event_loop_runs_while_groups_are_scored_side_by_side(project, model):
    all_waiting = threading.Barrier(3, timeout=120)
    model.script = lambda messages: (all_waiting.wait(), model.rate(messages))[1]
    groups = [stored.group(rating, [(f"rate {rating}", 0.0)]) for rating in (4, 5)]

    async def run():
        async with ExperiencePipeline(project.experiences([QUALITY], ("llm_quality_score",))) as pipeline:
            await asyncio.gather(*map(pipeline.process, groups), asyncio.to_thread(all_waiting.wait))

    asyncio.run(run())
    assert [group.items[0].reward for group in groups] == [0.8, 1.0]


def test_trinitys_recipe_is_warned_that_the_model_never_sees_the_reply(project, model, shared_data, caplog):
    recipe = shared_data / "trinity/examples/grpo_gsm8k_experience_pipeline/dj_scoring_exp.yaml"
    pipeline = experience_pipeline(project.experiences(None, dj_config_path=str(recipe)))
    assert pipeline.warnings == [
        f"{QUALITY}: input_keys lists 'prompt_text' twice, so the model never sees 'response_text'."
    ]
    assert pipeline.warnings[0] in caplog.text


def test_a_recipe_from_a_sentence_is_saved_when_the_pipeline_starts(project, model):
    plan = '{"quality": {"llm_quality_score_filter": 1}}'
    model.script = lambda messages: plan if "into a recipe" in messages[0]["content"] else model.rate(messages)
    config = project.experiences(None, ("llm_quality_score",), dj_process_desc="Score it.", agent_model_name="writer")
    process(config, stored.group(0, [("rate 1", 1.0)]), trial=True)
    assert not config.output.exists()
    assert process(config, stored.group(0, [("rate 1", 1.0)]))[0].reward == 1.2
    assert "response_text" in (config.output / "experience_recipe.yaml").read_text()


@pytest.mark.parametrize(
    ("steps", "rule", "settings", "message"),
    [
        (["ops.py:length"], ("lenght",), {}, "reward_shaping.0.stats_key: .*Did you mean 'length'"),
        (["ops.py:length"], ("length", "DIV", 0), {}, "divides every reward by zero"),
        (None, ("length",), {}, "reward_shaping needs a recipe"),
        (["pass_rate_filter"], ("pass_rate",), {}, "works on tasks"),
        ([], ("x",), {"min_size_ratio": 0.5}, "min_size_ratio is for tasks"),
        ([], ("x",), {"input_buffers": [{"name": "a"}], "output_buffer": {"name": "a"}}, "'a' is also an input"),
    ],
)
def test_mistakes_are_refused_before_the_run(project, steps, rule, settings, message):
    with pytest.raises(ConfigError, match=message):
        experience_pipeline(project.experiences(steps, rule, **settings))


def test_without_a_recipe_there_is_no_pipeline(project):
    assert experience_pipeline(Config()) is experience_pipeline(project.experiences(None)) is None


def test_a_filtered_reply_is_in_neither_the_steps_reward_nor_an_export_for_training(project):
    config = project.experiences(["ops.py:polite", "ops.py:length"], ("length", "SUB", 0.25))
    group = stored.group(0, [("idiot", 1.0), ("ok", 1.0), ("no", 1.0)])
    process(config, group)
    figures = batch_figures([group], 1)
    assert (figures["reward"], figures["no_signal"], figures["left_out"]) == (0.5, 1, 1)
    with RunStore(config.output / "run.db") as store:
        store.save([group])
    export(config.output, best := project.folder / "best.jsonl", "sft")
    assert json.loads(best.read_text())["completion"][0]["content"] == "ok"
    with pytest.raises(DataError, match="Nothing to export"):
        export(config.output, project.folder / "pairs.jsonl", "preference")
