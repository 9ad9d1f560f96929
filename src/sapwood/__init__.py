"""Reinforcement learning for language models and agents, on one token tree."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sapwood.trainer import Trainer

__all__ = ["Trainer"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import sapwood` does not wait for torch.
    if name == "Trainer":
        return import_module("sapwood.trainer").Trainer
    if name in ("errors", "judges", "sandbox"):
        return import_module(f"sapwood.{name}")
    raise AttributeError(f"module 'sapwood' has no attribute {name!r}")
