"""Reading a model from the hub or a folder, as its own class."""

from collections.abc import Mapping
from copy import copy, deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from sapwood.errors import ConfigError
from sapwood.policy.model.hardware import choose_device, choose_dtype
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.model.lora import keep_peft_wrapper, merge_adapter
from sapwood.policy.model.lora_setup import add_adapter, check_same_adapter, is_untrained, load_adapter
from sapwood.policy.model.quantised import WIDENED, four_bits, import_bitsandbytes, saved_bits, saved_quantisation
from sapwood.policy.model.rounding import master_weight
from sapwood.policy.model.towers import adapter_for, auto_class, tower_parameters, trained_entries
from sapwood.policy.model.vision import Vision
from sapwood.policy.model_files import Repository, model_files
from sapwood.policy.rendering.renderer import Renderer
from sapwood.policy.settings import PolicySettings
from sapwood.support.tuning import keeping_no_freed_memory

CPU = torch.device("cpu")
TRAINED_IN_FP32 = "sapwood_trained_in_fp32"
"""The key in an export's config.json which says that rounding its weights to bf16 would change the model."""


class ModelSource:
    """The model that `settings` start from. Its files are looked up once, here."""

    def __init__(self, settings: PolicySettings) -> None:
        self.settings, self.files = settings, model_files(settings)
        self.config = self.files.base.load(AutoConfig, trust_remote_code=settings.trust_remote_code)

    def with_settings(self, **changes: Any) -> Self:
        """The same files, to be trained in another way."""
        changed = copy(self)
        changed.settings = self.settings.model_copy(update=changes)
        return changed

    @property
    def has_adapter(self) -> bool:
        return bool(self.files.adapter or self.settings.lora_rank)

    @property
    def has_trained_adapter(self) -> bool:
        return bool(self.files.adapter and not is_untrained(self.files.adapter))

    @property
    def is_sharded(self) -> bool:
        return bool(self.settings.cluster and self.settings.cluster.strategy == "fsdp")

    @property
    def is_own_reference(self) -> bool:
        """Whether the starting model is the learner's base, with no adapter or with a copy of the starting one."""
        return self.has_adapter and not (self.is_sharded and self.has_trained_adapter)

    @property
    def bits(self) -> int | None:
        """Of a weight in its linear layers, if bitsandbytes holds them."""
        return saved_bits(self.config) or (4 if self.settings.quantize else None)

    @property
    def weight_files(self) -> list[Path]:
        base = self.files.base
        return base.find(*base.weight_names(getattr(self.config, "transformers_weights", None)))

    @cached_property
    def skeleton(self) -> Any:
        """The plain network, with the shapes of its weights and no memory for them."""
        with self.files.base.reading(), torch.device("meta"):
            return auto_class(self.config).from_config(
                deepcopy(self.config), trust_remote_code=self.settings.trust_remote_code
            )

    def check_trainable(self) -> None:
        settings, method = self.settings, saved_quantisation(self.config).get("quant_method")
        if method and method not in WIDENED and not saved_bits(self.config):
            raise ConfigError(
                f"model: {settings.model} is quantised with {method}, which cannot be trained. "
                "Use the model that it was made from, with train.lora_rank and train.quantize: 4bit."
            )
        if settings.quantize and method and not saved_bits(self.config):
            raise ConfigError(f"train.quantize: {settings.model} is quantised in another way. Remove the key.")
        key = "train.quantize" if settings.quantize else "model"
        if self.bits and not self.has_adapter:
            raise ConfigError(f"{key}: quantised weights are frozen. Set train.lora_rank to train an adapter on them.")
        if self.bits and self.is_sharded:
            raise ConfigError(f"{key}: quantised weights cannot be sharded. Set cluster.strategy: ddp.")

    def base_network(self, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        """Without any adapter. It is on the CPU, unless it is quantised, which happens on `device`."""
        settings, saved = self.settings, saved_quantisation(self.config)
        options: dict[str, Any] = {}
        if self.bits:
            import_bitsandbytes("train.quantize" if settings.quantize else f"model: {settings.model}")
            options["device_map"] = {"": device}
        if settings.quantize and not saved:
            options["quantization_config"] = four_bits(self.skeleton, dtype)
        elif saved.get("quant_method") in WIDENED:
            options["config"] = config = deepcopy(self.config)
            saved_quantisation(config)["dequantize"] = True
        network = _load_network(self.files.base, dtype, settings.trust_remote_code, **options)
        if "quantization_config" in options:  # The few weights that are left would keep the whole file mapped.
            for parameter in filter(torch.is_floating_point, network.parameters()):
                parameter.data = parameter.data.clone()
        if saved:  # The export is not quantised, so it takes its family's usual names and shapes.
            vars(network).pop("_weight_conversions", None)
        return network

    def network(
        self, dtype: torch.dtype, trained: Mapping[str, Tensor] | None = None, device: torch.device = CPU
    ) -> Any:
        """With any adapter, and with the weights that a run in `dtype` starts from or else the `trained` ones."""
        settings, network = self.settings, self.base_network(dtype, device)
        if settings.precision == "auto" and dtype == torch.float32 and self.config.dtype == torch.bfloat16:
            _dither(network)
        if self.has_adapter:
            import_bitsandbytes()
        if self.files.adapter:
            with adapter_for(network, self.files.adapter) as folder:
                keep_peft_wrapper(network, load_adapter(network, folder))
            check_same_adapter(self.files.adapter, settings)
        elif settings.lora_rank:
            keep_peft_wrapper(network, add_adapter(network, settings))
        for name, parameter in network.named_parameters():
            if ".lora_" in name:  # On a quantised layer, PEFT cannot tell the type.
                parameter.data = parameter.data.to(dtype)
        if not settings.train_vision:
            for parameter in tower_parameters(network).values():
                parameter.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in network.parameters()) and settings.lora_targets:
            raise ConfigError("train.lora_targets: these are all in a frozen tower. Set train.train_vision: true.")
        if trained is None:
            return network
        trained = trained_entries(network, trained)
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                if name not in trained or trained[name].shape != parameter.shape:
                    raise ConfigError(
                        f"model: the checkpoint does not fit {settings.model}, for example in {name}. "
                        "Use the model and the train.lora_rank that the run was started with."
                    )
                parameter.data = trained[name].detach().to(parameter)
        return network

    def model(self, frozen: bool = False) -> LanguageModel:
        """On its device, in the precision that it computes in. An adapter stays unmerged."""
        device = choose_device(self.settings.device)
        network = self.network(choose_dtype(self.settings.precision, device), device=device)
        return _on_device(network.requires_grad_(False) if frozen else network, device, self.settings)


def load_model(settings: PolicySettings, checkpoint: Path | None = None) -> LanguageModel:
    """A frozen model to evaluate or serve. With a checkpoint or an adapter, it is what a run would export."""
    device, source = choose_device(settings.device), ModelSource(settings)
    dtype, saved = choose_dtype(settings.precision, device), source.config
    if checkpoint or source.files.adapter:
        network = source.network(dtype, load_file(checkpoint / "weights.safetensors") if checkpoint else None, device)
        if not source.bits:
            merge_adapter(network)
    else:
        if settings.precision == "auto" and getattr(saved, TRAINED_IN_FP32, False) and saved.dtype == torch.float32:
            dtype = torch.float32  # In bf16 it would not be the model that its run measured.
        network = source.base_network(dtype, device)
    return _on_device(network.requires_grad_(False), device, settings)


def load_exported(folder: Path, trust_remote_code: bool = False) -> Any:
    """An export as a plain model of transformers, on the CPU and in the precision that it was trained in."""
    return _load_network(Repository(str(folder)), "auto", trust_remote_code)


def teacher_settings(settings: PolicySettings) -> PolicySettings:
    """The teacher computes where and how the policy does."""
    shared = {name: getattr(settings, name) for name in ("device", "precision", "trust_remote_code", "image_options")}
    return PolicySettings(model=settings.teacher, **shared)


def check_teacher(settings: PolicySettings, renderer: Renderer) -> None:
    """The teacher scores the policy's token ids, so each must mean the same to both."""
    if settings.teacher is None:
        return
    try:
        teacher = Renderer(teacher_settings(settings))
    except ConfigError as error:
        raise ConfigError(f"train.teacher: {str(error).removeprefix('model: ')}") from error
    if strangers := sorted(renderer.tokenizer.get_vocab().items() - teacher.tokenizer.get_vocab().items()):
        raise ConfigError(
            f"train.teacher: {settings.teacher} has other tokens than {settings.model}, such as {strangers[0][0]!r}. "
            "Use a teacher of the same family."
        )
    renderer.context_length = min(renderer.context_length, teacher.context_length)


@keeping_no_freed_memory()
def _load_network(repository: Repository, dtype: torch.dtype | str, trust_remote_code: bool, **options: Any) -> Any:
    """Only safetensors are read, because a pickle can run code."""
    config = repository.load(AutoConfig, trust_remote_code=trust_remote_code)
    # An index or a config can name a pickle despite `use_safetensors`.
    for named in {getattr(part, "transformers_weights", None) for part in (config, config.get_text_config())}:
        repository.weight_names(named)
    network, found = repository.load(
        auto_class(config),
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        adapter_kwargs={"subfolder": "none"},  # Otherwise transformers loads an adapter that lies beside the weights.
        **options,
    )
    if missing := sorted(found["missing_keys"]):
        raise ConfigError(
            f"model: {repository.name} lacks {len(missing)} of the weights of a {type(network).__name__}, such as "
            f"{missing[0]}, which would be random. Use a whole checkpoint of a language model."
        )
    network.unread_keys = sorted(found["unexpected_keys"])  # For the export, which keeps them.
    if getattr(network.config.get_text_config(), "attn_logit_softcapping", None):
        network.set_attn_implementation("eager")  # The default kernel has no soft cap.
    return network


@keeping_no_freed_memory()
def _dither(network: Any) -> None:
    """A bf16 model that is trained in fp32 only because this hardware lacks bf16 will be cast back for serving.

    So its weights start dithered, as master weights do, and that cast keeps what the run learned.
    """
    for parameter in network.parameters():
        # Some may be quantised, or saved in fp32.
        if parameter.dtype == torch.float32 and (narrow := parameter.data.bfloat16()).float().equal(parameter.data):
            parameter.data = master_weight(narrow)


def _on_device(network: Any, device: torch.device, settings: PolicySettings) -> LanguageModel:
    model = LanguageModel(network.to(device))
    model.vision = Vision(network, settings)
    return model
