"""Helpers for arrays and tensors nested in dicts, lists, tuples and named tuples. Other leaves stay as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
import torch

tree_map: Callable[..., Any] = optree.tree_map


def stack(items: Sequence[Any]) -> Any:
    """Join items of one structure along a new first axis. Numbers become an array, and strings a list."""

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], torch.Tensor):
            return torch.stack(leaves)
        return np.array(leaves) if isinstance(leaves[0], np.ndarray | np.generic | int | float) else list(leaves)

    return tree_map(join, *items)


def slice(data: Any, start: int | None, end: int | None, dim: int = 0) -> Any:
    """Views of `start:end` along axis `dim`."""
    return _map(lambda leaf: leaf[np.index_exp[:] * (dim % leaf.ndim) + np.index_exp[start:end]], data)


def to_numpy(data: Any) -> Any:
    return _map(lambda leaf: leaf.numpy(force=True), data, torch.Tensor)


def to_torch(data: Any, device: torch.device | str = "cpu") -> Any:
    return _map(lambda leaf: torch.as_tensor(_writable(leaf), device=device), data)


def detach(data: Any) -> Any:
    return _map(torch.Tensor.detach, data, torch.Tensor)


def _map(function: Callable[[Any], Any], data: Any, kind: Any = np.ndarray | torch.Tensor) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, data)


def _writable(leaf: np.ndarray | torch.Tensor) -> np.ndarray | torch.Tensor:
    """Torch takes neither read-only arrays nor flipped ones."""
    return np.require(leaf, requirements=["C", "W"]) if isinstance(leaf, np.ndarray) else leaf
