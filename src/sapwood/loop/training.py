"""The one loop. Lock-step, overlap, resuming, the two-process modes and the dry run are all this loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from sapwood.config.resume import StoredRun
from sapwood.config.schema import Config
from sapwood.data import Split, TaskSet
from sapwood.errors import RunError
from sapwood.escapes import printable
from sapwood.loop.checkpoints import weights_folder
from sapwood.loop.credit import credited_batch, imitation_batch, update
from sapwood.loop.evaluation import EvalMethod, EvalSet, eval_sets, evaluate, joined
from sapwood.loop.explorer import Explorer
from sapwood.loop.folder import (
    clear_false_start,
    drop_unusable_batches,
    holding_names,
    how_it_ended,
    one_at_a_time,
    record_start,
    standing,
)
from sapwood.loop.metrics import batch_metrics, sampling_metrics
from sapwood.loop.preflight import Checked, needs_of
from sapwood.loop.schedule import Keeper, Schedule, learning_rate_factor
from sapwood.loop.triage import Triage
from sapwood.monitor import Monitor
from sapwood.monitor.history import Row
from sapwood.policy.model.identity import hub_revision, model_identity
from sapwood.policy.policy import Metrics, Policy
from sapwood.policy.sampling.remote import check_server
from sapwood.policy.saving import UnreadableCheckpoint
from sapwood.records import Group
from sapwood.rollout.demonstrations import demonstration_groups
from sapwood.rollout.responder import TokenResponder
from sapwood.rollout.runner import RolloutRunner
from sapwood.store import RunStore
from sapwood.store.buffer import ReplayBuffer
from sapwood.store.lock import presence
from sapwood.store.rewinding import noting_failure
from sapwood.support.concurrency import run_to_end, task_group
from sapwood.support.dry import is_dry_run
from sapwood.support.ledger import Ledger
from sapwood.support.tuning import return_freed_memory

SAVE_SECONDS = 600
POLL_SECONDS, RESTART_SECONDS = 0.1, 60


def run_in_folder(checked: Checked) -> None:
    """Start or resume a language run. The caller holds the folder's lock."""
    config, output = checked.config, checked.config.output
    schedule, model = Schedule.of(config, len(checked.tasks["train"])), model_identity(config)
    with ExitStack() as held:
        with one_at_a_time(output):
            found = standing(config, checked.fingerprints, schedule.steps, model)
            if note := how_it_ended(config, found, schedule.steps):
                return print(printable(note))
            clear_false_start(config, found)
            held.enter_context(holding_names(config))
            store = held.enter_context(RunStore(output / "run.db"))
            notes = drop_unusable_batches(config, store, found.step, schedule.warmup)
            run = StoredRun(id=store.run_id(), rows=checked.fingerprints, model=model, revision=hub_revision(config))
            notes = record_start(config, found, run) + notes
        if config.mode != "explore" and not found.step and not Ledger(output).in_the_way(output / "tokenizer"):
            with Ledger(output).replacing(output / "tokenizer") as folder:
                checked.renderer.tokenizer.save_pretrained(folder)
        monitor = held.enter_context(Monitor(config, schedule.steps, found.step + 1))
        for warning in checked.warnings + store.database.warnings:
            monitor.warn(warning)
        for note in notes:
            monitor.note(note)
        if config.mode == "both" and (stored := store.last_batch()) > found.step:
            monitor.note(f"Steps up to {stored} come from their stored batches, with no sampling or judging.")
        run_to_end(_run(checked, store, monitor))
    return_freed_memory()  # A script or a notebook goes on, and the heap would keep gigabytes.


async def _run(checked: Checked, store: RunStore, monitor: Monitor) -> None:
    async with open_loop(checked, store, monitor) as loop:
        await (loop.explore() if checked.config.mode == "explore" else loop.train())


@asynccontextmanager
async def open_loop(checked: Checked, store: RunStore, monitor: Monitor) -> AsyncIterator["Loop"]:
    """Start the judges, the agent and the policy, and join them up."""
    config, pipeline = checked.config, checked.pipeline
    async with checked.panel, checked.workflow, pipeline or nullcontext():
        policy = await _policy(checked)
        if config.mode != "explore":
            monitor.note(checked.memory_plan(policy.settings))
        monitor.activity("Loading the model")
        async with policy, task_group() as background:
            trained, total, flat_reason = policy.description
            if config.mode != "explore":
                monitor.note(f"Training {trained:,} of {total:,} parameters ({100 * trained / total:.3g}%).")
            if flat_reason:
                monitor.note(f"{config.model} takes flat rows and not a tree, because {flat_reason}.")
            shape = pipeline.process if pipeline else None
            responder = TokenResponder(checked.renderer, policy.sampler)
            runner = RolloutRunner(responder, checked.panel, checked.workflow, config.rollout, config.seed, shape)
            buffer = ReplayBuffer(
                store, config.buffer, config.train.prompts_per_step, config.rollout.partial, config.synchronizer.lag
            )
            triage, has_agent = Triage.of(config), config.agent is not None
            explorer = Explorer(runner, checked.tasks["train"], buffer, triage, monitor, background, has_agent)
            try:
                yield Loop(config, checked.tasks, store, policy, explorer)
            finally:
                explorer.stop()


async def _policy(checked: Checked) -> Policy:
    """A dry run checks the server, and then samples and learns in this process."""
    settings = checked.config.policy
    if settings.sampler and checked.samples and settings.role != "learn":
        await check_server(settings, checked.renderer, checked.config.rollout.sampling())
    placement = {"sampler": None, "cluster": None} if is_dry_run() else {"replicas": checked.samples}
    return Policy(settings.model_copy(update=placement), checked.renderer)


class Loop:
    """The steps of a language run: take a judged batch, give it credit, update the policy, and report."""

    def __init__(
        self, config: Config, tasks: dict[Split, TaskSet], store: RunStore, policy: Policy, explorer: Explorer
    ) -> None:
        self.config, self.tasks, self.store, self.policy = config, tasks, store, policy
        self.explorer, self.runner, self.monitor = explorer, explorer.runner, explorer.monitor
        self.algorithm = config.train.method
        self.schedule = Schedule.of(config, len(tasks["train"]))
        self.keeper = Keeper(config.output, config.train, config.eval, self.schedule.steps, self.monitor, SAVE_SECONDS)
        self.eval_sets = eval_sets(tasks, config.eval.rows)
        self._last_stored = store.last_batch()
        """The batches up to this step were sampled before this process started."""

    async def train(self) -> None:
        """From the latest checkpoint, if there is one, to the export."""
        step = 0
        if checkpoint := self.keeper.checkpoints.latest():
            step = checkpoint.step
            await self.policy.load_async(checkpoint.path, version=step)
            self.monitor.note(f"Resuming after step {step}.")
        elif self.keeper.evaluates_after(0):
            await self._evaluate(0)
        while not self.keeper.is_finished(step):
            step += 1
            await self.step(step)
            await self.after_step(step)
        self.explorer.stop()
        await self._export(step)

    async def step(self, step: int) -> tuple[Row, list[Group]]:
        """One update. Returns its row of metrics and the groups that it trained on."""
        timer, started = self.runner.timer, time.perf_counter()
        timer.lap()
        batch, lost, sampling = await self._sampled_groups(step)
        from_data, demonstrations = self._dataset_groups(step)
        groups = batch + from_data + demonstrations
        self.monitor.activity("Updating")
        with noting_failure(self.store, step), timer("update"):
            metrics = await self._update(batch + from_data, demonstrations, step)
        if self.schedule.syncs_after(step):
            with timer("update"):
                await self.policy.publish_async()
        with timer("store"):
            self.store.save(groups)

        sampling = sampling or self.store.get(_sampling_note(step)) or sampling_metrics(batch)
        row = {"step": step, **sampling, **batch_metrics(batch, step), **metrics}
        for stage, seconds in timer.lap().items():
            row[stage] = row.get(stage, 0.0) + seconds
        row["step_seconds"] = time.perf_counter() - started
        if batch and step <= self._last_stored:  # Without the time that its sampling took, it would look too fast.
            earlier = sampling.get("step_seconds")
            row["step_seconds"] = None if earlier is None else row["step_seconds"] + earlier
        self.monitor.step(row, groups + lost)
        return row, groups

    async def _sampled_groups(self, step: int) -> tuple[list[Group], list[Group], Row]:
        """A batch that is in the store was made before a crash or by the explore process, and is not made again."""
        if step <= self.schedule.warmup:
            return [], [], sampling_metrics([])
        explorer = Partner(self.config.output, "explore", self.monitor)
        while (stored := self.store.batch(step)) is None:
            if self.config.mode != "train":
                return await self._collect(step, self.schedule.horizon(step - 1), self.policy.shares_weights)
            await explorer.wait()
        return stored, [], {}

    async def _collect(self, step: int, horizon: int, finish: bool) -> tuple[list[Group], list[Group], Row]:
        """The batch, the groups that were lost on the way to it, and the metrics of both.

        The metrics are stored too, for whichever process trains on the batch. With `finish`, it also waits for the
        sampling of later batches, which needs the present weights.
        """
        started = time.perf_counter()
        batch = await self.explorer.collect(step, horizon)
        lost = self.explorer.take_lost()
        metrics = sampling_metrics(batch, lost)
        if horizon > step:  # The wait may be long, and the train process may take the batch meanwhile.
            self.store.put(_sampling_note(step), metrics)
        if finish:
            await self.explorer.finish_sampling()
        metrics |= {**self.runner.timer.lap(), "step_seconds": time.perf_counter() - started}
        self.store.put(_sampling_note(step), metrics)
        return batch, lost, metrics

    async def _update(self, groups: list[Group], demonstrations: list[Group], step: int) -> Metrics:
        train, algorithm = self.config.train, self.algorithm
        algorithm.metrics.clear()
        batches = []
        imitated = train.mix_weight if groups and demonstrations else float(bool(demonstrations))
        if groups:
            credit_turns = self.runner.workflow.credit
            batch = await credited_batch(groups, algorithm, self.policy, self.config.rollout, credit_turns)
            batches.append((batch, 1 - imitated))
        if demonstrations:
            batches.append((imitation_batch(demonstrations), imitated))
        factor = learning_rate_factor(train, step, self.schedule.steps)
        rates = train.learning_rate * factor, train.value_learning_rate * factor
        metrics = await update(self.policy, batches, train.passes, rates, step)
        if algorithm.needs_reference and not groups:
            metrics["kl"] = None  # Imitation does not ask the reference.
        elif not algorithm.needs_reference:
            metrics["kl"] = metrics["kl"] or 0.0  # It is then measured from the start of the step.
        return metrics | algorithm.metrics

    def _dataset_groups(self, step: int) -> tuple[list[Group], list[Group]]:
        """The step's rows of `data.train`, if its replies are not sampled, and those of `data.demonstrations`."""
        train, algorithm = self.config.train, self.algorithm
        own_data = not algorithm.samples and step > train.sft_warmup_steps
        if step > self.schedule.warmup and not algorithm.needs_demonstrations:
            return [], []
        tasks = self.tasks["train" if own_data else "demonstrations"]
        count = train.prompts_per_step if own_data else train.demonstrations_per_step or train.prompts_per_step
        first = (step - 1 - own_data * train.sft_warmup_steps) * count
        draws = range(first, first + count)
        # The store needs ids that no draw from data.train has. An item's `uid.env` says that it is imitated.
        ids = draws if own_data else [-1 - draw for draw in draws]
        drawn = [self.runner.workflow.prepare(tasks.draw(draw, self.config.seed)) for draw in draws]
        groups = demonstration_groups(self.policy.renderer, drawn, ids, step, own_data and algorithm.data == "pair")
        if step <= self.schedule.warmup:
            if (stored := self.store.batch(step)) is None:
                self.store.record_batch(step, groups)
            groups = stored or groups
        return (groups, []) if own_data else ([], groups)

    async def after_step(self, step: int) -> None:
        """Evaluate and save a checkpoint, if either is due."""
        if self.keeper.evaluates_after(step):
            await self._evaluate(step)
        is_awaited = self.config.mode == "train" and self.schedule.syncs_after(step)  # By the explore process.
        if self.keeper.saves_after(step) or is_awaited:
            self.monitor.activity("Saving a checkpoint")
            self.store.sync()
            with self.keeper.saving(step, {"stopped": self.keeper.stopped}) as folder:
                await self.policy.save_async(folder)
            if keep := self.config.buffer.keep_steps:  # A resume may fall back to the oldest checkpoint.
                self.store.prune(min(step - keep, self.keeper.checkpoints.oldest_step()) + 1)

    async def _evaluate(self, step: int) -> None:
        if not (sets := self.eval_sets):
            return
        await self.policy.publish_async()
        if needs_of(self.config, "eval") == "prompt":
            method = EvalMethod.of(self.config)
            results, groups = await evaluate(self.runner, sets, method, step, self.monitor, keep=self.store.save)
        else:
            results, groups = await self.measure_loss(sets, step), []
        if self.keeper.is_best(results):
            with self.keeper.saving_best(step, results) as folder:
                await self.policy.save_async(folder)
        self.monitor.evaluation(step, results, groups)

    async def measure_loss(self, sets: Sequence[EvalSet], step: int) -> Row:
        """How SFT and DPO are evaluated without judges."""
        self.monitor.activity("Evaluating")
        paired = needs_of(self.config, "eval") == "pair"
        by_token = not paired and self.config.train.average != "reply"
        losses, sizes = [], []
        for each in sets:
            tasks = [self.runner.workflow.prepare(task) for task in each.tasks]
            groups = demonstration_groups(self.policy.renderer, tasks, range(len(tasks)), step, paired=paired)
            batch = await credited_batch(groups, self.algorithm, self.policy, self.config.rollout)
            losses.append((await batch.run(self.policy, backward=False))["loss"] or 0.0)
            sizes.append(sum(sample.length for sample in batch.samples) if by_token else len(batch.samples))
        return joined({"loss": fmean(losses, sizes)}, sets, [{"loss": loss} for loss in losses])

    async def _export(self, step: int) -> None:
        self.monitor.activity("Exporting the model")
        if self.keeper.stopped:
            self.monitor.note(f"Stopped after step {step}: no better evaluation in {self.config.eval.patience} tries.")
        if best := self.keeper.best():
            await self.policy.load_async(best.path, weights_only=True, version=best.step, publish=False)
        model = self.config.output / "model"
        if self.config.train.lora_rank and not (model / "config.json").exists():  # In case the merge fails.
            with weights_folder(model / "adapter", self.config.output) as folder:
                await self.policy.export_async(folder, adapter_only=True)
        with weights_folder(model) as folder:
            await self.policy.export_async(folder)
        self.store.put("exported weights", best.step if best else step)
        self.store.put("exported", step)
        self.monitor.note(f"The weights after step {best.step if best else step} are in {model}")

    async def explore(self) -> None:
        """Make batches for another process to train on, with the weights of its checkpoints."""
        for step in range(max(self.store.last_batch(), self.schedule.warmup) + 1, self.schedule.steps + 1):
            trainer = Partner(self.config.output, "train", self.monitor)
            while True:
                if await self._follow():
                    return
                if (horizon := self.schedule.horizon(self.policy.version)) >= step:
                    break
                await trainer.wait()
            batch, lost, sampling = await self._collect(step, horizon, finish=True)
            self.monitor.step({"step": step, **sampling, **batch_metrics(batch, step)}, batch + lost)

    async def _follow(self) -> bool:
        """Take the newest weights of the train process. Returns whether it has stopped early with them."""
        with suppress(UnreadableCheckpoint):  # It has just been replaced, so the next call gets a newer.
            if (checkpoint := self.keeper.checkpoints.latest()) and checkpoint.step > self.policy.version:
                await self.policy.load_async(checkpoint.path, weights_only=True, version=checkpoint.step)
                # Since a checkpoint from before this process started, eval.patience may have been raised.
                earlier = any(row["step"] == checkpoint.step for row in self.monitor.evaluations)
                return self.keeper.stopped if earlier else checkpoint.state["stopped"]
        return False


def _sampling_note(step: int) -> str:
    return f"sampling of step {step}"


@dataclass
class Partner:
    """The other process of a run that is split into the modes `explore` and `train`."""

    output: Path
    mode: str
    monitor: Monitor
    _deadline: float | None = None

    async def wait(self) -> None:
        """For a moment. One that has yet to start may take any time, but one that has ended must be back soon."""
        found, name = presence(self.output, self.mode), f"{self.mode} process"
        if found != "gone":
            self._deadline = None
        elif self._deadline is None:
            self._deadline = time.monotonic() + RESTART_SECONDS
            self.monitor.note(f"The {name} has ended. Unless it is back in {RESTART_SECONDS} s, this one ends too.")
        elif time.monotonic() > self._deadline:
            raise RunError(
                f"The {name} of {self.output} ended before the run did, and was not restarted in {RESTART_SECONDS} s. "
                "Its own output says why. Start both again to resume."
            )
        if found == "awaited":
            self.monitor.warn(f"{self.output} has no {name} yet. Start it with mode={self.mode}: this one waits.")
        self.monitor.activity(f"Waiting for the {name}")
        await asyncio.sleep(POLL_SECONDS)
