"""Recurrent PPO: advantages across fragments, and the update that replays them."""

import warnings
from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from sapwood.config.control import ControlConfig
from sapwood.control import nested
from sapwood.control.buffer import prefetched, shuffled
from sapwood.control.fragments import Fragment, FragmentData
from sapwood.control.policy import Policy
from sapwood.errors import RunError
from sapwood.learn.advantages import gae
from sapwood.learn.losses import clipped_surrogate

LEAST_SPREAD = 0.2
"""Of the advantages, as a share of the returns'. On a solved task they are noise, which must not be scaled up."""
Figures = dict[str, Tensor]


class Window(NamedTuple):
    """What the update reads of some steps, shaped [fragments, steps, ...]."""

    observation: dict[str, Any]
    first: Any
    action: Any
    logprob: Any
    reference: Any
    advantage: Any
    value: Any
    """This and `target` are in the units of the value head."""
    target: Any


def estimate_advantages(fragments: Sequence[Fragment], discount: float, gae_lambda: float) -> FragmentData:
    """GAE that runs on through a stream's consecutive fragments, and bootstraps at a gap, an end or a time limit."""
    fragments = sorted(fragments, key=lambda fragment: fragment.index)
    steps = nested.stack([fragment.steps._replace(observation={}) for fragment in fragments])
    joined = [after.index == (one.index.stream, one.index.number + 1) for one, after in pairwise(fragments)]
    gap = ~np.array([*joined, False])
    next_values = np.roll(steps.value, -1)
    next_values[gap, -1] = np.array([fragment.next_value for fragment in fragments])[gap]
    ends = steps.terminated | steps.truncated
    next_values[ends] = steps.final_value[ends]
    ends[gap, -1] = True
    columns = (torch.from_numpy(column.ravel()) for column in (steps.reward, steps.value, next_values, ends))
    advantages = partial(gae, discount=discount, gae_lambda=gae_lambda)(*columns).numpy().reshape(ends.shape)
    return FragmentData(zip((fragment.index for fragment in fragments), advantages))


class Learner:
    def __init__(self, policy: Policy, config: ControlConfig, seed: int) -> None:
        self.policy, self.config, self.seed = policy, config, seed
        self.kl_coef, self.warming_up = config.kl_coef, False
        # The parameters become views of one vector, so that clipping and Adam are one call each, not one a layer.
        parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self.vector = parameters_to_vector(parameters).detach()
        self.gradient = self.vector.grad = torch.zeros_like(self.vector)
        vector_to_parameters(self.vector, parameters)
        for parameter, gradient in zip(parameters, self.gradient.split([one.numel() for one in parameters])):
            parameter.grad = gradient.view_as(parameter)
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        self.optimizer = torch.optim.Adam([self.vector], config.learning_rate, eps=1e-5, fused=True)

    def update(
        self,
        step: int,
        fragments: Sequence[Fragment],
        load: Callable[[Fragment], Fragment],
        prefetch: int = 0,
        helper: Executor | None = None,
    ) -> dict[str, float]:
        config = self.config
        self.kl_coef = config.kl_coef * config.kl_decay ** (step - 1)
        self.warming_up = step <= config.value_warmup_steps
        if step == config.value_warmup_steps + 1:
            self.optimizer.state.clear()  # or the actor's first gradients would miss Adam's bias correction
        learning_rate = config.learning_rate * (1 - (step - 1) / config.steps if config.anneal else 1)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        credit, explained_variance = self._credit(fragments)

        def batch(chosen: list[Fragment]) -> tuple[Any, Window]:
            rows = []
            for index, _, state, steps, _ in map(load, chosen):
                acted = steps.observation, steps.first, steps.action, steps.logprob, steps.reference
                rows.append((state, Window(*acted, *credit[index])))
            return nested.to_torch(nested.stack(rows), self.policy.device)

        random = np.random.default_rng([self.seed, step])
        size = config.batch_size // config.fragment_length
        plan = (chosen for _ in range(config.epochs) for chosen in shuffled(fragments, size, random))
        updates = []
        for state, window in prefetched(batch, plan, prefetch):
            self.gradient.zero_()
            figures = self.backward(state, window, helper)
            norm = self.gradient.norm()
            self.gradient.mul_((config.max_grad_norm / norm).clamp_(max=1))
            self.optimizer.step()
            updates.append(figures | {"grad_norm": norm})
        columns = nested.stack(updates)
        row = {name: column.mean().item() for name, column in columns.items()}
        if not isfinite(row["grad_norm"]):
            raise RunError(f"The gradient is not finite in step {step}. Lower control.learning_rate.")
        row["loss"] = row.pop("actor_loss") + row.pop("critic_loss")
        return row | {
            "logprob_gap": columns["logprob_gap"][0].item(),  # before the weights move
            "explained_variance": explained_variance,
            "learning_rate": learning_rate,
        }

    def _credit(self, fragments: Sequence[Fragment]) -> tuple[FragmentData, float]:
        """Each fragment's advantages, normalised over the whole step, its values and its value targets."""
        policy, config = self.policy, self.config
        advantages = estimate_advantages(fragments, config.discount, config.gae_lambda).batch(fragments, policy.device)
        values = nested.to_torch(nested.stack([fragment.steps.value for fragment in fragments]), policy.device)
        returns, spread = values + advantages, advantages.std(correction=0)
        scale = spread + 1e-8
        if config.normalize_values:
            policy.observe_returns(returns)
            scale = scale.maximum(LEAST_SPREAD * policy.returns.std)
        columns = (advantages - advantages.mean()) / scale, *map(policy.returns.normalize, (values, returns))
        credit = FragmentData(zip((fragment.index for fragment in fragments), zip(*nested.to_numpy(columns))))
        return credit, 1 - (spread / (returns.std(correction=0) + 1e-8)).item() ** 2

    def backward(self, state: Any, window: Window, helper: Executor | None = None) -> Figures:
        """Add a batch's gradient. The `helper` takes the critic, if that has a network of its own."""
        policy = self.policy
        window = window._replace(observation=policy.inputs(window.observation))
        if policy.critic is policy.actor:
            return self._replay(policy.actor, state[0], window, self.actor_loss, self.critic_loss)
        critic = partial(self._replay, policy.critic, state[1], window, self.critic_loss)
        critics_figures = helper.submit(critic).result if helper else critic
        return self._replay(policy.actor, state[0], window, self.actor_loss) | critics_figures()

    def _replay(self, network: nn.Module, state: Any, whole: Window, *losses: Callable[..., Any]) -> Figures:
        """From the stored state, in windows that no gradient crosses. Each counts by its share of the steps."""
        length = whole.first.shape[1]
        context = self.config.context_length or length
        totals: Figures = {}
        for start in range(0, length, context):
            window = nested.slice(whole, start, start + context, 1) if context < length else whole
            features, state = network(window.observation, window.first, nested.detach(state) if start else state)
            terms, figures = zip(*(loss(features, window) for loss in losses))
            share = window.first.shape[1] / length
            torch.autograd.backward(terms, [term.new_full((), share) for term in terms])
            for name, figure in ChainMap(*figures).items():
                totals[name] = figure.detach() if share == 1 else totals.get(name, 0) + share * figure.detach()
        return totals

    def actor_loss(self, features: Tensor, window: Window) -> tuple[Tensor, Figures]:
        config, actions = self.config, self.policy.actions
        odds = actions(features)
        log_ratio = actions.logprob(odds, window.action) - window.logprob
        loss = policy_loss = clipped_surrogate(log_ratio, window.advantage, config.clip, config.clip).mean()
        with torch.set_grad_enabled(config.entropy_coef > 0):
            figures = {"entropy": actions.entropy(odds).mean()}
        if config.entropy_coef:
            loss = loss - config.entropy_coef * figures["entropy"]
        if self.warming_up:
            loss = loss * 0
        if window.reference:
            figures["kl"] = actions.kl(odds, window.reference).mean()
            loss = loss + self.kl_coef * figures["kl"]
        log_ratio = log_ratio.detach()
        figures["clip_share"] = (log_ratio.expm1().abs_() > config.clip).mean(dtype=torch.float32)
        return loss, figures | {"actor_loss": loss, "policy_loss": policy_loss, "logprob_gap": log_ratio.abs().mean()}

    def critic_loss(self, features: Tensor, window: Window) -> tuple[Tensor, Figures]:
        value = self.policy.value(features).squeeze(-1)
        if limit := self.config.value_clip:
            clipped = value.clamp(window.value - limit, window.value + limit)
            value = torch.where((clipped - window.target).abs() > (value - window.target).abs(), clipped, value)
        value_loss = nn.functional.mse_loss(value, window.target) / 2
        loss = self.config.value_coef * value_loss
        return loss, {"critic_loss": loss, "value_loss": value_loss}

    def optimizer_tensors(self) -> dict[str, Tensor]:
        return self.optimizer.state_dict()["state"][0]

    def restore_optimizer(self, tensors: dict[str, Tensor]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": {0: tensors}})
