"""Reinforcement learning for language models and agents, on one token tree."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sapwood.trainer import Trainer

# By default torch's idle threads spin for milliseconds, so that one busy judge makes sampling many times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

__all__ = ["Trainer"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import sapwood` does not wait for torch.
    if name == "Trainer":
        return import_module("sapwood.trainer").Trainer
    if name in ("errors", "judges", "sandbox"):
        return import_module(f"sapwood.{name}")
    raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
