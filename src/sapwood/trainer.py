"""The way in from Python. The command line calls it too."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sapwood.concurrency import run_to_end
from sapwood.config.load import load_config, validate, with_changes
from sapwood.config.resume import changes
from sapwood.config.schema import Config
from sapwood.config.wording import in_own_keys
from sapwood.curate import CurationReport, curate, curated_source
from sapwood.data import Split
from sapwood.errors import ConfigError
from sapwood.garbage import collecting_rarely
from sapwood.loop.preflight import Checked, check, needs_of
from sapwood.loop.standing import keeps_curated_tasks, starts_afresh
from sapwood.records import Item, Task
from sapwood.store.lock import check_writable, claim

if TYPE_CHECKING:
    from sapwood.loop.measuring import PassRates
    from sapwood.loop.placement import Place

DEV_ROWS = 8

# Torch and transformers are imported inside the methods, after the checks, so that bad input fails at once.


class Trainer:
    def __init__(self, config: Config | None = None, /, **settings: Any) -> None:
        """`settings` are the keys of a config file. Where one names a function, the function itself will do."""
        if config is not None and (settings or not isinstance(config, Config)):
            raise ConfigError(
                "Name each setting, as in Trainer(model=..., judges=[...]). For a file, use Trainer.from_config(path)."
            )
        self.config = config or validate(Config, settings)

    @classmethod
    def from_config(cls, path: str | Path, overrides: Sequence[str] = ()) -> Self:
        """`overrides` are `key.path=value`, as on the command line."""
        return cls(load_config(path, overrides))

    @in_own_keys
    @collecting_rarely()
    def fit(self, train_rows: Any = None, eval_rows: Any = None) -> None:
        """Train, or resume the run in `output`. The rows stand in for `data.train` and `data.eval`."""
        config = self.config
        if config.control:
            from sapwood import control

            if not config.cluster:
                return control.run(config)
            from sapwood.cluster.environments import remote_workers

            with remote_workers(config, control.RolloutWorker) as (config, workers):
                return control.run(config, workers)
        if config.mode == "bench":
            self.evaluate(eval_rows)
            return None
        if config.cluster:
            from sapwood import cluster  # noqa: F401 (without Ray, fail before curating)
        with claim(config.output, ("explore", "train") if config.mode == "both" else (config.mode,)):
            if (processor := config.data_processor) and processor.task_pipeline:
                # Curation may take hours, so all that can be checked without its rows is checked first.
                eval_rows = list(eval_rows) if isinstance(eval_rows, Iterator) else eval_rows
                check(config, self._other_sources(eval_rows))
            curated = self.curate(reuse=keeps_curated_tasks(config))
            checked = self._check(train_rows, eval_rows, curated)
            if config.cluster:
                from sapwood.cluster.run import run_on_cluster

                return run_on_cluster(checked)
            from sapwood.loop.folder import run_in_folder

            return run_in_folder(checked, self._place())

    @in_own_keys
    @collecting_rarely()
    def dev(self, train_rows: Any = None, eval_rows: Any = None) -> None:
        """Check all that `fit` would use and take one small step, on this thread. Nothing is written to `output`."""
        if self.config.mode == "bench" and not self.config.control:
            Trainer(with_changes(self.config, eval={"rows": DEV_ROWS}))._measure(eval_rows, True, inline=True)
            return print("All checks passed.")
        check_writable(self.config.output)
        if self.config.cluster:
            from sapwood.cluster.parcel import check_sendable

            check_sendable(self.config)
        if self.config.control:
            from sapwood import control

            return control.dev(self.config)
        trial = self.curate(limit=DEV_ROWS)
        checked = self._check(train_rows, eval_rows, trial, inline=True)
        rows = checked.fingerprints
        if trial and train_rows is None:
            del rows["train"]  # The run has all of the pipeline's rows, and a trial only the first.
        starts_afresh(checked.config, rows)
        from sapwood.loop.dry_run import dry_run

        if self.config.sampler:
            from sapwood.sampling.remote import check_server

            run_to_end(check_server(self.config, checked.codec))
        with tempfile.TemporaryDirectory() as scratch:
            return run_to_end(dry_run(checked, Path(scratch)))

    @in_own_keys
    def evaluate(self, rows: Any = None, *, trained: bool = True, video: Path | None = None) -> Mapping[str, Any]:
        """Evaluate the run's exported model or, if there is none or `trained` is false, the starting one."""
        config = self.config
        if config.control:
            from sapwood import control

            return control.evaluate(config, video)
        if video:
            raise ConfigError("--video: only a control run has something to film.")
        model, results, _ = self._measure(rows, trained)
        return {"model": model, **results}

    @in_own_keys
    def best_of_n(self, rows: Any = None, *, trained: bool = True) -> list[Item | None]:
        """For each row, the best of the replies that `evaluate` scores, or None if none of them has a score."""
        return self._measure(rows, trained)[2]

    @in_own_keys
    def curate(self, *, limit: int | None = None, reuse: bool = False) -> CurationReport | None:
        """Run the task pipeline, if the config has one, and print its report."""

        @cache
        def policy() -> "PassRates":
            from sapwood.loop.measuring import PassRates

            return PassRates(self.config)

        def pass_rates(tasks: Sequence[Task], samples: int) -> Sequence[float | None]:
            return policy()(tasks, samples)

        if report := curate(self.config, pass_rates, limit, reuse):
            report.print()
        return report

    @collecting_rarely()
    def _measure(
        self, rows: Any, trained: bool, inline: bool = False
    ) -> tuple[str | None, Mapping[str, Any], list[Item | None]]:
        config, local = self.config, self.config.eval.base_url is None
        if needs_of(config, "eval") != "prompt":
            raise ConfigError("judges: missing. An evaluation scores sampled replies with them.")
        export = config.output / "model"
        if local and trained and export.exists() and Path(config.model or "").resolve() != export.resolve():
            if origin := changes(config).get("model"):
                raise ConfigError(
                    f"model: the run in {config.output} trained {origin[0]!r}, not {origin[1]!r}. Set another output, "
                    "or name the one to evaluate with model=NAME on the command line (trained=False in Python)."
                )
            config = with_changes(config, model=str(export))
        checked = check(config, {"eval": config.data.eval if rows is None else rows}, inline, local)
        from sapwood.loop.measuring import evaluate_model

        return config.model, *run_to_end(evaluate_model(checked))

    def _check(self, train_rows: Any, eval_rows: Any, curated: CurationReport | None, inline: bool = False) -> Checked:
        config = self.config
        source = config.data.train if train_rows is None else train_rows
        if curated and train_rows is None:
            source = curated_source(curated, source)
            config = with_changes(config, data={"shuffle": False})  # The ranking is the order of training.
        return check(config, {"train": source, **self._other_sources(eval_rows)}, inline)

    def _other_sources(self, eval_rows: Any) -> dict[Split, Any]:
        data, train = self.config.data, self.config.train
        sources: dict[Split, Any] = {}
        if (held_out := data.eval if eval_rows is None else eval_rows) is not None or self.config.eval.every:
            sources["eval"] = held_out
        if train.sft_warmup_steps or train.algorithm == "mix":
            sources["demonstrations"] = data.demonstrations
        return sources

    def _place(self) -> "Place":
        if self.config.sampler:
            from sapwood.loop.remote_placement import place_remotely

            return place_remotely
        from sapwood.loop.placement import place_locally

        return place_locally
