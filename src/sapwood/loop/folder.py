"""A run in its folder: deciding whether it may resume, and starting the loop."""

from sapwood.atomic import replacing
from sapwood.concurrency import run_to_end
from sapwood.config.resume import save_config
from sapwood.learn.checkpoints import Checkpoints
from sapwood.loop.keeper import out_of_patience
from sapwood.loop.placement import Place
from sapwood.loop.preflight import Checked
from sapwood.loop.schedule import Schedule
from sapwood.loop.standing import clear_false_start
from sapwood.loop.training import open_loop
from sapwood.model.hardware import return_freed_memory
from sapwood.monitor import Monitor
from sapwood.monitor.history import EVALS, read_history
from sapwood.store import RunStore


def run_in_folder(checked: Checked, place: Place) -> None:
    """The caller holds the folder's lock."""
    config, output = checked.config, checked.config.output
    clear_false_start(config, checked.fingerprints)
    steps = Schedule.of(config, len(checked.tasks["train"])).steps
    checkpoint = Checkpoints(output / "checkpoints").latest()
    done = checkpoint.step if checkpoint else 0
    stopped = out_of_patience((r for r, _ in read_history(output / EVALS) if r["step"] <= done), config.eval.patience)
    with RunStore(output / "run.db") as store:
        if store.get("exported") == done and (done >= steps or stopped) and (output / "model").exists():
            limit = "eval.patience" if stopped else "train.steps"
            print(f"The run in {output} ended at step {done}. Raise {limit} to extend it, or set another output.")
            return
        save_config(config, checked.fingerprints)
        if config.mode != "explore" and not done:
            with replacing(output / "tokenizer") as folder:
                checked.codec.tokenizer.save_pretrained(folder)
        with Monitor(config, steps, done + 1) as monitor:
            for warning in checked.warnings:
                monitor.warn(warning)
            if config.mode == "both" and (stored := store.last_batch()) > done:
                monitor.note(f"Steps up to {stored} come from their stored batches, with no sampling or judging.")
            run_to_end(_run(checked, store, monitor, place))
    return_freed_memory()  # A script or a notebook goes on, and the heap would keep gigabytes.


async def _run(checked: Checked, store: RunStore, monitor: Monitor, place: Place) -> None:
    async with open_loop(checked, store, monitor, place) as loop:
        await (loop.explore() if checked.config.mode == "explore" else loop.train())
