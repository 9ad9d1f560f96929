"""The attention that Sapwood plugs into transformers, and its arithmetic on one block of queries and keys."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "sapwood_tree"
# From here on bf16 cannot tell scores apart that differ by 1. Some layers of Qwen2 go far beyond it.
LARGEST_BF16_SCORE = 256

KeysValues = list[tuple[Tensor, Tensor]]
"""For each layer, keys and values of shape (key heads, tokens, head size)."""


class UnsupportedAttention(Exception):
    """The model asks for something that attention over a tree does not do."""


@dataclass(frozen=True)
class LayerOptions:
    window: int | None
    softcap: float | None


class Layout(Protocol):
    """Knows which keys each token of one forward pass may see. It is called once by each layer, in order."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """`query` is (tokens, key heads, queries for each, size) and already scaled, and so is the result.

        `key` and `value` are (tokens, key heads, size).
        """


def _attend_by_layout(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    tree_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_layout is None:
        raise UnsupportedAttention("its attention cannot be replaced")
    if attention_mask is not None or options.get("s_aux") is not None:
        raise UnsupportedAttention("its attention has sinks or a mask of its own")
    _, heads, tokens, size = query.shape
    scaling, dtype = size**-0.5 if scaling is None else scaling, value.dtype
    if not hasattr(module, "attends_in_fp32"):  # Settled by the trial tree, so it is the same in every process.
        scores = query.reshape(key.shape[1], -1, size).float() @ key[0].float().mT
        module.attends_in_fp32 = dtype != torch.float32 and bool(scores.abs().max() * scaling > LARGEST_BF16_SCORE)
    if module.attends_in_fp32:
        query, key, value = query.float(), key.float(), value.float()
    query = (query[0] * scaling).transpose(0, 1).unflatten(1, (key.shape[1], -1))
    layer = LayerOptions(options.get("sliding_window"), options.get("softcap"))
    output = tree_layout.attend(query, key[0].transpose(0, 1), value[0].transpose(0, 1), layer)
    return (output.to(dtype) if module.attends_in_fp32 else output).reshape(1, tokens, heads, -1), None


def capped_scores(queries: Tensor, keys: Tensor, softcap: float | None) -> Tensor:
    scores = torch.bmm(queries, keys.mT)
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask to add to scores. It is finite, so that a query that sees none of a block gives no NaN."""
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -1e30)


AttentionInterface.register(IMPLEMENTATION, _attend_by_layout)
