"""Linear layers on oneDNN, for CPUs.

While sampling, which runs in inference mode, a layer multiplies by a copy of its weight that is packed
for small batches and has any LoRA adapter folded in. In fp32, training uses oneDNN too: on AMD
processors it is twice as fast as the default library.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Below this many weights, a product takes less time than oneDNN needs to set it up.
SMALLEST_WEIGHT = 2**16


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            _product(grad, weight.T) if for_inputs else None,
            _product(rows.T, inputs.flatten(0, -2).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class FastLinear:
    """Stands in for one layer's `forward`."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.packed: tuple[Tensor, Tensor | None] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        layer = self.layer
        if torch.is_inference_mode_enabled():
            self.packed = self.packed or self._pack()
            return _product(inputs, *self.packed)
        if inputs.dtype == torch.float32 and type(layer) is nn.Linear:
            return _Linear.apply(inputs, layer.weight, layer.bias)
        return type(layer).forward(layer, inputs)

    def _pack(self) -> tuple[Tensor, Tensor | None]:
        base = getattr(self.layer, "base_layer", self.layer)
        weight = base.weight
        for adapter in getattr(self.layer, "active_adapters", ()):
            weight = weight + self.layer.get_delta_weight(adapter)
        weight = weight.T.contiguous() if isinstance(base, Conv1D) else weight
        return torch.ops.mkldnn._reorder_linear_weight(weight, 32), base.bias


def speed_up_linears(network: Any) -> list[FastLinear]:
    """Returns the stand-ins, whose packed weights must be dropped when the real ones change."""
    on_onednn = network.device.type == "cpu" and torch.backends.mkldnn.is_available()
    if not on_onednn or (network.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return []
    stand_ins = [FastLinear(layer) for layer in _linear_layers(network)]
    for stand_in in stand_ins:
        stand_in.layer.forward = stand_in
    return stand_ins


def _linear_layers(network: nn.Module) -> Iterator[Any]:
    for layer in network.modules():
        base: Any = getattr(layer, "base_layer", layer)
        if type(base) in (nn.Linear, Conv1D) and base.weight.numel() >= SMALLEST_WEIGHT:
            yield layer
