"""Weights & Biases. The run's session id is its id there, so a resume continues it."""

import os
from types import ModuleType

from sapwood.config.schema import Config
from sapwood.errors import ConfigError, import_extra
from sapwood.monitor.history import Row
from sapwood.monitor.loggers import CLOSE_SECONDS, Logger, public_settings
from sapwood.monitor.session import session_id

SETTINGS = {
    "console": "off",
    "silent": True,
    "finish_timeout": CLOSE_SECONDS - 10,
    # W&B would otherwise send the command line, where an override may hold a key, and probe the machine.
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "disable_git": True,
    "save_code": False,
}


def _import_wandb() -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return import_extra("wandb", "wandb")


class WandbLogger(Logger):
    @classmethod
    def check(cls, config: Config) -> None:
        wandb = _import_wandb()
        try:
            online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
            ready = not online or wandb.run or wandb.login(prompt=False, verify=False)
        except wandb.Error as error:
            raise ConfigError(f"monitor.loggers: wandb: {error}") from error
        if not ready:
            raise ConfigError(
                "monitor.loggers: wandb has no API key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline."
            )

    def start(self, config: Config, first_step: int) -> int:
        self._wandb = wandb = _import_wandb()
        given = wandb.setup().settings
        self._run = run = wandb.init(
            id=session_id(config.output),
            resume="allow",
            reinit="create_new",
            project=config.monitor.project or given.project or "sapwood",
            name=config.monitor.name or given.run_name or config.output.name,
            dir=config.output,
            settings=wandb.Settings(**SETTINGS),
        )
        run.config.update(public_settings(config), allow_val_change=True)
        axis = "env_steps" if config.control else "step"
        run.define_metric(axis, hidden=True)
        run.define_metric("eval/step", hidden=True)
        run.define_metric("*", step_metric=axis)
        run.define_metric("eval/*", step_metric="eval/step")
        # W&B cannot take a step back, so of a step that is done again it keeps what it was sent first.
        self._lacks_from = run.step
        self._evaluated = run.summary.get("eval/step", -1)
        return self._lacks_from

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if any(name.startswith("eval/") for name in metrics):
            if step > self._evaluated:  # a run that stopped while evaluating has closed that step's row
                self._run.log({**metrics, "eval/step": step}, step=max(step, self._lacks_from))
        elif step >= self._lacks_from:
            self._run.log({**metrics, "step": step}, step=step)

    def log_samples(self, step: int, samples: list[Row]) -> None:
        if step >= self._lacks_from:
            table = self._wandb.Table(columns=list(samples[0]), data=[list(row.values()) for row in samples])
            self._run.log({"samples": table}, step=step)

    def close(self) -> None:
        self._run.finish()
