"""What happens between steps: evaluation, checkpoints, keeping the best, stopping early, and the export."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from safetensors import SafetensorError

from sapwood.learn.checkpoints import Checkpoints, weights_folder
from sapwood.learn.samples import samples_of
from sapwood.loop.evaluation import evaluate
from sapwood.loop.placement import Placement
from sapwood.loop.preflight import Checked, needs_of
from sapwood.loop.schedule import Schedule
from sapwood.monitor import Monitor
from sapwood.records import Group, Task
from sapwood.rollout.demonstrations import demonstration_groups
from sapwood.rollout.runner import Runner
from sapwood.store import RunStore

SAVE_SECONDS = 600


class Keeper:
    def __init__(
        self,
        checked: Checked,
        store: RunStore,
        placement: Placement,
        runner: Runner,
        monitor: Monitor,
        schedule: Schedule,
    ) -> None:
        self.checked, self.config, self.store, self.placement = checked, checked.config, store, placement
        self.runner, self.monitor, self.schedule = runner, monitor, schedule
        self.checkpoints = Checkpoints(self.config.output / "checkpoints", self.config.train.keep_checkpoints)
        self.best = Checkpoints(self.config.output / "checkpoints" / "best")
        self.stopped = False
        """Whether the run has ended early, for lack of progress."""
        self._saved_at = time.monotonic()
        self._followed = 0

    async def begin(self) -> int:
        """Returns the step that the weights are at."""
        if checkpoint := self.checkpoints.latest():
            await self.placement.load(checkpoint.path, checkpoint.step)
            await self.placement.publish(checkpoint.step)
            self.stopped = self._out_of_patience()
            self.monitor.note(f"Resuming after step {checkpoint.step}.")
            return checkpoint.step
        if self.config.eval.at_start and not self.monitor.evaluations:
            await self._evaluate(0)
        return 0

    async def after(self, step: int) -> None:
        every, save_every = self.config.eval.every, self.config.train.save_every
        if step == self.schedule.steps or (every and step % every == 0):
            await self._evaluate(step)
            self.stopped = self._out_of_patience()
        due = step % save_every == 0 if save_every else time.monotonic() - self._saved_at > SAVE_SECONDS
        awaited = self.config.mode == "train" and self.schedule.syncs_after(step)
        if due or awaited or self.stopped or step == self.schedule.steps:
            self.monitor.activity("Saving a checkpoint")
            self.store.sync()
            with self.checkpoints.saving(step, {"stopped": self.stopped}) as folder:
                await self.placement.save(folder)
            self._saved_at = time.monotonic()
            if keep := self.config.buffer.keep_steps:
                self.store.prune(step - keep + 1)

    async def export(self, step: int) -> None:
        self.monitor.activity("Exporting the model")
        if self.stopped:
            self.monitor.note(f"Stopped after step {step}: no better evaluation in {self.config.eval.patience} tries.")
        best = self.best.latest() if self.config.eval.keep_best else None
        if best:
            await self.placement.load(best.path, best.step, weights_only=True)
        with weights_folder(self.config.output / "model") as folder:
            await self.placement.export(folder)
        self.store.put("exported", step)
        self.monitor.note(f"The weights after step {best.step if best else step} are in {self.config.output / 'model'}")

    async def follow(self) -> int:
        """Take the newest weights of the train process. Returns their step."""
        with suppress(FileNotFoundError, SafetensorError):  # It has just been replaced, so the next call gets a newer.
            if (checkpoint := self.checkpoints.latest()) and checkpoint.step > self._followed:
                await self.placement.load(checkpoint.path, checkpoint.step, weights_only=True)
                await self.placement.publish(checkpoint.step)
                # Since a checkpoint from before this process started, eval.patience may have been raised.
                earlier = any(row["step"] == checkpoint.step for row in self.monitor.evaluations)
                self.stopped = self._out_of_patience() if earlier else checkpoint.state["stopped"]
                self._followed = checkpoint.step
        return self._followed

    async def measure(self, tasks: list[Task], step: int) -> tuple[Mapping[str, float | None], list[Group]]:
        """By the judges or, for SFT and DPO without any, by the loss."""
        if (needs := needs_of(self.config, "eval")) == "prompt":
            return await evaluate(
                self.runner, tasks, step, lambda n: self.monitor.activity("Evaluating", n, len(tasks))
            )
        self.monitor.activity("Evaluating")
        tasks = [self.checked.workflow.prepare(task) for task in tasks]
        groups = demonstration_groups(self.checked.codec, tasks, range(len(tasks)), step, paired=needs == "pair")
        return {"loss": await self.placement.loss(samples_of(groups, self.config))}, []

    async def _evaluate(self, step: int) -> None:
        if (tasks := self.checked.tasks.get("eval")) is None:
            return
        await self.placement.publish(step)
        results, groups = await self.measure(tasks[: self.config.eval.rows], step)
        self.store.save(groups)
        best = self.best.latest()
        if self.config.eval.keep_best and (best is None or _merit(results) > best.state["merit"]):
            with self.best.saving(step, {"merit": _merit(results)}) as folder:
                await self.placement.save(folder)
        self.monitor.evaluation(step, results)

    def _out_of_patience(self) -> bool:
        return out_of_patience(self.monitor.evaluations, self.config.eval.patience)


def out_of_patience(evaluations: Iterable[Mapping[str, float | None]], patience: int | None) -> bool:
    merits = [_merit(row) for row in evaluations]
    return bool(patience and merits and len(merits) - 1 - merits.index(max(merits)) >= patience)


def _merit(results: Mapping[str, float | None]) -> float:
    return results["reward"] or 0.0 if "reward" in results else -(results["loss"] or 0.0)
