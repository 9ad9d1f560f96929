"""Frozen weights in 4 or 8 bits, as bitsandbytes stores them. A weight is widened only for its product."""

import logging
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from sapwood.errors import ConfigError
from sapwood.policy.model.products import add_product, product

BITSANDBYTES = "bitsandbytes"
WIDENED = ("fp8", "mxfp4", "compressed-tensors")
"""Methods whose kernels have no gradient. Transformers can widen their weights as it loads them."""
BYTES_PER_WEIGHT = {4: 4.5 / 8, 8: 1.0}
"""In 4 bits, every 64 weights share a scale in fp32."""
CPU_SLAB = 2**21
"""Weights that are widened at once."""


def saved_quantisation(config: Any) -> dict[str, Any]:
    """The part of a checkpoint's config that says how it is quantised. It is empty if it is not."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return next(filter(None, found), {})


def saved_bits(config: Any) -> int | None:
    """Of a checkpoint that bitsandbytes has quantised."""
    return next((bits for bits in BYTES_PER_WEIGHT if saved_quantisation(config).get(f"load_in_{bits}bit")), None)


def import_bitsandbytes(needed_for: str | None = None) -> None:
    """Call it before PEFT imports that package, which it does wherever it is installed.

    On some CPUs the import would download a kernel from the hub and run it. Sapwood has no use for that kernel.
    """
    if not find_spec(BITSANDBYTES):
        if needed_for:
            raise ConfigError(f"{needed_for} needs bitsandbytes. Run: pip install 'sapwood[quantize]'")
    elif BITSANDBYTES not in sys.modules:
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It warns of the missing kernel.
        modules: dict[str, Any] = sys.modules
        kernels, modules["kernels"] = modules.get("kernels"), None  # None makes an import fail.
        try:
            import_module(BITSANDBYTES)
        finally:
            del modules["kernels"]
            modules.update({"kernels": kernels} if kernels else {})


def layers_to_quantise(network: Any) -> dict[str, nn.Linear]:
    """The language model's linear layers, but for routers, and for those whose weight Mamba reads directly."""
    mixers = [module for module in network.modules() if hasattr(module, "conv1d") and hasattr(module, "D")]
    kept = {layer for mixer in mixers for name, layer in mixer.named_children() if name != "in_proj"}
    language = {*network.get_decoder().modules()} - kept - {network.get_output_embeddings()}
    return {
        name: layer
        for name, layer in network.named_modules()
        if type(layer) is nn.Linear and layer in language and not {"gate", "router"} & {*name.split(".")}
    }


def four_bits(network: Any, dtype: torch.dtype) -> BitsAndBytesConfig:
    """How to load a network of this shape in QLoRA's 4-bit type."""
    if not (chosen := layers_to_quantise(network)):
        raise ConfigError(f"train.quantize: a {type(network).__name__} has no plain linear layers. Remove the key.")
    others = [f"{name}$" for name, layer in network.named_modules() if hasattr(layer, "weight") and name not in chosen]
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=others
    )


def is_quantised(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).__module__.startswith(BITSANDBYTES)


def whole_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """A quantised layer's weight, as that of a plain linear layer."""
    return torch.cat([slab for _, slab in _slabs(layer, dtype)])


def _slabs(layer: Any, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """The weight's rows, widened. On a CPU they come a few at a time, which stay in its cache for their product."""
    from bitsandbytes import functional

    stored, state, width = layer.weight.data, getattr(layer.weight, "quant_state", None), layer.in_features
    block = state.blocksize if state else 1
    height = max(CPU_SLAB // (width * block), 1) * block if stored.is_cpu else layer.out_features
    if state:
        stored, scales = stored.view(torch.uint8).flatten(), state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2).float() + state.offset
    for start in range(0, layer.out_features, height):
        rows = slice(start, stop := min(start + height, layer.out_features))
        if state:
            pairs, blocks = (slice(start * width // size, -(-stop * width // size)) for size in (2, block))
            shape = stop - start, width
            slab = torch.ops.bitsandbytes.dequantize_4bit(
                stored[pairs], scales[blocks], block, state.quant_type, shape, dtype
            )
        else:
            slab = functional.int8_vectorwise_dequant(stored[rows], layer.weight.SCB[rows]).to(dtype)
        yield rows, slab


class QuantisedProduct(torch.autograd.Function):
    """`inputs` times a quantised layer's weight, plus `added`. The weight is widened again to go backward."""

    @staticmethod
    def forward(ctx: Any, layer: Any, inputs: Tensor, added: Tensor | None) -> Tensor:
        ctx.layer = layer
        parts = [
            product(inputs, slab.T, None if added is None else added[:, rows])
            for rows, slab in _slabs(layer, inputs.dtype)
        ]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        _, for_inputs, for_added = ctx.needs_input_grad
        total = grad.new_zeros(len(grad), ctx.layer.in_features) if for_inputs else None
        if total is not None:
            for rows, slab in _slabs(ctx.layer, grad.dtype):
                add_product(total, grad[:, rows], slab)
        return None, total, grad if for_added else None


def quantised_forward(layer: Any, inputs: Tensor) -> Tensor:
    """In place of the layer's own, which on a CPU repacks the weight into a form that has no gradient."""
    outputs = QuantisedProduct.apply(layer, inputs.flatten(0, -2), None).unflatten(0, inputs.shape[:-1])
    return outputs if layer.bias is None else outputs + layer.bias
