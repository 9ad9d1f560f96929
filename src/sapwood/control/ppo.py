"""Recurrent PPO: advantages across fragments, and the update that replays them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.config.control import ControlConfig
from sapwood.control import nested
from sapwood.control.buffer import prefetched, shuffled
from sapwood.control.fragments import Fragment, FragmentData, StepRecord
from sapwood.control.policy import Output, Policy
from sapwood.errors import RunError
from sapwood.learn.advantages import gae
from sapwood.learn.losses import clipped_surrogate

FIGURES = ("loss", "policy_loss", "value_loss", "entropy", "kl", "clip_share", "logprob_gap", "grad_norm")


class Batch(NamedTuple):
    """Tensors shaped [fragments, steps, ...], but for `state`."""

    state: Any
    steps: StepRecord
    advantages: Tensor
    targets: Tensor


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
    advantages = gae(*columns, discount, gae_lambda).numpy().reshape(ends.shape)
    return FragmentData(zip((fragment.index for fragment in fragments), advantages))


class Learner:
    def __init__(self, policy: Policy, config: ControlConfig, seed: int) -> None:
        self.policy, self.config, self.seed = policy, config, seed
        self.parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(self.parameters, config.learning_rate, eps=1e-5, fused=True)

    def update(
        self, step: int, fragments: Sequence[Fragment], load: Callable[[Fragment], Fragment], prefetch: int = 0
    ) -> dict[str, float]:
        config, policy = self.config, self.policy
        warming_up = step <= config.value_warmup_steps
        kl_coef = config.kl_coef * config.kl_decay ** (step - 1)
        learning_rate = config.learning_rate * (1 - (step - 1) / config.steps if config.anneal else 1)
        self.optimizer.param_groups[0]["lr"] = learning_rate

        raw = estimate_advantages(fragments, config.discount, config.gae_lambda).batch(fragments)
        returns = raw + nested.to_torch(nested.stack([fragment.steps.value for fragment in fragments]))
        if config.normalize_values:
            policy.observe_returns(returns.to(policy.device))
        advantages = (raw - raw.mean()) / (raw.std(correction=0) + 1e-8)
        targets = policy.returns.normalize(returns.to(policy.device)).cpu()
        credit = FragmentData(zip((one.index for one in fragments), zip(advantages.numpy(), targets.numpy())))

        def batch(chosen: list[Fragment]) -> Batch:
            stacked = nested.stack([(fragment.state, load(fragment).steps) for fragment in chosen])
            return Batch(*nested.to_torch(stacked, policy.device), *credit.batch(chosen, policy.device))

        random = np.random.default_rng([self.seed, step])
        size = config.batch_size // config.fragment_length
        plan = (chosen for _ in range(config.epochs) for chosen in shuffled(fragments, size, random))
        figures = []
        for one in prefetched(batch, plan, prefetch):
            self.optimizer.zero_grad()
            losses = self.backward(one, kl_coef, warming_up)
            norm = nn.utils.clip_grad_norm_(self.parameters, config.max_grad_norm, foreach=True)
            self.optimizer.step()
            figures.append(torch.cat([losses, norm[None]]))
        row = dict(zip(FIGURES, torch.stack(figures).mean(0).tolist()))
        if not isfinite(row["grad_norm"]):
            raise RunError(
                f"The gradient is not finite in step {step}. Lower control.learning_rate, or scale the rewards."
            )
        return row | {
            "logprob_gap": figures[0][FIGURES.index("logprob_gap")].item(),  # before the weights move
            "explained_variance": 1 - (raw.var(correction=0) / (returns.var(correction=0) + 1e-12)).item(),
            "learning_rate": learning_rate,
        }

    def backward(self, batch: Batch, kl_coef: float, warming_up: bool) -> Tensor:
        """Replay the fragments from their stored states, in windows that no gradient crosses."""
        length = self.config.fragment_length
        context = self.config.context_length or length
        state, figures = batch.state, []
        for start in range(0, length, context):
            steps, advantages, targets = (
                nested.slice(batch[1:], start, start + context, 1) if context < length else batch[1:]
            )
            output = self.policy(steps.observation, steps.first, state)
            loss, *others = self.losses(output, steps, advantages, targets, kl_coef, warming_up)
            share = advantages.shape[1] / length
            (loss * share).backward()
            state = nested.detach(output.state)
            with torch.no_grad():
                figures.append(torch.stack([loss, *others]) * share)
        return torch.stack(figures).sum(0)

    def losses(
        self, output: Output, steps: StepRecord, advantages: Tensor, targets: Tensor, kl_coef: float, warming_up: bool
    ) -> tuple[Tensor, ...]:
        config, actions = self.config, self.policy.actions
        log_ratio = actions.logprob(output.odds, steps.action) - steps.logprob
        policy_loss = clipped_surrogate(log_ratio, advantages, config.clip, config.clip).mean()
        errors = (output.value - targets).square()
        if config.value_clip:
            before = self.policy.returns.normalize(steps.value)
            clipped = before + (output.value - before).clamp(-config.value_clip, config.value_clip)
            errors = errors.maximum((clipped - targets).square())
        value_loss = errors.mean() / 2
        with torch.set_grad_enabled(config.entropy_coef > 0):
            entropy = actions.entropy(output.odds).mean()
        kl = actions.kl(output.odds, steps.reference).mean() if steps.reference else torch.zeros_like(entropy)
        loss = config.value_coef * value_loss + kl_coef * kl
        if not warming_up:
            loss = loss + policy_loss - config.entropy_coef * entropy
        with torch.no_grad():
            clip_share = (log_ratio.expm1().abs() > config.clip).float().mean()
            return loss, policy_loss, value_loss, entropy, kl, clip_share, log_ratio.abs().mean()

    def optimizer_tensors(self) -> dict[str, Tensor]:
        state = self.optimizer.state_dict()["state"]
        return {f"{index}.{name}": tensor for index, moments in state.items() for name, tensor in moments.items()}

    def restore_optimizer(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            index, name = key.split(".")
            state.setdefault(int(index), {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
