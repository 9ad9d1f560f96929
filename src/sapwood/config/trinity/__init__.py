"""Trinity-RFT's config layout, translated into the native one."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sapwood.config.load import validate
from sapwood.config.schema import Config
from sapwood.config.trinity import inputs
from sapwood.config.trinity.document import Document
from sapwood.config.trinity.keys import KEYS
from sapwood.config.trinity.native import Native
from sapwood.config.trinity.training import WARMUP_STEPS, translate_training
from sapwood.config.wording import in_keys_of
from sapwood.errors import ConfigError


def recognises(settings: dict[str, Any]) -> bool:
    """By the greater number of signs, so that one stray key is reported as such in either layout."""
    theirs = len(settings.keys() & (KEYS.keys() - Config.model_fields.keys()))
    ours = len(settings.keys() & (Config.model_fields.keys() - KEYS.keys()))
    match settings:
        case {"model": str()}:
            ours += 1
        case {"model": dict()} | {"buffer": {"explorer_input": _} | {"trainer_input": _}}:
            theirs += 1
        case {"data_processor": {"task_pipeline": {"input_buffers": [{"raw": True}, *_]}}}:
            theirs += 1
    return theirs > ours


def translate(settings: dict[str, Any], place: str = "") -> Config:
    """Paths are relative to the working directory. Each problem starts with `place`."""
    document = Document(settings)
    native = _native_settings(document)
    _raise_problems(document, place)
    with in_keys_of(native.origins):
        config = validate(Config, native.settings, place=place)
        if (processor := config.data_processor) and (pipeline := processor.task_pipeline) and pipeline.active:
            inputs.follow_task_pipeline(document, native, pipeline.output_buffer.path)
            config = validate(Config, native.settings, place=place)
    _raise_problems(document, place)
    if unread := document.unread():
        logging.getLogger("sapwood").warning("\n  ".join([f"{place}these keys have no effect in Sapwood:", *unread]))
    config._origins = native.origins
    return config


def _native_settings(document: Document) -> Native:
    native = Native(document)
    kind, mode = document.get("algorithm.algorithm_type", "ppo"), document.get("mode", "both")
    project, name = document.get("project", "Trinity-RFT"), document.get("name", "rft")
    folder = Path(document.get("checkpoint_root_dir", ""), project, document.get("group", ""), name)
    native.set("output", folder, "name")
    native.copy("model", "model.model_path")
    native.copy("seed", f"{inputs.ENGINE}.seed", default=42)
    native.set("data.shuffle", False)
    native.copy("monitor.loggers", "monitor.monitor_type", default="tensorboard" if find_spec("tensorboard") else None)
    native.set("monitor.project", project, "project")
    native.set("monitor.name", name, "name")

    translate_training(document, native, kind)
    if kind == "dpo" and mode in ("both", "explore"):
        document.refuse("mode", "dpo samples nothing. Set mode: train.")
    if kind in ("sft", "dpo") and mode != "bench":
        native.set("mode", "both" if mode == "train" else mode, "mode")  # Natively, `train` is one of two processes.
        inputs.translate_offline(document, native, kind)
    else:
        native.set("mode", mode, "mode")
        inputs.translate_explorer(document, native)
    if kind == "mix" or document.get(WARMUP_STEPS):
        inputs.translate_warmup(document, native)
    inputs.translate_processor(document, native)
    native.overlay(document.get("sapwood", {}))
    return native


def _raise_problems(document: Document, place: str) -> None:
    if document.problems:
        raise ConfigError(*(place + problem for problem in dict.fromkeys(document.problems)))
