"""Trinity-RFT's buffers, workflows and explorer, as native data, judges and sampling."""

from pathlib import Path
from typing import Any

from sapwood.config.trinity.document import Document
from sapwood.config.trinity.native import Native
from sapwood.errors import suggestion

EXPLORER_INPUT, TASKSET = "buffer.explorer_input", "buffer.explorer_input.taskset"
EXPERIENCES, WARMUP = "buffer.trainer_input.experience_buffer", "buffer.trainer_input.sft_warmup_dataset"
ENGINE = "explorer.rollout_model"

MATH_SYSTEM_PROMPT = (
    "Solve the user's problem. Work it out between <think> and </think>, "
    "then give only the final result between <answer> and </answer>."
)
_ACCURACY = {"name": "accuracy", "use": "math"}
_FORMAT = {"name": "format", "use": "format", "args": {"reward": 0.1, "penalty": -0.1}}
REWARDS: dict[str, list[Any]] = {
    "math_reward": [_ACCURACY, _FORMAT],
    "accuracy_reward": [_ACCURACY],
    "format_reward": [_FORMAT],
}
WORKFLOWS = {"math_workflow": "math_reward", "simple_workflow": None}
"""With the reward of each, where none is named."""

TASK_COLUMNS = {"prompt_key": "prompt_key", "answer_key": "response_key"}
PAIR_COLUMNS = {key: key for key in ("prompt_key", "chosen_key", "rejected_key")}


def translate_offline(document: Document, native: Native, kind: str) -> None:
    """SFT and DPO read the experience buffer, and have no explorer."""
    if kind == "dpo":
        _source(document, native, "data.train", EXPERIENCES, PAIR_COLUMNS)
    else:
        _demonstrations(document, native, "data.train", EXPERIENCES)
        native.set("data.chat_template", document.get(f"{EXPERIENCES}.format.prompt_type") != "plaintext")
    limits = document.get("model.max_prompt_tokens"), document.get("model.max_response_tokens")
    if all(limits):
        native.set("train.max_sequence_tokens", sum(limits), "model.max_prompt_tokens + max_response_tokens")


def translate_warmup(document: Document, native: Native) -> None:
    _demonstrations(document, native, "data.demonstrations", WARMUP)
    if document.get(f"{WARMUP}.path"):
        native.set("data.demonstrations.system_prompt", "")  # The explorer's is not theirs.


def translate_explorer(document: Document, native: Native) -> None:
    _source(document, native, "data.train", TASKSET, TASK_COLUMNS)
    reward = _reward(document, TASKSET)
    native.set("judges", REWARDS.get(reward or ""), f"{EXPLORER_INPUT}.default_workflow_type")
    native.set("data.system_prompt", _system_prompt(document, TASKSET), f"{EXPLORER_INPUT}.system_prompt")
    native.copy("data.reply_prefix", *_own_or_shared(TASKSET, "format.reply_prefix"))
    native.copy("data.max_prompt_tokens", f"{ENGINE}.max_prompt_tokens", "model.max_prompt_tokens")
    native.copy("data.template_arguments.enable_thinking", f"{ENGINE}.enable_thinking", default=False)

    native.copy("rollout.group_size", "algorithm.repeat_times", default=1)
    native.copy("rollout.max_new_tokens", f"{ENGINE}.max_response_tokens", "model.max_response_tokens")
    native.copy("rollout.temperature", f"{TASKSET}.rollout_args.temperature")
    native.copy("rollout.top_p", f"{TASKSET}.rollout_args.top_p")
    native.set("rollout.top_k", max(document.get(f"{TASKSET}.rollout_args.top_k", -1), 0) or None)
    native.copy("rollout.timeout", "explorer.max_timeout")
    native.copy("rollout.retries", "explorer.max_retry_times")

    native.copy("synchronizer.sync_interval", "synchronizer.sync_interval")
    native.copy("synchronizer.sync_offset", "synchronizer.sync_offset")
    native.copy("buffer.capacity", f"{EXPERIENCES}.capacity")
    native.set("buffer.order", "priority" if document.get(f"{EXPERIENCES}.use_priority_queue") else None)
    if document.get("mode") == "train" and document.get(f"{EXPERIENCES}.storage_type") == "file":
        document.refuse(f"{EXPERIENCES}.storage_type", "only sft and dpo train on a file. Use queue.")
    _evaluation(document, native, reward)


def translate_processor(document: Document, native: Native) -> None:
    processor = document.get("data_processor")
    native.set("data_processor", processor, "data_processor")
    if isinstance(experiences := (processor or {}).get("experience_pipeline"), dict):
        _check_links(document, experiences)


def follow_task_pipeline(document: Document, native: Native, output: Path | None) -> None:
    """A run trains on the pipeline's output, so the taskset must be that output, and lends it its column names."""
    key = f"{EXPERIENCES if 'rollout' not in native.settings else TASKSET}.path"
    source = native.settings["data"].get("train", {})
    if output and "path" in source and not output.is_relative_to(Path(source["path"]).expanduser().resolve()):
        document.refuse(key, f"the task pipeline writes {output}, and the run trains on that. Name it or its folder.")
    pipeline = native.settings["data_processor"]["task_pipeline"]
    columns = {name.replace("answer", "response"): value for name, value in source.items() if name.endswith("_key")}
    pipeline["format"] = columns | (pipeline.get("format") or {})


def _source(document: Document, native: Native, key: str, buffer: str, columns: dict[str, str]) -> None:
    native.set(key, None, f"{buffer}.path")
    if document.get(f"{buffer}.path") is None:
        return
    if document.get(f"{buffer}.storage_type", "file") != "file":
        document.refuse(f"{buffer}.storage_type", "a dataset is read from a file, a folder or the hub. Use file.")
    native.copy(f"{key}.path", f"{buffer}.path")
    native.copy(f"{key}.subset", f"{buffer}.subset_name")
    split, path = document.get(f"{buffer}.split", "train"), Path(str(document.get(f"{buffer}.path"))).expanduser()
    # A folder whose files name no split is all `train` to Trinity-RFT. Natively, that is the unset split.
    takes_all = split == "train" and path.is_dir() and not any(path.rglob("*train*"))
    native.set(f"{key}.split", None if takes_all else split, f"{buffer}.split")
    for ours, theirs in columns.items():
        native.copy(f"{key}.{ours}", f"{buffer}.format.{theirs}")


def _demonstrations(document: Document, native: Native, key: str, buffer: str) -> None:
    implied = "chatpair" if document.get(f"{buffer}.format.response_key") else "messages"
    if document.get(f"{buffer}.format.prompt_type", implied) != "messages":
        _source(document, native, key, buffer, {name: name for name in ("prompt_key", "response_key")})
        return
    _source(document, native, key, buffer, {})
    if document.get(f"{buffer}.path"):
        native.copy(f"{key}.messages_key", f"{buffer}.format.messages_key", default="message")


def _own_or_shared(taskset: str, key: str) -> tuple[str, str]:
    return f"{taskset}.{key}", f"{EXPLORER_INPUT}.{key.removeprefix('format.')}"


def _workflow_key(document: Document, taskset: str) -> str:
    for_evaluation = () if taskset == TASKSET else _own_or_shared(taskset, "default_eval_workflow_type")
    return document.first(*for_evaluation, *_own_or_shared(taskset, "default_workflow_type"))


def _reward(document: Document, taskset: str) -> str | None:
    """The name of a taskset's reward function. Native judges or an agent take the place of any workflow."""
    if document.get("sapwood", {}).keys() & {"judges", "agent"}:
        return None
    workflow_key = _workflow_key(document, taskset)
    reward_key = document.first(*_own_or_shared(taskset, "default_reward_fn_type"))
    for key, known in ((workflow_key, WORKFLOWS), (reward_key, REWARDS)):
        if (name := document.get(key)) and name not in known:
            document.refuse(
                key, f"{name!r} is not built in. {suggestion(name, known)} Your own goes in sapwood.judges."
            )
    for key in (f"{taskset}.workflow_args", f"{taskset}.reward_fn_args"):
        if document.get(key):
            document.refuse(key, "the built-in workflows take no arguments. Remove it, or set sapwood.judges.")
    reward = document.get(reward_key, WORKFLOWS.get(workflow := document.get(workflow_key)))
    if document.get(f"{taskset}.path") and not reward and workflow in (None, *WORKFLOWS):
        document.refuse(reward_key if workflow else workflow_key, "missing. Nothing would score the replies.")
    return reward


def _system_prompt(document: Document, taskset: str) -> str | None:
    is_math = _reward(document, taskset) == "math_reward"
    is_math = is_math and document.get(_workflow_key(document, taskset)) == "math_workflow"
    key = document.first(*_own_or_shared(taskset, "format.system_prompt"))
    return document.get(key, MATH_SYSTEM_PROMPT if is_math else None)


def _evaluation(document: Document, native: Native, reward: str | None) -> None:
    tasksets = [key for key in document.entries(f"{EXPLORER_INPUT}.eval_tasksets") if document.get(f"{key}.path")]
    native.set("data.eval", None, f"{EXPLORER_INPUT}.eval_tasksets")
    if not tasksets:
        return
    for index, taskset in enumerate(tasksets):
        _source(document, native, f"data.eval.{index}", taskset, TASK_COLUMNS)
        native.set(f"data.eval.{index}.system_prompt", _system_prompt(document, taskset) or "")
        if _reward(document, taskset) != reward and document.get(f"{TASKSET}.path"):
            document.refuse(taskset, "it must have the taskset's workflow and reward: a run has one set of judges.")
        _require_same(document, taskset, TASKSET, "rollout_args.top_p", "rollout_args.top_k", "format.reply_prefix")
        _require_same(document, taskset, tasksets[0], "rollout_args.temperature", "rollout_args.n")
    if reward is None:
        native.set("judges", REWARDS.get(_reward(document, tasksets[0]) or ""))
    native.set("data.eval", list(native.settings["data"]["eval"].values()))
    native.copy("eval.temperature", f"{tasksets[0]}.rollout_args.temperature", default=1.0)
    native.copy("eval.samples", f"{tasksets[0]}.rollout_args.n")
    native.copy("eval.at_start", "explorer.eval_on_startup")
    interval = document.get("synchronizer.sync_interval", 1)
    every = max(document.get("explorer.eval_interval", 100) // interval, 1) * interval
    native.set("eval.every", every, "explorer.eval_interval")


def _require_same(document: Document, taskset: str, other: str, *keys: str) -> None:
    defaults = {"top_p": 1, "top_k": -1, "temperature": 1, "n": 1}
    for key in keys:
        shared = document.get(document.first(*_own_or_shared(other, key)), defaults.get(key.rpartition(".")[2]))
        if document.get(f"{taskset}.{key}", shared) != shared:
            document.refuse(f"{taskset}.{key}", f"it cannot differ from {other}.{key}. Make them equal.")


def _check_links(document: Document, pipeline: dict[str, Any]) -> None:
    """The pipeline names the explorer's buffer and the trainer's. Only their names matter, since both are `run.db`."""
    inputs = pipeline.get("input_buffers")
    for key, entries, buffer in (
        ("input_buffers", inputs if isinstance(inputs, list) else [], "buffer.explorer_output"),
        ("output_buffer", [pipeline.get("output_buffer")], EXPERIENCES),
    ):
        for entry in (entry for entry in entries if isinstance(entry, dict)):
            if (name := entry.get("name")) != document.get(f"{buffer}.name"):
                document.refuse(f"data_processor.experience_pipeline.{key}", f"{name!r} must equal {buffer}.name.")
            entry.clear()
            entry["name"] = name
