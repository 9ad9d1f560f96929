"""LoRA adapters: running them in bf16 without losing a small update, and merging them into the weights."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from sapwood.policy.model.products import linear, product
from sapwood.policy.model.quantised import QuantisedProduct, is_quantised, quantised_forward, whole_weight
from sapwood.policy.model.rounding import round_to_bf16

ADAPTER = "default"
"""PEFT's name for a model's only adapter."""
MOST_COPIED_BYTES = 2**30
"""A merged copy of a base up to this size fits in the memory that activations leave between updates."""


def adapted_layers(network: Any) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if hasattr(layer, "lora_A")}


def _weight_name(layer: Any) -> str:
    """In a mixture of experts, PEFT adapts a stack of weights by its name. Elsewhere it adapts a linear layer."""
    return getattr(layer, "parameter_name", "weight")


def _needs_own_product(layer: Any) -> bool:
    """PEFT's serves for a plain layer in fp32. Stacks of experts are run elsewhere."""
    return not hasattr(layer, "parameter_name") and layer.base_layer.weight.dtype != torch.float32


@torch.no_grad()
def merged_weight(layer: Any) -> Tensor:
    """The layer's weight with its adapter added. The sampler, inference servers and the export all get this one."""
    base, dtype = layer.get_base_layer(), layer.lora_A[ADAPTER].weight.dtype
    weight = whole_weight(base, dtype) if is_quantised(base) else getattr(base, _weight_name(layer))
    if weight.dtype != torch.bfloat16:
        return weight + layer.get_delta_weight(ADAPTER)
    if hasattr(layer, "parameter_name"):
        if weight.ndim != 3:  # A router.
            return round_to_bf16(weight.float() + layer.get_delta_weight(ADAPTER))
        left, right, scale = layer.get_delta_factors(ADAPTER)
        return round_to_bf16(weight.float().baddbmm_(left.float(), right.float(), alpha=scale))
    up, down = layer.lora_B[ADAPTER].weight.float(), layer.lora_A[ADAPTER].weight.float()
    factors = (down.T, up.T) if isinstance(layer.base_layer, Conv1D) else (up, down)
    return round_to_bf16(weight.float().addmm_(*factors, alpha=layer.scaling[ADAPTER]))


def plain_weights(network: Any) -> dict[str, Callable[[], Tensor]]:
    """For each weight of the plain model, a function that gives it with any adapter merged. The network stays as is."""
    quantised = {name: layer for name, layer in network.named_modules() if is_quantised(layer)}
    weights: dict[str, Callable[[], Tensor]] = {}
    for name, weight in network.state_dict().items():
        is_part = not name.endswith(".bias") and re.sub(r"\.(weight|SCB).*", "", name) in quantised
        if ".lora_" not in name and not is_part:
            weights[name] = weight.detach
    weights |= {f"{name}.weight": partial(whole_weight, layer, network.dtype) for name, layer in quantised.items()}
    merged = {
        f"{name}.{_weight_name(one)}": partial(merged_weight, one) for name, one in adapted_layers(network).items()
    }
    return {name.replace(".base_layer", ""): make for part in (weights, merged) for name, make in part.items()}


def can_copy_weights(network: Any) -> bool:
    """Whether a sampler on a CPU may keep merged or packed copies of the weights, with which it is faster.

    Without an adapter, they take the place of the gradient.
    """
    if adapted_layers(network) and sum(weight.nbytes for weight in network.parameters()) > MOST_COPIED_BYTES:
        return False
    return not any(map(is_quantised, network.modules()))


def keep_peft_wrapper(network: Any, wrapper: Any) -> None:
    vars(network)["peft_wrapper"] = wrapper  # Set as an attribute, it would become a submodule.


def peft_wrapper(network: Any) -> Any:
    """The `PeftModel` that saves the network's adapter, or None."""
    return vars(network).get("peft_wrapper")


def merge_adapter(network: Any) -> None:
    """Make a network with any adapter a plain one, in place. PEFT's own merge would round a small update away."""
    for name, layer in reversed(adapted_layers(network).items()):  # The adapters on a mixture's experts are nested.
        getattr(layer.get_base_layer(), _weight_name(layer)).data = merged_weight(layer)
        network.set_submodule(name, layer.base_layer)
    for name in ("peft_config", "peft_wrapper"):
        vars(network).pop(name, None)


class Adapters:
    """Runs the LoRA layers of a network, if it has any.

    PEFT rounds the base layer's output to bf16 before it adds the adapter's, which a small update does not survive.
    Here the two are added inside the product, which rounds once.
    """

    def __init__(self, network: Any) -> None:
        self.layers = list(adapted_layers(network).values())
        self._copies_weights = can_copy_weights(network)
        self._merging = False
        self._sampling_weights: dict[nn.Module, Tensor] = {}
        for layer in filter(_needs_own_product, self.layers):
            layer.forward = partial(self._forward, layer)
        for layer in filter(is_quantised, network.modules()):
            layer.forward = partial(quantised_forward, layer)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Inside the block, the network computes as if it had no adapter."""
        for layer in self.layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self.layers:
                layer.enable_adapters(True)

    def copy_weights(self) -> dict[nn.Parameter, Tensor]:
        factors = (factor[ADAPTER] for layer in self.layers for factor in (layer.lora_A, layer.lora_B))
        return {factor.weight: factor.weight.detach().clone() for factor in factors}

    @contextmanager
    def replaced(self, copies: dict[nn.Parameter, Tensor]) -> Iterator[None]:
        """Inside the block, the adapter is as it was when `copy_weights` gave these."""
        present = {weight: weight.data for weight in copies}
        for weight, copy in copies.items():
            weight.data = copy
        try:
            yield
        finally:
            for weight, data in present.items():
                weight.data = data

    @contextmanager
    def merged(self) -> Iterator[None]:
        """Inside the block, the network is the one that would be exported. It holds one merged weight at a time."""
        self._merging = True
        try:
            yield
        finally:
            self._merging = False

    def drop_sampling_weights(self) -> None:
        self._sampling_weights.clear()

    def _forward(self, layer: Any, inputs: Tensor) -> Tensor:
        base = layer.base_layer
        if layer.disable_adapters and (self._merging or is_quantised(base)):
            return base(inputs)
        if self._merging:
            return _with_weight(base, merged_weight(layer), inputs)
        if torch.is_inference_mode_enabled() and inputs.is_cpu and self._copies_weights:  # The sampler.
            if layer not in self._sampling_weights:
                self._sampling_weights[layer] = merged_weight(layer)
            return _with_weight(base, self._sampling_weights[layer], inputs)
        if type(base) not in (nn.Linear, Conv1D) and not is_quantised(base):  # It may compute more than a product.
            return type(layer).forward(layer, inputs)
        return _adapted_product(layer, inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])


def _with_weight(base: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    if is_quantised(base):
        return linear(inputs, weight, base.bias)
    return functional_call(base, {"weight": weight}, inputs)


def _adapted_product(layer: Any, rows: Tensor) -> Tensor:
    base = layer.base_layer
    weight = base.weight if isinstance(base, Conv1D) else base.weight.T
    if layer.disable_adapters:
        outputs = product(rows, weight)
    else:
        update = layer.lora_B[ADAPTER](layer.lora_A[ADAPTER](rows) * layer.scaling[ADAPTER])
        outputs = QuantisedProduct.apply(base, rows, update) if is_quantised(base) else product(rows, weight, update)
    # The bias comes last, because adding it to the update first would round the update away.
    return outputs if base.bias is None else outputs + base.bias
