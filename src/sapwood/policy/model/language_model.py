"""A causal model of transformers, run over trees where that is right for it and over flat rows otherwise."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from sapwood.errors import ConfigError
from sapwood.policy.model.attention import (
    IMPLEMENTATION,
    AttentionLayout,
    KeysValues,
    LayerOptions,
    Recurrence,
    UnsupportedAttention,
)
from sapwood.policy.model.linear import Linears
from sapwood.policy.model.llama import shorten_layers
from sapwood.policy.model.lora import Adapters
from sapwood.policy.model.packing import Pack
from sapwood.policy.model.products import widen_linear_layers
from sapwood.policy.model.recurrent import hook_recurrent_layers, without_kernel_warnings
from sapwood.policy.model.routing import Routing
from sapwood.policy.model.vision import Vision
from sapwood.policy.model.vocabulary import add_gradients_in_place
from sapwood.records.prefixes import Segment, share_prefixes

# The types of layer that can go on a tree, and what each must be seen to ask of the layout.
TREE_LAYERS = {
    "full_attention": ("attend",),
    "sliding_attention": ("attend",),
    "conv": ("convolve",),
    "linear_attention": ("convolve", "recur"),
    "hybrid": ("attend", "convolve", "recur"),
    "mlp": (),
    "moe": (),
}
PROBE_ROWS = [(5, 6, 7, 8, 9, 10), (5, 6, 7, 11, 12, 13)]


class LanguageModel:
    """Splits the network into its body, which gives hidden states, and its head, which gives logits."""

    vision: Vision | None = None
    """Gives the decoder the images of a pack. Loading sets it, since it needs the model's files."""

    def __init__(self, network: Any) -> None:
        self.network = network.eval()  # Dropout would make the trainer's policy differ from the sampler's.
        self.config = network.config.get_text_config()
        self.device: torch.device = network.device
        self.dtype: torch.dtype = network.dtype
        self.bytes_per_token = 0
        """The size of one token's keys and values."""
        self.empty_keys_values: KeysValues = []
        """Each layer's keys and values for no tokens, which show their shapes."""
        self.bytes_per_state = 0
        """The size of the states of one row's convolutions and recurrences."""
        self.empty_states: list[Tensor] = []
        """The states of each convolution and recurrence for no rows, which show their shapes."""
        self._own_attention = self.config._attn_implementation
        rope = getattr(self.config, "rope_parameters", None) or {}
        self.short_row: int | None = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        )
        """A row of more tokens than this has all its positions encoded in another way."""
        self.adapters, self.routing = Adapters(network), Routing(network)
        widen_linear_layers(network)
        add_gradients_in_place(network)
        self._linears = Linears(network)
        self.has_short_layers = shorten_layers(network, self._linears)
        with torch.no_grad(), without_kernel_warnings():
            self.body, self._body_output = self._find_body()
            first, second = (self.row_hidden_states(torch.tensor([row], device=self.device))[0] for row in PROBE_ROWS)
            if self._differ(first[:3], second[:3]):
                raise ConfigError(
                    f"model: in this {type(network).__name__}, tokens see later ones. Use a causal model."
                )
            self.flat_reason = self._unfit_config() or self._try_tree(second[3:])
            """Why this model takes flat rows, or None if it takes trees."""

    def takes_tree(self, length: int) -> bool:
        """Whether a row of so many tokens can be part of a tree."""
        return self.flat_reason is None and length <= (self.short_row or length)

    def hidden_states(self, tokens: Tensor, positions: Tensor, layout: AttentionLayout) -> Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        with self.vision.showing(layout.segments) if self.vision and isinstance(layout, Pack) else nullcontext():
            output = self.body(**inputs, use_cache=False, tree_layout=layout)
        return output[0].squeeze(0)

    def row_hidden_states(self, rows: Tensor) -> Tensor:
        """The hidden states of flat rows of equal length."""
        with self.own_attention():
            return self.body(input_ids=rows, use_cache=False)[0]

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Inside the block the network takes flat rows, even if it is set up for trees."""
        before, self.config._attn_implementation = self.config._attn_implementation, self._own_attention
        try:
            yield
        finally:
            self.config._attn_implementation = before

    @contextmanager
    def checkpointed_layers(self) -> Iterator[None]:
        """For flat rows inside the block, each layer keeps only its inputs, and is run again to go backward."""
        own = {layer: layer.forward for layer in self.body.modules() if isinstance(layer, GradientCheckpointingLayer)}
        for layer, forward in own.items():
            layer.forward = partial(
                checkpoint, forward, use_reentrant=False, context_fn=lambda: (nullcontext(), self.own_attention())
            )
        try:
            yield
        finally:
            for layer, forward in own.items():
                layer.forward = forward

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The model's own code applies the head, so every scale and cap on the logits is kept."""
        with self._body_giving(hidden_states[None]):
            placeholder = torch.zeros(1, len(hidden_states), dtype=torch.long, device=self.device)
            return self.network(input_ids=placeholder, use_cache=False).logits.squeeze(0)

    def forward(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        """The learner runs each micro-batch through this and `backward`, where a sharded model gathers its weights."""
        return work()

    def backward(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        torch.autograd.backward(outputs, gradients)

    def weights_will_change(self) -> None:
        self._linears.drop_packed_weights()
        self.adapters.drop_sampling_weights()

    @contextmanager
    def _body_giving(self, hidden_states: Tensor) -> Iterator[None]:
        self.body.forward = lambda *_, **__: self._body_output(last_hidden_state=hidden_states)
        try:
            yield
        finally:
            del self.body.forward

    def _find_body(self) -> tuple[Any, type]:
        """The outermost module that the network's `forward` calls for hidden states, and its type of output."""
        calls = []
        hooks = [
            module.register_forward_hook(lambda called, _, output: calls.append((called, output)))
            for module in {*self.network.children(), self.network.get_decoder()} - {self.network}
        ]
        self.network(input_ids=torch.ones(1, 2, dtype=torch.long, device=self.device), use_cache=False)
        for hook in hooks:
            hook.remove()
        for module, output in reversed(calls):
            if hasattr(output, "last_hidden_state"):
                return module, type(output)
        raise ConfigError(
            f"model: {type(self.network).__name__} has no decoder whose output its head reads. Use another."
        )

    def _unfit_config(self) -> str | None:
        if others := set(self._layer_types()) - TREE_LAYERS.keys():
            return f"it has {' and '.join(sorted(others))} layers"
        rope = str(getattr(self.config, "rope_parameters", ""))
        if "dynamic" in rope or ("longrope" in rope and not self.short_row):
            return "its position encoding depends on the length of the row"
        # Hybrids do not declare that their attention can be replaced, so the probe alone tells.
        is_hybrid = self._expected_calls()["convolve"] > 0
        if getattr(self.config, "alibi", False) or not (is_hybrid or self.network.is_backend_compatible()):
            return "its attention cannot be replaced"
        return None

    def _try_tree(self, expected: Tensor) -> str | None:
        """Switch to trees if a small tree then gives what the model gave for a flat row."""
        self.config._attn_implementation = IMPLEMENTATION  # The text decoder's alone: a vision tower keeps its own.
        hook_recurrent_layers(self.network)
        probe = _Probe(list(share_prefixes(PROBE_ROWS).walk())[1:], self.device)
        try:
            found = self.hidden_states(probe.tokens, probe.positions, probe)[6:9]
            if self._has_window() and not probe.saw_window:
                raise UnsupportedAttention("it applies its sliding window through a mask")
            # In bf16 the comparison below is too coarse to notice a little state that leaks from branch to branch.
            hides_state = getattr(self.network, "_is_stateful", False) and not probe.states
            if hides_state or self._expected_calls() - probe.calls:
                raise UnsupportedAttention("some of its layers keep a state of an unknown kind")
            if self._differ(found, expected) or not found.isfinite().all():
                raise UnsupportedAttention("a small tree did not give what its rows give")
        except UnsupportedAttention as reason:
            self.config._attn_implementation = self._own_attention
            return str(reason)
        self.bytes_per_token = sum(part.nbytes for pair in probe.keys_values for part in pair) // probe.size
        self.empty_keys_values = [(keys[:, :0], values[:, :0]) for keys, values in probe.keys_values]
        self.bytes_per_state = sum(states[0].nbytes for states in probe.states)
        self.empty_states = [states[:0].clone() for states in probe.states]
        return None

    def _layer_types(self) -> list[str]:
        return getattr(self.config, "layer_types", None) or []

    def _expected_calls(self) -> Counter[str]:
        layer_types = self._layer_types() or ["full_attention"] * self.config.num_hidden_layers
        return Counter(call for layer_type in layer_types for call in TREE_LAYERS[layer_type])

    def _differ(self, found: Tensor, expected: Tensor) -> bool:
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.15
        return bool((found - expected).float().norm() > tolerance * expected.float().norm())

    def _has_window(self) -> bool:
        layer_types = self._layer_types()
        return "sliding_attention" in layer_types if layer_types else bool(getattr(self.config, "sliding_window", 0))


class _Probe(Pack):
    """A pack that notes what the layers ask of it."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        super().__init__(segments, [], device)
        self.calls = Counter[str]()
        self.saw_window = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        self.calls["attend"] += 1
        self.saw_window |= options.window is not None
        return super().attend(query, key, value, options)

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.calls["convolve"] += 1
        return super().convolve(inputs, weight, bias)

    def recur(self, inputs: Recurrence) -> Tensor:
        self.calls["recur"] += 1
        return super().recur(inputs)
