"""The learner: a model with its optimiser, and the frozen models that it is compared with."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from threading import Event
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from sapwood.policy.learn.balance import Balance
from sapwood.policy.learn.objective import Example, LossReport, Objective
from sapwood.policy.learn.optimiser import VALUE_HEAD, Optimiser, State, read_state, state_bytes, write_state
from sapwood.policy.learn.walk import LOGPROB, TreeWalk
from sapwood.policy.model.hardware import free_bytes
from sapwood.policy.model.language_model import LanguageModel
from sapwood.policy.model.loading import ModelSource, teacher_settings
from sapwood.policy.model.towers import trained_entries
from sapwood.policy.planning import activation_bytes, checked_plan, micro_batch_tokens, tokens_that_fit
from sapwood.policy.sample import Sample
from sapwood.policy.settings import PolicySettings
from sapwood.support.tuning import CreepGuard

Scorer = Literal["policy", "reference", "teacher"]
"""The model being trained, the one that it started as, or the one that it learns from."""


class Description(NamedTuple):
    """What a learner reports of its model."""

    trained_parameters: int
    parameters: int
    flat_reason: str | None
    """Why the model takes flat rows and not a tree, if it does."""


class Learner:
    """The blocking side of a policy: it scores samples, gathers their gradient and applies it."""

    def __init__(self, source: ModelSource, load_model: Callable[..., LanguageModel] = ModelSource.model) -> None:
        settings, model = source.settings, load_model(source)
        self.source, self.settings, self.model, self._load_model = source, settings, model, load_model
        parameters = dict(model.network.named_parameters())
        self.value_head = None
        if settings.value_head:
            width = model.network.get_output_embeddings().weight.shape[1]
            self.value_head = torch.nn.Linear(width, 1, device=model.device)
            for name, parameter in self.value_head.named_parameters():
                parameters[VALUE_HEAD + name] = torch.nn.init.zeros_(parameter)
        trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        count = sum(parameter.numel() for parameter in trained.values())
        in_value_head = sum(one.numel() for name, one in trained.items() if name.startswith(VALUE_HEAD))
        self.description = Description(count, model.network.num_parameters() + in_value_head, model.flat_reason)
        self.optimiser = Optimiser(trained, settings)
        self._scorers: dict[Scorer, LanguageModel] = {"policy": model}
        self._as_it_started = model.adapters.disabled
        if source.is_own_reference:
            self._scorers["reference"] = model
            if source.has_trained_adapter:
                self._as_it_started = partial(model.adapters.replaced, model.adapters.copy_weights())
        if settings.reference:
            self.scorer("reference")
        if settings.teacher:
            self.scorer("teacher")
        to_come = sum(one.numel() * (one.itemsize + state_bytes(one.dtype)) for one in self.optimiser.weights.values())
        spare, per_token = free_bytes(model.device) - to_come, activation_bytes(model.config, model.dtype)
        self.budget = settings.tokens_per_pass or micro_batch_tokens(spare, per_token, model.device, model.dtype)
        self.room = 0 if settings.tokens_per_pass else tokens_that_fit(spare, per_token)
        self._creep = CreepGuard()

    @classmethod
    def load(cls, settings: PolicySettings) -> Self:
        """On the weights that `settings.model` starts with. A model that cannot fit is refused."""
        source = ModelSource(settings)
        if settings.role != "sample":
            checked_plan(source)
        return cls(source)

    def scorer(self, name: Scorer) -> LanguageModel:
        """A frozen model is loaded when it is first asked for."""
        if name not in self._scorers:
            source = ModelSource(teacher_settings(self.settings)) if name == "teacher" else self.source
            self._scorers[name] = self._load_model(source, frozen=True)
        return self._scorers[name]

    def logprobs(self, samples: Sequence[Sample], scorer: Scorer) -> list[list[float]]:
        """The logprob of each trained token, with no gradient."""
        model = self.scorer(scorer)
        # Another model, or this one after an update, would choose other experts than the sampler did.
        paths = [[path._replace(routes={}) for path in sample.paths] for sample in samples]
        walk = TreeWalk(model, paths, self.budget, [one.temperature for one in samples])
        with self._as_it_started() if scorer == "reference" and model is self.model else nullcontext():
            scores = walk.score()
        return [scores[rows, LOGPROB].tolist() for rows in walk.rows]

    def forward(
        self, examples: Sequence[Example], objective: Objective, backward: bool, abandoned: Event | None = None
    ) -> LossReport:
        """Add the gradient of the examples' loss to the optimiser's. It stops early once `abandoned` is set.

        Without `backward`, it only measures the loss, on the model as that would be exported.
        """
        if not backward:
            with torch.no_grad(), self.model.adapters.merged():
                return self._walk(examples, objective, abandoned)
        self.model.weights_will_change()  # The sampler's copies of the weights make room for activations.
        self.optimiser.allocate()
        return self._walk(examples, objective, abandoned)

    def clear_gradient(self) -> None:
        self.optimiser.clear_gradient()

    def optim_step(self, learning_rate: float, value_learning_rate: float, grad_norm: float | None = None) -> float:
        """Returns the gradient's norm. Give it where this learner holds only a part of the gradient."""
        self.model.weights_will_change()
        grad_norm = self.optimiser.step(learning_rate, value_learning_rate, grad_norm)
        self._creep.check()
        if self.model.device.type == "cuda":  # Or else whatever comes next would be charged for the update.
            torch.cuda.current_stream(self.model.device).synchronize()
        return grad_norm

    def save(self, folder: Path) -> None:
        write_state(self.optimiser.state(), folder)

    def load_checkpoint(self, folder: Path, weights_only: bool = False) -> None:
        self.restore(*self.read_checkpoint(folder, weights_only))

    def read_checkpoint(self, folder: Path, weights_only: bool) -> State:
        weights, moments = (trained_entries(self.model.network, part) for part in read_state(folder, weights_only))
        return weights, moments

    def restore(self, weights: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        self.model.weights_will_change()
        self.optimiser.restore(weights, moments)

    def _walk(self, examples: Sequence[Example], objective: Objective, abandoned: Event | None) -> LossReport:
        size = 2 if objective.loss.pairs else 1
        units = [examples[start : start + size] for start in range(0, len(examples), size)]
        paths = [[path for example in unit for path in example.sample.paths] for unit in units]
        temperatures = [unit[0].sample.temperature for unit in units]
        coef = objective.settings.balance_coef
        balance = Balance(self.model, coef, objective.balance_weights) if coef else None
        walk = TreeWalk(self.model, paths, self.budget, temperatures, self.value_head, self.room, balance)
        sums = Counter(tree_tokens=walk.tokens, flat_tokens=sum(path.trained[-1] for unit in paths for path in unit))
        for ready in walk.run(after_backward=self.optimiser.count_micro_batch):
            if abandoned and abandoned.is_set():
                break
            members = [example for index in ready for example in units[index]]
            table = walk.scores[[row for index in ready for row in walk.rows[index]]]
            scores = table.split([example.sample.length for example in members])
            for example, own in zip(members, scores):
                example.anchor = example.anchor or objective.anchor(own)
            if (loss := objective(members, scores, sums)).requires_grad:
                loss.backward()
        sums.update(balance.sums if balance else {})
        return LossReport(sums, [example.anchor for example in examples if example.anchor])
