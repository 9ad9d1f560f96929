"""The memory that training will take, worked out from the model's config before any weight is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sapwood.errors import ConfigError
from sapwood.policy.learn.optimiser import state_bytes
from sapwood.policy.model.hardware import choose_device, choose_dtype, free_bytes
from sapwood.policy.model.loading import ModelSource, teacher_settings
from sapwood.policy.model.quantised import BYTES_PER_WEIGHT, layers_to_quantise, saved_quantisation
from sapwood.policy.model.towers import tower_parameters
from sapwood.policy.model_files import adapter_config
from sapwood.policy.settings import PolicySettings
from sapwood.support.memory import reachable_memory

FEWEST_TOKENS = 128
"""In a micro-batch."""
MOST_TOKENS = {"cpu": 1024, "cuda": 16384}
"""Past this size, a micro-batch gets hardly any faster."""
CPU_ACTIVATIONS = 2**29
"""The numbers that a micro-batch may hold on a CPU, as long as it has `CPU_EFFICIENT_TOKENS`."""
CPU_EFFICIENT_TOKENS = 256
"""A wide model's products run at a CPU's full speed with this many rows."""
HELD_MICRO_BATCHES = 1.5
SUGGESTED_RANK = 16


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes, on the device of one trainer. The sampler takes turns with the update, and uses what that leaves."""

    parts: dict[str, int]
    """What does not depend on the size of a micro-batch."""
    per_token: int
    """The activations of one token."""
    fewest_tokens: int
    """In a micro-batch."""

    @property
    def least(self) -> int:
        return sum(self.parts.values()) + self.activations(self.fewest_tokens)

    def activations(self, micro_batch: int) -> int:
        return int(HELD_MICRO_BATCHES * micro_batch * self.per_token)

    def describe(self, micro_batch: int) -> str:
        parts = self.parts | {"activations": self.activations(micro_batch)}
        listed = ", ".join(f"{name} {_gib(size)}" for name, size in parts.items() if size >= 0.005 * 2**30)
        return f"about {_gib(sum(parts.values()))} GiB" + (f" ({listed})" if listed else "")


def plan_memory(source: ModelSource, dtype: torch.dtype, longest_row: int = 0) -> MemoryPlan:
    """`longest_row` is in tokens. Its keys and values are held whole, with their gradients."""
    settings, cluster = source.settings, source.settings.cluster
    shards = cluster.trainers if cluster and cluster.strategy == "fsdp" else 1
    base, trained = _weight_bytes(source, dtype), _trained_parameters(source)
    adapter = trained * dtype.itemsize if source.has_adapter else 0
    starting_adapter = adapter if source.has_trained_adapter else 0
    parts = {
        "weights": base + adapter,
        "gradients": trained * dtype.itemsize,
        "optimiser": trained * state_bytes(dtype),
        "reference": starting_adapter if source.is_own_reference else (base + adapter) * settings.reference,
        "teacher": _weight_bytes(ModelSource(teacher_settings(settings)), dtype) if settings.teacher else 0,
    }
    config = source.config.get_text_config()
    parts = {name: size // shards for name, size in parts.items()}
    parts["keys and values"] = 2 * longest_row * _keys_values(config) * dtype.itemsize
    return MemoryPlan(parts, activation_bytes(config, dtype), settings.tokens_per_pass or FEWEST_TOKENS)


def checked_plan(source: ModelSource, longest_row: int = 0) -> str:
    """Says what training takes on this machine. What cannot fit is refused, with the settings that would."""
    source.check_trainable()
    settings, device = source.settings, choose_device(source.settings.device)
    dtype = choose_dtype(settings.precision, device)
    plan, free = plan_memory(source, dtype, longest_row), free_bytes(device)
    place = f"{_gib(free)} GiB are free on {device}"
    if plan.least > (limit := reachable_memory() if device.type == "cpu" else free):
        fixes = [*_what_fits(source, dtype, longest_row, limit)] or ["Use a smaller model, or a device with more."]
        needs = plan.describe(plan.fewest_tokens)
        raise ConfigError(" ".join([f"model: training {settings.model} takes {needs}, and {place}.", *fixes]))
    micro_batch = micro_batch_tokens(free - sum(plan.parts.values()), plan.per_token, device, dtype)
    return f"Training takes {plan.describe(settings.tokens_per_pass or micro_batch)}, and {place}."


def announce_plan(settings: PolicySettings, longest_row: int) -> str:
    """`checked_plan` for a run. On a cluster the memory is the workers', and each trainer checks its own."""
    source = ModelSource(settings)
    if not settings.cluster:
        return checked_plan(source, longest_row)
    source.check_trainable()
    plan = plan_memory(source, torch.float32 if settings.precision == "fp32" else torch.bfloat16, longest_row)
    return f"With its smallest micro-batches, each trainer takes {plan.describe(plan.fewest_tokens)}."


def activation_bytes(config: Any, dtype: torch.dtype) -> int:
    """About what one token holds between the forward and the backward pass."""
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * config.hidden_size
    return (config.num_hidden_layers * (14 * config.hidden_size + 4 * inner) + config.vocab_size) * dtype.itemsize


def tokens_that_fit(spare: int, per_token: int) -> int:
    """The tokens whose activations fill half of the `spare` bytes."""
    return spare // (2 * per_token)


def micro_batch_tokens(spare: int, per_token: int, device: torch.device, dtype: torch.dtype) -> int:
    """A power of two, so that a small change in the free memory seldom changes it."""
    tokens = min(int(tokens_that_fit(spare, per_token) / HELD_MICRO_BATCHES), MOST_TOKENS.get(device.type, 16384))
    if device.type == "cpu":
        tokens = min(tokens, max(CPU_ACTIVATIONS * dtype.itemsize // per_token, CPU_EFFICIENT_TOKENS))
    return 2 ** (max(tokens, FEWEST_TOKENS).bit_length() - 1)


def _what_fits(source: ModelSource, dtype: torch.dtype, longest_row: int, limit: int) -> Iterator[str]:
    settings = source.settings
    lora = {} if source.has_adapter else {"lora_rank": SUGGESTED_RANK}
    options: list[tuple[dict[str, Any], torch.dtype]] = [({"tokens_per_pass": None}, dtype)]
    if dtype != torch.bfloat16:
        options += [({}, torch.bfloat16), (lora, torch.bfloat16)]
    options += [(lora, dtype)]
    if not source.is_sharded and not saved_quantisation(source.config):
        options += [(lora | {"quantize": "4bit"}, dtype)]
    for changes, precision in options:
        written = [f"train.{key}={'null' if value is None else value}" for key, value in changes.items()]
        written += ["precision=bf16"] * (precision != dtype)
        if (least := plan_memory(source.with_settings(**changes), precision, longest_row).least) <= limit:
            yield f"With {' '.join(written)} it takes about {_gib(least)} GiB."
    if settings.reference and plan_memory(source.with_settings(reference=False), dtype, longest_row).least <= limit:
        yield "Without a reference model, which train.kl_coef and DPO need, it fits."
    if longest_row and plan_memory(source, dtype).least <= limit:
        yield (
            f"A row has up to {longest_row:,} tokens, and with shorter ones it fits: "
            "lower rollout.max_new_tokens, data.max_prompt_tokens or train.max_sequence_tokens."
        )


def _weight_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    network, bits = source.skeleton, source.bits
    quantised = sum(layer.weight.numel() for layer in layers_to_quantise(network).values()) if bits else 0
    return (network.num_parameters() - quantised) * dtype.itemsize + int(quantised * BYTES_PER_WEIGHT[bits or 8])


def _trained_parameters(source: ModelSource) -> int:
    """For LoRA, as if it adapted every matrix in the layers, which may be a few more than it does."""
    network, settings = source.skeleton, source.settings
    frozen = {} if settings.train_vision else tower_parameters(network)
    weights = [weight for name, weight in network.named_parameters() if name not in frozen]
    if not source.has_adapter:
        return sum(weight.numel() for weight in weights)
    rank = adapter_config(source.files.adapter).get("r", 0) if source.files.adapter else settings.lora_rank
    ends = {network.get_input_embeddings().weight, network.get_output_embeddings().weight}
    shapes = [weight.shape for weight in weights if weight.ndim > 1 and weight not in ends]
    return sum(rank * (rows + columns) * torch.Size(stack).numel() for *stack, rows, columns in shapes)


def _keys_values(config: Any) -> int:
    """Their numbers for one token, in the layers that attend."""
    heads = getattr(config, "num_attention_heads", None) or 0
    size = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    attending = sum(kind in ("full_attention", "sliding_attention", "hybrid") for kind in kinds)
    shared = getattr(config, "num_key_value_heads", None)
    return 2 * attending * size * (shared if isinstance(shared, int) else heads)


def _gib(size: int) -> str:
    return f"{size / 2**30:.{1 if size >= 2**30 else 2}f}"
