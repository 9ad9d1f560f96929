import asyncio
import json
import threading

import pytest

import stored
from sapwood.config.curate import ShapingRule
from sapwood.config.schema import Config
from sapwood.curate import experience_pipeline
from sapwood.curate.shaping import shape
from sapwood.errors import ConfigError, DataError, RunError
from sapwood.loop.metrics import batch_metrics, sampling_metrics
from sapwood.store import RunStore
from sapwood.store.export import export
from sapwood.support.dry import dry_running

QUALITY = "llm_quality_score_filter"
OPERATORS = """
def length(row):
    return len(row["response_text"])

def polite(row):
    return "idiot" not in row["response_text"]

def brittle(row):
    return 1 / len(row["response_text"])

def offline(row):
    if row["response_text"] == "down":
        raise ConnectionRefusedError("no route")
    return 1

def odd(row):
    return {"none": None, "nan": float("nan"), "list": []}.get(row["response_text"], 1)

def parts(row):
    return 100 * len(row["reasoning_text"]) + len(row["final_text"])

def seen(row):
    return row["n"] + row["score"] + len(row["prompt_text"])
"""


@pytest.fixture(autouse=True)
def operators(project):
    project.write("ops.py", OPERATORS)


def process(config, *groups):
    async def run():
        async with experience_pipeline(config) as pipeline:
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
    assert [item.judger.stats for item in items] == [{"length": 3}, {"length": 2}]


def test_a_recipe_sees_the_prompt_the_reward_and_the_tasks_columns(project):
    config = project.experiences(["ops.py:seen"], ("seen",), format={"reward_key": "score"})
    (item,) = process(config, stored.group(100, [("yes", 0.5)], prompt="Is it?"))
    assert item.judger.stats == {"seen": 106.5}


def test_a_filtered_reply_is_left_out_and_one_that_breaks_an_operator_has_failed(project):
    config = project.experiences(["ops.py:polite", "ops.py:brittle"], ("brittle",))
    group = stored.group(0, [("ok", 1.0), ("idiot", 1.0), ("", 1.0), ("unjudged", None), ("late", 1.0)])
    group.items[-1].left_out = "timed out"
    assert [(item.judger.shaped_reward, item.left_out, item.failure) for item in process(config, group, group)] == [
        (1.5, None, None),
        (None, "experience pipeline: polite dropped it: it returned False", None),
        (None, None, "experience pipeline: brittle failed: ZeroDivisionError: division by zero"),
        (None, None, None),
        (None, "timed out", None),
    ]


def outcomes(items):
    return ["failed" if item.failure else "left out" if item.left_out else item.reward for item in items]


def test_only_an_outage_leaves_a_reply_without_a_score_out(project, model):
    group = stored.group(0, [("down", 0.0), ("up", 0.0)])
    assert outcomes(process(project.experiences(["ops.py:offline"], ("offline",)), group)) == ["left out", 1]
    model.script = lambda messages: int(messages[-1]["content"].split()[-1])
    config = project.experiences([{QUALITY: {"model_params": {"max_retries": 0}}}], ("llm_quality_score",))
    group = stored.group(0, [("503", 0.0), ("429", 0.0), ("400", 0.0)])
    assert outcomes(process(config, group)) == ["left out", "left out", "failed"]


@pytest.mark.parametrize(
    ("rules", "expected"), [([], [0, "failed", "failed", 0]), ([("odd",)], ["failed", "failed", "failed", 1])]
)
def test_a_function_that_gives_no_number_takes_no_reply_out_of_training(project, rules, expected):
    group = stored.group(0, [(text, 0.0) for text in ("none", "nan", "list", "fine")])
    assert outcomes(process(project.experiences(["ops.py:odd"], *rules), group)) == expected


def test_a_reply_that_has_failed_already_is_not_shaped(project):
    group = stored.group(0, [("abc", 0.0), ("abc", 0.0)])
    group.items[0].failure = "its judge raised"
    first, second = process(project.experiences(["ops.py:length"], ("length",)), group)
    assert (first.failure, first.reward, second.reward) == ("its judge raised", 0, 3)


@pytest.mark.parametrize(
    ("train", "below_average"),
    [({}, "failed"), ({"loss": "sft"}, "left out"), ({"algorithm": "raft.py:Raft"}, "left out")],
)
def test_a_filter_takes_away_a_reward_but_not_a_penalty(project, train, below_average):
    (project.folder / "raft.py").write_text("import sapwood\nclass Raft(sapwood.Algorithm):\n    loss = 'sft'\n")
    config = project.experiences(["ops.py:polite"], run={"train": train})
    group = stored.group(0, [("idiot", 1.0), ("idiot", 0.0), ("ok", 1.0), ("no", 0.0)])
    assert outcomes(process(config, group, group)) == ["left out", below_average, 1, 0]
    assert outcomes(process(config, stored.group(1, [("idiot", 0.1)] * 3))) == ["left out"] * 3


@pytest.mark.parametrize(
    ("bounds", "rules", "expected"),
    [
        ({}, [("llm_quality_score",)], [0.2, 1]),
        ({"max_score": 0.9}, [("llm_quality_score",)], [0.2, "left out"]),
        ({"min_score": 0.5}, [("llm_quality_score",)], ["left out", 1]),
        ({}, [], ["left out", 0]),
    ],
)
def test_an_operator_that_shaping_reads_has_only_the_bounds_that_it_is_given(project, model, bounds, rules, expected):
    group = stored.group(0, [("rate 1", 0.0), ("rate 5", 0.0)])
    assert outcomes(process(project.experiences([{QUALITY: bounds}], *rules), group)) == expected


def test_operators_see_the_reasoning_apart_and_a_model_rates_the_final_content(project, model):
    group = stored.group(0, [("<think>rate 5</think>hello", 0.0), ("rate 2", 0.0)])
    group.items[0].rollout.reasoning, group.items[0].rollout.content = "rate 5", "hello"
    assert outcomes(process(project.experiences(["ops.py:parts"], ("parts",)), group)) == [605, 6]
    assert outcomes(process(project.experiences([QUALITY], ("llm_quality_score",)), group)) == ["failed", 0.4]


def test_a_scoring_models_unfinished_reasoning_is_not_its_verdict(project, model):
    thought = f"Perhaps {model.ratings(5)}, but let me"
    cut_off = {"choices": [{"finish_reason": "length", "message": {"role": "assistant", "content": thought}}]}
    replies = {"a": f"<think>{thought}", "b": json.dumps(cut_off).encode(), "c": f"{thought}</think>{model.ratings(1)}"}
    model.script = lambda messages: replies[messages[-1]["content"][-1]]
    config = project.experiences([{QUALITY: {"try_num": 1}}], ("llm_quality_score",))
    assert outcomes(process(config, stored.group(0, [(text, 0.0) for text in "abc"]))) == ["failed", "failed", 0.2]


def test_data_juicers_filters_keep_the_replies_that_their_stat_is_to_shape(remote):
    replies = [("a", 0.0), ("a", 0.0), ("b" * 12, 1.0), ("c" * 30, 1.0)]
    config = remote.experiences([{"text_length_filter": {"max_len": 20}}, "document_deduplicator"], ("text_len",))
    assert outcomes(process(config, stored.group(0, replies))) == [1, "left out", 13, "left out"]


def test_dividing_by_a_zero_stat_is_the_replys_failure(project):
    items = process(project.experiences(["ops.py:length"], ("length", "DIV")), stored.group(0, [("", 1), ("ab", 1)]))
    assert "length is 0, which DIV cannot divide by" in items[0].failure
    assert items[1].reward == 0.5


def test_a_pipeline_that_fails_on_everything_stops_the_run(project):
    groups = [stored.group(number, [("", 1.0)] * 8) for number in range(8)]
    with pytest.raises(RunError, match=r"failed on 64 replies running.*ZeroDivisionError"):
        process(project.experiences(["ops.py:brittle"]), *groups)


def test_a_model_scores_each_reply_and_not_its_task(project, model):
    group = stored.group(0, [("rate 5", 1.0), ("rate 3", 1.0), ("rate 1", 1.0), ("mumble", 1.0)])
    group.task.row["__dj__stats__"] = {"llm_quality_score": 0.8}
    items = process(project.experiences([QUALITY], ("llm_quality_score",)), group)
    assert [item.judger.shaped_reward for item in items] == [2.0, 1.6, 1.2, None]
    assert [item.judger.stats["llm_quality_score"] for item in items] == [1.0, 0.6, 0.2, None]


def test_the_event_loop_runs_while_groups_are_scored_side_by_side(project, model):
    all_waiting = threading.Barrier(3, timeout=120)
    model.script = lambda messages: (all_waiting.wait(), model.rate(messages))[1]
    groups = [stored.group(rating, [(f"rate {rating}", 0.0)]) for rating in (4, 5)]

    async def run():
        async with experience_pipeline(project.experiences([QUALITY], ("llm_quality_score",))) as pipeline:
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
    with dry_running():
        process(config, stored.group(0, [("rate 1", 1.0)]))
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


def test_a_filtered_reply_is_in_the_steps_reward_but_not_in_an_export_for_training(project):
    config = project.experiences(["ops.py:polite", "ops.py:length"], ("length", "SUB", 0.25))
    group = stored.group(0, [("idiot", 1.0), ("ok", 1.0), ("no", 1.0)])
    process(config, group)
    figures = sampling_metrics([group]) | batch_metrics([group], 1)
    assert (figures["reward"], figures["no_signal"], figures["left_out"]) == (pytest.approx(2 / 3), 1, 1)
    with RunStore(config.output / "run.db") as store:
        store.save([group])
    export(config.output, best := project.folder / "best.jsonl", "sft")
    assert json.loads(best.read_text())["completion"][0]["content"] == "ok"
    with pytest.raises(DataError, match="Nothing to export"):
        export(config.output, project.folder / "pairs.jsonl", "preference")
