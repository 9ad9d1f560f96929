"""Whether what a folder holds may be resumed, or may make way for other settings. `run` and `dev` both ask."""

from collections.abc import Mapping

from sapwood.atomic import delete
from sapwood.config.resume import OR_AFRESH, SETTINGS, check_resume, has_checkpoint
from sapwood.config.schema import Config
from sapwood.errors import ConfigError
from sapwood.monitor.history import EVALS
from sapwood.store import RunStore


def starts_afresh(config: Config, rows: Mapping[str, str]) -> bool:
    """A run that ended before it made anything is no reason to refuse the settings that mend it."""
    output = config.output
    try:
        check_resume(config, rows)
    except ConfigError:
        if _made_nothing(config):
            return True
        raise
    if has_checkpoint(output) and not (output / "run.db").exists():
        raise ConfigError(f"output: {output} has no run.db, which holds its place in the data. Restore it {OR_AFRESH}")
    return False


def keeps_curated_tasks(config: Config) -> bool:
    """After a false start, the mend may be in the recipe or the inputs, which the settings do not show."""
    return bool(config.data_processor) and (config.output / "run.db").exists() and not _made_nothing(config)


def clear_false_start(config: Config, rows: Mapping[str, str]) -> None:
    """Its evaluation always goes, since a judge's code may have been mended. Settings go last, in case of a crash."""
    rollouts = ("workspaces", "run.db", "run.db-wal", "run.db-shm", SETTINGS) if starts_afresh(config, rows) else ()
    if _made_nothing(config):
        for name in (EVALS, "checkpoints", *rollouts):
            delete(config.output / name)


def _made_nothing(config: Config) -> bool:
    output = config.output
    started = (output / SETTINGS).exists() and (output / "run.db").exists()
    if config.mode != "both" or not started or has_checkpoint(output) or (output / "model").exists():
        return False
    with RunStore(output / "run.db", read_only=True) as store:
        groups = store.open_groups()
        if store.last_batch() or any(group.state == "returned" for group in groups):
            return False
    items = [item for group in groups for item in group.items]
    return any(item.judger.errors for item in items) or not any(item.rollout.num_return_tokens for item in items)
