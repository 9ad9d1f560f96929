"""A run in its folder: claiming it, deciding whether it may resume, and starting the loop."""

from typing import Any

from sapwood.concurrency import run_to_end
from sapwood.config.resume import check_resume, save_config
from sapwood.errors import ConfigError
from sapwood.learn.checkpoints import Checkpoints, replacing
from sapwood.loop.placement import Place
from sapwood.loop.preflight import Checked
from sapwood.loop.schedule import Schedule
from sapwood.loop.training import open_loop
from sapwood.monitor import Monitor
from sapwood.monitor.history import EVALS
from sapwood.store import RunStore


def run_in_folder(checked: Checked, place: Place) -> None:
    """The caller holds the folder's lock."""
    config, output = checked.config, checked.config.output
    schedule = Schedule.of(config, len(checked.tasks["train"]))
    with RunStore(output / "run.db") as store:
        checkpoint = Checkpoints(output / "checkpoints").latest()
        done = checkpoint.step if checkpoint else 0
        # A run that failed before it made anything is no reason to refuse the settings that mend it.
        _adopt(checked, store, started=bool(done or store.last_batch() or store.open_groups()) or config.mode != "both")
        if checkpoint and store.get("exported") == done and done >= schedule.steps:
            print(
                f"The run in {output} finished at step {done}. Raise train.steps to extend it, or set another output."
            )
            return
        save_config(config, checked=True)
        if config.mode != "explore" and not (output / "tokenizer").exists():
            with replacing(output / "tokenizer") as folder:
                checked.codec.tokenizer.save_pretrained(folder)
        with Monitor(config, schedule.steps, done + 1) as monitor:
            for warning in checked.warnings:
                monitor.warn(warning)
            run_to_end(_run(checked, store, monitor, place))


async def _run(checked: Checked, store: RunStore, monitor: Monitor, place: Place) -> None:
    async with open_loop(checked, store, monitor, place) as loop:
        await (loop.explore() if checked.config.mode == "explore" else loop.train())


def _adopt(checked: Checked, store: RunStore, started: bool) -> None:
    config = checked.config
    fingerprints: dict[str, Any] = {split: tasks.fingerprint for split, tasks in checked.tasks.items()}
    if not (config.eval.keep_best or config.eval.patience):
        fingerprints.pop("eval", None)  # Nothing that is learned depends on it.
    try:
        check_resume(config)
        before = store.get("data", {})
        if changed := [split for split, value in fingerprints.items() if before.get(split, value) != value]:
            raise ConfigError(
                f"data.{changed[0]}: its rows are not those that the run in {config.output} was started with. "
                "Restore them to resume, or set another output to start afresh."
            )
    except ConfigError:
        if started or (config.output / "model").exists():
            raise
        (config.output / EVALS).unlink(missing_ok=True)
    store.put("data", fingerprints)
