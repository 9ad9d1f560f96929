"""Logprobs under the starting model, for the KL term and for DPO."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from sapwood.config.schema import Config
from sapwood.learn.samples import Sample
from sapwood.learn.walk import LOGPROB, TreeWalk
from sapwood.model.language_model import LanguageModel
from sapwood.model.loading import load_model


class Reference:
    def __init__(
        self,
        config: Config,
        policy: LanguageModel,
        load: Callable[[Config], LanguageModel] = load_model,
        walk_type: type[TreeWalk] = TreeWalk,
    ) -> None:
        self._walk_type = walk_type
        self._adapters = [layer for layer in policy.network.modules() if hasattr(layer, "lora_A")]
        self._model = policy if self._adapters else load(config)
        # A dataset's replies come round again in every epoch. Sampled ones do not.
        self._remember = config.train.offline
        self._known: dict[int, Tensor] = {}

    def logprobs(self, samples: Sequence[Sample], budget: int, temperature: float) -> list[Tensor]:
        keys = [hash(tuple((path.tokens, tuple(path.trained)) for path in sample.paths)) for sample in samples]
        known = self._known if self._remember else {}
        if missing := {key: sample.paths for key, sample in zip(keys, samples) if key not in known}:
            walk = self._walk_type(self._model, list(missing.values()), budget, temperature)
            with self._without_adapters():
                scores = walk.score()
            known.update((key, scores[rows, LOGPROB]) for key, rows in zip(missing, walk.rows))
        return [known[key] for key in keys]

    @contextmanager
    def _without_adapters(self) -> Iterator[None]:
        for layer in self._adapters:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self._adapters:
                layer.enable_adapters(True)
