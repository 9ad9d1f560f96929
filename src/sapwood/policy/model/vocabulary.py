"""The embeddings and the head add their gradients straight into the weight's total.

Autograd would make one gradient of the whole weight for each of them, and a third for their sum if they are tied.
In a small model that is the largest weight by far, and a micro-batch touches few of the embeddings' rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.policy.model.products import add_product, linear, product


def add_gradients_in_place(network: Any) -> None:
    """A subclass or an adapter may compute more, and is left alone."""
    embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()
    if type(embeddings) is nn.Embedding and embeddings.max_norm is None and not embeddings.scale_grad_by_freq:
        embeddings.forward = partial(_forward, _Embedding, embeddings, embeddings.forward)  # type: ignore[method-assign]
    if type(head) is nn.Linear and head.bias is None:
        head.forward = partial(_forward, _Head, head, head.forward)


def _forward(function: Any, layer: Any, plain: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    trains = torch.is_grad_enabled() and layer.weight.requires_grad
    return function.apply(inputs, layer.weight, layer) if trains else plain(inputs)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, layer: nn.Embedding) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.weight, ctx.padding = weight, layer.padding_idx
        return nn.functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tokens, places = ctx.saved_tensors[0].flatten().unique(return_inverse=True)
        # A token's occurrences are summed in fp32, so that its row of the total is rounded once.
        sums = grad.new_zeros(len(tokens), grad.shape[-1], dtype=torch.float32)
        sums.index_add_(0, places, grad.flatten(0, -2).float())
        if ctx.padding is not None:
            sums[tokens == ctx.padding] = 0
        is_first = ctx.weight.grad is None  # as for a weight that was just gathered from its shards
        total = torch.zeros_like(ctx.weight) if is_first else ctx.weight.grad
        total[tokens] = sums.add_(total[tokens]).to(total.dtype)
        return None, total if is_first else None, None


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, _: nn.Linear) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.weight = weight
        return linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        inputs_grad = linear(grad, weight.T)
        factors = grad.flatten(0, -2).T, inputs.flatten(0, -2)
        if ctx.weight.grad is None:
            return inputs_grad, product(*factors), None
        add_product(ctx.weight.grad, *factors)
        return inputs_grad, None, None
