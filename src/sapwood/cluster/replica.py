"""A worker with the built-in engine and a copy of the weights of its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sapwood.cluster import weights
from sapwood.cluster.mailbox import Mailbox
from sapwood.config.schema import Config
from sapwood.model.codec import Codec
from sapwood.model.loading import load_model, load_trainable_model
from sapwood.sampling.engine import Engine
from sapwood.sampling.local import Compute, LocalSampler


class Replica(Mailbox):
    def __init__(self, config: Config) -> None:
        self.model = load_trainable_model(config)[0] if config.train.lora_rank else load_model(config)
        self.sampler = LocalSampler(Engine(self.model, Codec(config), config.rollout.memory_gb), Compute())
        super().__init__(self.sampler)

    async def take_weights(self, version: int, pieces: Sequence[Any]) -> None:
        async with self.sampler.paused():
            self.model.weights_will_change()
            for piece in pieces:
                await self.sampler.compute(self._copy, await weights.fetch(piece))
            self.sampler.version = version

    def _copy(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.model.network.get_parameter(name).data.copy_(tensor)
