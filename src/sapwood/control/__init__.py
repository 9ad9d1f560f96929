"""Recurrent PPO on Gymnasium environments: the same run, with fragments in place of token trees."""

from sapwood.errors import import_extra

import_extra("gymnasium", "control")

from sapwood.control.agent import Agent  # noqa: E402
from sapwood.control.commands import dev, evaluate, run  # noqa: E402
from sapwood.control.memory import Memory  # noqa: E402
from sapwood.control.worker import RolloutWorker, Worker  # noqa: E402

__all__ = ["Agent", "Memory", "RolloutWorker", "Worker", "dev", "evaluate", "run"]
