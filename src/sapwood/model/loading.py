"""Reading a model from the hub or a folder, and writing a trained one that plain transformers loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig

from sapwood.config.schema import Config
from sapwood.errors import ConfigError
from sapwood.model.codec import Codec, reading_model
from sapwood.model.hardware import choose_device, choose_dtype, keep_freed_memory, return_freed_memory
from sapwood.model.language_model import LanguageModel


def load_network(config: Config, dtype: torch.dtype) -> Any:
    """On the CPU. Only safetensors are read, because a pickle can run code."""
    # An index or a config can name a pickle despite `use_safetensors`. Transformers calls this before it loads one.
    with reading_model(config.model), patch("transformers.modeling_utils.check_torch_load_is_safe", _refuse_pickle):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            str(config.model),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=config.trust_remote_code,
            output_loading_info=True,
        )
    network, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise ConfigError(
            f"model: {config.model} lacks {len(missing)} of the weights of a {type(network).__name__}, such as "
            f"{missing[0]}, which would be random. Use a whole checkpoint of a language model."
        )
    if getattr(network.config.get_text_config(), "attn_logit_softcapping", None):
        network.set_attn_implementation("eager")  # The default kernel has no soft cap.
    return network


def _refuse_pickle() -> None:
    raise ValueError("Its weights are a pickle, which can run code. Convert them to safetensors.")


def load_model(config: Config) -> LanguageModel:
    """With its weights frozen."""
    device = choose_device(config.device)
    keep_freed_memory()
    return LanguageModel(load_network(config, choose_dtype(config.precision, device)).requires_grad_(False).to(device))


def load_trainable_network(config: Config, dtype: torch.dtype) -> Any:
    """On the CPU, and ready to compute in `dtype`, except that the weights to train are in fp32."""
    network = load_network(config, dtype if config.train.lora_rank else torch.float32)
    if config.train.lora_rank:
        add_adapter(network, config)
    elif dtype != torch.float32 and any("inv_freq" not in name for name, _ in network.named_buffers()):
        _take_buffers(network, load_network(config, dtype))
    return network


def load_trainable_model(config: Config) -> tuple[LanguageModel, dict[str, Tensor]]:
    """The model in the precision it computes in, and the fp32 originals of the weights to train."""
    device = choose_device(config.device)
    network = load_trainable_network(config, dtype := choose_dtype(config.precision, device))
    originals = {}
    for name, parameter in network.to(device).named_parameters():
        if parameter.requires_grad:
            originals[name] = parameter.data = parameter.data.to(torch.float32, copy=True)
            parameter.data = parameter.data.to(dtype)
    keep_freed_memory()
    return LanguageModel(network), originals


def _take_buffers(network: Any, source: Any) -> None:
    """Only the model's own code knows which of its buffers go with the weights' type, and which stay in fp32."""
    for name, buffer in network.named_buffers():
        buffer.data = source.get_buffer(name).clone()


def export_model(config: Config, weights: Mapping[str, Tensor], codec: Codec, folder: Path) -> None:
    """Write the starting model with its trained `weights`. It is saved in fp32, where small updates survive."""
    return_freed_memory()
    network = load_network(config, torch.float32)
    adapted = add_adapter(network, config) if config.train.lora_rank else None
    for name, parameter in network.named_parameters():
        if name in weights:
            parameter.data = weights[name].detach().cpu()
    if adapted is not None:
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
        network = adapted.merge_and_unload()
    # Saving refuses settings that loading only warns about, and that published models do have.
    generation, network.generation_config = network.generation_config, GenerationConfig()
    network.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    codec.tokenizer.save_pretrained(folder)


def add_adapter(network: Any, config: Config) -> Any:
    """Adds the LoRA layers in place, and returns PEFT's wrapper."""
    from peft import LoraConfig, get_peft_model

    rank = config.train.lora_rank or 0
    settings = LoraConfig(
        r=rank,
        lora_alpha=config.train.lora_alpha or 2 * rank,
        target_modules="all-linear",
        exclude_modules=_unfit_for_adapters(network) or None,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        return get_peft_model(network, settings)


def _unfit_for_adapters(network: Any) -> list[str]:
    """Mamba's kernels read the weight of its last layer directly, and a router returns more than a product."""
    modules = dict(network.named_modules())
    routers = [name for name, one in modules.items() if isinstance(one, nn.Linear) and hasattr(one, "top_k")]
    return routers + [
        f"{name}.out_proj" for name, one in modules.items() if hasattr(one, "conv1d") and hasattr(one, "D")
    ]
