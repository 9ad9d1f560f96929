"""A worker with the built-in engine and a copy of the weights of its own."""

from collections.abc import Sequence
from typing import Any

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
            await self.sampler.compute(self._copy, pieces)
            self.sampler.version = version

    def _copy(self, pieces: Sequence[Any]) -> None:
        self.model.weights_will_change()
        parameters = dict(self.model.network.named_parameters())
        for name, tensor in weights.fetch(pieces):
            parameters[name].data.copy_(tensor)
