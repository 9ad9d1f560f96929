"""Attention over a packed tree by plain products, which on a CPU are three times as fast as torch's fused kernel.

Weights are computed again in the backward pass, so memory grows with the tokens and not with their square.
A query's softmax may reach outside its tile, to a sink or to a prefix. All of that is one more score, in the tile's
last column, and the weight that it gets is then shared out.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sapwood.policy.model.attention import capped
from sapwood.policy.model.prefix_attention import attend_to_prefix, prefix_gradients
from sapwood.policy.model.products import bmm
from sapwood.policy.model.tiles import ROUND_QUERIES, Tile, Tiling


class TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiling: Tiling, softcap: float | None, sinks: Tensor | None, query: Tensor, *parts: Tensor
    ) -> Tensor:
        """`parts` has the keys and values of each earlier micro-batch in turn, and then this one's."""
        keys, values = joined(parts[::2]), joined(parts[1::2])
        output = query.new_zeros(*query.shape[:-1], values.shape[-1])
        outside = _Outside(tiling, sinks, query, keys, values) if tiling.prefixes or sinks is not None else None
        for tile in tiling.tiles:
            scores = capped(bmm(_by_head(query, tile.queries), keys.index_select(1, tile.keys).mT), softcap)
            weights = _weights(scores, tile, outside)
            _put(output, tile.queries, bmm(weights, values.index_select(1, tile.keys)))
        if outside:
            outside.add_prefixes(output)
        ctx.tiling, ctx.softcap, ctx.outside = tiling, softcap, outside
        ctx.save_for_backward(query, output if outside else None, *parts)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Any:
        query, output, *parts = ctx.saved_tensors
        keys, values = joined(parts[::2]), joined(parts[1::2])
        softcap, outside = ctx.softcap, ctx.outside
        query_grad = torch.zeros_like(query)
        # Token first and in fp32, because many tiles add into the rows of a shared prefix.
        totals = [part.new_zeros(part.transpose(0, 1).shape, dtype=torch.float32) for part in (keys, values)]
        if outside:  # For each query, the mean of its weights' gradients, which a softmax's gradient subtracts.
            means = (output_grad.float() * output).sum(-1, keepdim=True)
        for tile in ctx.tiling.tiles:
            queries, grad = _by_head(query, tile.queries), _by_head(output_grad, tile.queries)
            tile_keys = keys.index_select(1, tile.keys)
            scores = capped(bmm(queries, tile_keys.mT), softcap)
            cap_slope = 1 - (scores / softcap).square() if softcap else None
            weights = _weights(scores, tile, outside)
            weights_grad = bmm(grad, values.index_select(1, tile.keys).mT, out=scores)
            if outside:
                scores_grad = weights_grad.sub_(_by_head(means, tile.queries).to(grad.dtype)).mul_(weights)
            else:
                weighted = weights_grad.mul_(weights)
                scores_grad = weighted.addcmul_(weights, weighted.sum(-1, keepdim=True), value=-1)
            if cap_slope is not None:
                scores_grad *= cap_slope
            _put(query_grad, tile.queries, bmm(scores_grad, tile_keys))
            _add_rows(totals, tile.keys, bmm(scores_grad.mT, queries), bmm(weights.mT, grad))
        for rows, key_rows in ctx.tiling.prefixes:
            per_query = outside.shifts, output_grad * outside.prefix_scales, output
            shifts, *grad_and_output = (_by_head(part, rows).to(query.dtype) for part in per_query)
            heads = _by_head(query, rows), keys.index_select(1, key_rows), values.index_select(1, key_rows)
            by_head = map(prefix_gradients, *heads, shifts[..., 0], *grad_and_output)
            for_queries, *for_keys_values = map(torch.stack, zip(*by_head))
            _put(query_grad, rows, for_queries + _by_head(query_grad, rows))
            _add_rows(totals, key_rows, *for_keys_values)

        sinks_grad = -(outside.sink_weights * means).sum(0)[..., 0] if ctx.needs_input_grad[2] else None
        by_part = zip(*(total.split([part.shape[1] for part in parts[::2]]) for total in totals))
        part_grads = (_transposed(grad, query.dtype) for pair in by_part for grad in pair)
        return None, None, sinks_grad, query_grad, *part_grads


class _Outside:
    """What lies outside the tiles. Each tensor is (tokens, key heads, queries for each, 1 or size), in fp32."""

    def __init__(self, tiling: Tiling, sinks: Tensor | None, query: Tensor, keys: Tensor, values: Tensor) -> None:
        self._sums = query.new_zeros(*query.shape[:-1], values.shape[-1], dtype=torch.float32)
        self._totals = self._sums.new_ones(*query.shape[:-1], 1)
        self.shifts = torch.full_like(self._totals, 1e30)  # A query without a prefix gives it no weight.
        for rows, key_rows in tiling.prefixes:
            heads = _by_head(query, rows), keys.index_select(1, key_rows), values.index_select(1, key_rows)
            sums, totals, shifts = map(torch.stack, zip(*map(attend_to_prefix, *heads)))
            _put(self._sums, rows, sums)
            _put(self._totals, rows, totals[..., None])
            _put(self.shifts, rows, shifts[..., None])
        prefix_scores = self._totals.log() - self.shifts
        self._sinks = self._totals.new_full((), -torch.inf) if sinks is None else sinks.float()[..., None]
        self.scores = prefix_scores.logaddexp(self._sinks)
        self._prefix_shares = (prefix_scores - self.scores).exp()
        self.weights = torch.zeros_like(self.scores)
        """What the tiles' softmax gave to `scores`."""

    @property
    def prefix_scales(self) -> Tensor:
        """What turns the sums of `attend_to_prefix` into a part of the output."""
        return self.weights * self._prefix_shares / self._totals

    @property
    def sink_weights(self) -> Tensor:
        return self.weights * (self._sinks - self.scores).exp()

    def add_prefixes(self, output: Tensor) -> None:
        output += self._sums.mul_(self.prefix_scales)
        del self._sums  # The backward pass keeps this object.


def joined(parts: Any) -> Tensor:
    """Keys or values of several micro-batches, laid end to end."""
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _weights(scores: Tensor, tile: Tile, outside: _Outside | None) -> Tensor:
    scores.unflatten(1, (len(tile.bias), -1))[..., -tile.bias.shape[-1] :].add_(tile.bias)
    if not outside:
        return scores.softmax(-1)
    scores[..., -1:] = _by_head(outside.scores, tile.queries)
    weights = scores.softmax(-1)
    _put(outside.weights, tile.queries, weights[..., -1:])
    weights[..., -1] = 0
    return weights


def _by_head(tensor: Tensor, rows: slice) -> Tensor:
    """(key heads, all their queries, size), padded to a round number of tokens."""
    tensor = tensor[rows].transpose(0, 1)
    extra = -tensor.shape[1] % ROUND_QUERIES
    return (pad(tensor, (0, 0, 0, 0, 0, extra)) if extra else tensor).flatten(1, 2).contiguous()


def _put(tensor: Tensor, rows: slice, by_head: Tensor) -> None:
    target = tensor[rows]
    target.copy_(by_head.unflatten(1, (-1, tensor.shape[2])).transpose(0, 1)[: len(target)])


def _add_rows(totals: list[Tensor], rows: Tensor, *by_head: Tensor) -> None:
    for total, part in zip(totals, by_head):
        total.index_add_(0, rows, _transposed(part, total.dtype))


def _transposed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
