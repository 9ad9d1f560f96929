"""The layer that Llama, Mistral and Qwen share, in under half the operations and with fewer saved activations.

A small model's time goes as much to starting operations as to arithmetic. Other models keep their own layers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from sapwood.policy.model.attention import AttentionLayout, LayerOptions, attend
from sapwood.policy.model.linear import Linears
from sapwood.policy.model.packing import Pack
from sapwood.policy.model.remaking import remade
from sapwood.support.tuning import layer_norm_backward, rms_norm_with_scales

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def shorten_layers(network: Any, linears: Linears) -> bool:
    """Whether the network has such layers. A subclass, or remote code, may differ from them and is left alone."""
    modules = {f"transformers.models.{family}.modeling_{family}" for family in FAMILIES}
    decoder = network.get_decoder()  # It may be the language model within one that also sees images.
    is_standard = type(network).__module__.startswith("transformers.") and type(decoder).__module__ in modules
    if not is_standard or decoder.config.hidden_act != "silu":
        return False
    for layer in decoder.layers:
        layer.forward = ShortLayer(layer, linears)
    return True


class ShortLayer:
    """Stands in for one layer's `forward`."""

    def __init__(self, layer: Any, linears: Linears) -> None:
        self.layer, self.attention, self.mlp, self.linears = layer, layer.self_attn, layer.mlp, linears
        attention, config = self.attention, self.attention.config
        self.projections = attention.q_proj, attention.k_proj, attention.v_proj
        self.heads = [config.num_attention_heads, config.num_key_value_heads]
        self.head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        window_owner = config if config.model_type == "mistral" else attention
        self.options = LayerOptions(getattr(window_owner, "sliding_window", None), None)
        self.signs = torch.tensor([-1, 1], dtype=torch.int8, device=linears.device)
        self.signs = self.signs.repeat_interleave(attention.head_dim // 2)

    def __call__(self, hidden_states: Tensor, *, tree_layout: AttentionLayout | None = None, **given: Any) -> Tensor:
        layer, attention, mlp, linears = self.layer, self.attention, self.mlp, self.linears
        if tree_layout is None:
            return type(layer).forward(layer, hidden_states, **given)
        tokens, size = hidden_states.shape[1], attention.head_dim
        # A pack that others go on from keeps its activations until they are done, so it keeps as few as it can.
        waits = torch.is_grad_enabled() and isinstance(tree_layout, Pack) and tree_layout.continued
        made = remade if waits else _kept
        with made(partial(_normalise, hidden_states, layer.input_layernorm)) as normalised:
            projected = linears.joined(self.projections, normalised)
        both, value = projected.view(tokens, -1, size).split_with_sizes([sum(self.heads), self.heads[1]], 1)
        if self.head_norms:
            both = torch.cat(list(map(_normalise, both.split_with_sizes(self.heads, 1), self.head_norms)), 1)
        cos, sin = (part.view(tokens, 1, size) for part in given["position_embeddings"])
        query, key = (both * cos).addcmul_(both.roll(size // 2, -1), sin * self.signs).split_with_sizes(self.heads, 1)
        attended = attend(attention, query, key, value, attention.scaling, tree_layout, self.options)
        hidden_states = linears.added(attention.o_proj, attended.reshape(1, tokens, -1), hidden_states)
        with made(partial(_normalise, hidden_states, layer.post_attention_layernorm)) as normalised:
            gating = linears.gating(mlp.gate_proj, mlp.up_proj, normalised)
        with made(gating) as inner:
            return linears.added(mlp.down_proj, inner, hidden_states)


def _kept(make: Callable[[], Tensor]) -> AbstractContextManager[Tensor]:
    return nullcontext(make())


def _normalise(inputs: Tensor, norm: Any) -> Tensor:
    if torch.is_grad_enabled() and inputs.is_cpu:
        return _RMSNorm.apply(inputs, norm.weight, norm.variance_epsilon)
    return rms_norm(inputs, inputs.shape[-1:], norm.weight, norm.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    """On a CPU, torch's own is a chain of steps in fp32, which keeps five times as much for going backward."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs, scales = rms_norm_with_scales(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scales)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs, weight, scales = ctx.saved_tensors
        # Layer norm has a fused kernel. Around a mean of zero, it differs only by a term for the mean's own gradient.
        inputs_grad, weight_grad = layer_norm_backward(grad, inputs, weight, scales, ctx.needs_input_grad[1])
        means = (grad * weight).sum(-1, keepdim=True) * scales / len(weight)
        return inputs_grad.add_(means.to(grad.dtype)), weight_grad, None
