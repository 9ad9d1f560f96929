"""Linear layers on oneDNN, for CPUs.

While sampling, which runs in inference mode, a layer multiplies by a copy of its weight that is packed
for small batches and has any LoRA adapter folded in. In fp32 with AVX-512, training uses oneDNN too:
on AMD processors it is then twice as fast as the default library, though with AVX2 alone it is a fifth slower.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.pytorch_utils import Conv1D

from sapwood.policy.model.lora import can_copy_weights, merged_weight
from sapwood.support.tuning import onednn_linear, onednn_linear_with, onednn_pack, onednn_takes, silu_backward

# Below this many weights, a product takes less time than oneDNN needs to set it up.
SMALLEST_WEIGHT = 2**16
TRAINS_ON_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"

Packed = tuple[Tensor, Tensor | None]
"""A weight and its bias."""


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            onednn_linear(grad, weight.T) if for_inputs else None,
            onednn_linear(rows.T, inputs.flatten(0, -2).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class _Gate(torch.autograd.Function):
    """SiLU is computed again going backward, which saves a seventh of a layer's activations."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        return silu_backward(grad * up, gate), silu(gate).mul_(grad)


class Linears:
    """Takes over the large linear layers of a network, where oneDNN can run them."""

    def __init__(self, network: Any) -> None:
        self.device: torch.device = network.device
        usable = self.device.type == "cpu" and onednn_takes(network.dtype)
        self._packs = can_copy_weights(network)
        self._packed: dict[tuple[nn.Module, ...], Packed] = {}
        self.made_from_packed: dict[type, Any] = {}
        """Whatever else holds packed weights, which goes when they do."""
        self._taken = set(filter(_is_large_linear, network.modules())) if usable else set()
        for layer in self._taken:
            layer.forward = partial(self._forward, layer, layer.forward)

    def joined(self, layers: tuple[nn.Module, ...], inputs: Tensor) -> Tensor:
        """The layers' outputs side by side."""
        if packed := self.packed_weights(layers):
            return onednn_linear(inputs, *packed)
        return torch.cat([layer(inputs) for layer in layers], -1)

    def added(self, layer: nn.Module, inputs: Tensor, residual: Tensor) -> Tensor:
        if packed := self.packed_weights((layer,)):
            return onednn_linear_with(inputs, residual, *packed, "add")
        return residual + layer(inputs)

    def gating(self, gate: nn.Module, up: nn.Module, inputs: Tensor) -> Callable[[], Tensor]:
        """The last step of `silu(gate(inputs)) * up(inputs)`, which in training is cheap to take again."""
        if (gate_weights := self.packed_weights((gate,))) and (up_weights := self.packed_weights((up,))):
            return partial(
                onednn_linear_with, inputs, onednn_linear(inputs, *gate_weights, "swish"), *up_weights, "mul"
            )
        return partial(_Gate.apply, gate(inputs), up(inputs))

    def drop_packed_weights(self) -> None:
        self._packed.clear()
        self.made_from_packed.clear()

    def _forward(self, layer: Any, plain: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if packed := self.packed_weights((layer,)):
            return onednn_linear(inputs, *packed)
        if TRAINS_ON_ONEDNN and inputs.dtype == torch.float32 and type(layer) is nn.Linear:
            return _Linear.apply(inputs, layer.weight, layer.bias)
        return plain(inputs)

    def packed_weights(self, layers: tuple[nn.Module, ...]) -> Packed | None:
        if not self._packs or layers[0] not in self._taken or not torch.is_inference_mode_enabled():
            return None
        if layers not in self._packed:
            self._packed[layers] = _pack(layers)
        return self._packed[layers]


def _pack(layers: Sequence[Any]) -> Packed:
    weights, biases = [], []
    for layer in layers:
        base = getattr(layer, "base_layer", layer)
        weight = layer.weight if layer is base else merged_weight(layer)
        weights.append(weight.T.contiguous() if isinstance(base, Conv1D) else weight)
        biases.append(base.bias)
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    return onednn_pack(weight), None if biases[0] is None else torch.cat(biases)


def _is_large_linear(layer: nn.Module) -> bool:
    base: Any = getattr(layer, "base_layer", layer)
    return type(base) in (nn.Linear, Conv1D) and base.weight.numel() >= SMALLEST_WEIGHT
