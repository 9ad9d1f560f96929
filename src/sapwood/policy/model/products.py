"""Matrix products of bf16 weights on a CPU that has no instructions for that type.

There, torch multiplies bf16 at a fraction of the speed of fp32. So the factors are widened to fp32, a slab at a time,
and the result is rounded once, as those instructions would round it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sapwood.policy.model.hardware import CPU_HAS_BF16

SLAB = 2**21
"""Numbers of the right factor, or of the result, that are in fp32 at once."""
NARROWEST_SLAB = 256


def _widens(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.bfloat16 and device.type == "cpu" and not CPU_HAS_BF16


def widen_linear_layers(network: Any) -> None:
    if _widens(network.dtype, network.device):
        for layer in network.modules():
            if type(layer) in (nn.Linear, Conv1D):
                layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def product(left: Tensor, right: Tensor, added: Tensor | None = None) -> Tensor:
    """`left @ right + added` for two matrices."""
    if _widens(left.dtype, left.device):
        return _WidenedProduct.apply(left, right, added)
    return left @ right if added is None else torch.addmm(added, left, right)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _widens(inputs.dtype, inputs.device):
        return product(inputs.reshape(-1, inputs.shape[-1]), weight.T, bias).view(*inputs.shape[:-1], len(weight))
    return nn.functional.linear(inputs, weight, bias)


def bmm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """For attention's tiles, which are small enough to widen whole. `out` is memory that the result may take."""
    if _widens(left.dtype, left.device):
        return torch.bmm(left.float(), right.float()).to(left.dtype)
    return torch.bmm(left, right, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right`, which has no gradient."""
    if not _widens(left.dtype, left.device):
        return total.addmm_(left, right)
    if len(left) > right.shape[1]:  # The smaller factor is the one to widen whole.
        wide = right.float()
        for rows, part in zip(left.split(_slab_side(wide)), total.split(_slab_side(wide))):
            part.copy_(torch.addmm(part.float(), rows.float(), wide))
    else:
        wide = left.float()
        for columns, part in zip(right.split(_slab_side(wide), 1), total.split(_slab_side(wide), 1)):
            part.copy_(torch.addmm(part.float(), wide, columns.float()))
    return total


def _slab_side(whole: Tensor) -> int:
    return max(SLAB // max(*whole.shape, 1), NARROWEST_SLAB)


class _WidenedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, added: Tensor | None) -> Tensor:
        for_left, for_right, _ = ctx.needs_input_grad
        ctx.save_for_backward(left if for_right else None, right if for_left else None)
        total = left.new_zeros(len(left), right.shape[1])
        return add_product(total if added is None else total.copy_(added), left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        left, right = ctx.saved_tensors
        return (
            None if right is None else product(grad, right.T),
            None if left is None else product(grad.T, left).T,  # In the layout of a linear layer's weight.
            grad if ctx.needs_input_grad[2] else None,  # Autograd sums it for a bias.
        )
