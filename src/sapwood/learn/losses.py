"""Losses: pure functions from some replies of a step to a loss for each of their tokens.

The update weighs and sums them with weights fixed for the whole step, so a loss cannot depend
on which replies happen to be computed together.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sapwood.config.training import KlEstimator, TrainConfig


@dataclass(frozen=True)
class Replies:
    """Every tensor is (replies, tokens), with zeros where `mask` is false. Only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    """Under the weights at the start of the step."""
    reference_logprobs: Tensor
    """Under the starting model where the algorithm or a KL term needs them, and else `old_logprobs`."""
    advantages: Tensor
    mask: Tensor
    settings: TrainConfig

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs


Loss = Callable[[Replies], Tensor]


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def _clipped(log_ratio: Tensor, replies: Replies) -> Tensor:
    settings = replies.settings
    return clipped_surrogate(log_ratio, replies.advantages, settings.clip_low, settings.clip_high or settings.clip_low)


def clipped(replies: Replies) -> Tensor:
    """PPO's and GRPO's loss, with a ratio for each token."""
    return _clipped(replies.log_ratio, replies)


def gspo(replies: Replies) -> Tensor:
    """One ratio for each reply: the geometric mean of its tokens'."""
    return _clipped(replies.log_ratio.sum(1, keepdim=True) / replies.mask.sum(1, keepdim=True), replies)


def rloo(replies: Replies) -> Tensor:
    """One ratio for each reply: the product of its tokens'."""
    return _clipped(replies.log_ratio.sum(1, keepdim=True), replies)


def cispo(replies: Replies) -> Tensor:
    """The ratio is capped and carries no gradient, so every token keeps one."""
    weights = replies.log_ratio.exp().clamp(max=replies.settings.clip_high or 5.0).detach()
    return -weights * replies.advantages * replies.logprobs


def opmd(replies: Replies) -> Tensor:
    return -replies.advantages * replies.logprobs / (1 + replies.settings.opmd_tau)


def sft(replies: Replies) -> Tensor:
    return -replies.logprobs


def pair_margins(replies: Replies) -> Tensor:
    """Rows come in pairs, chosen then rejected. How much more the chosen one has gained on the reference."""
    chosen, rejected = (replies.logprobs - replies.reference_logprobs).sum(1).view(-1, 2).unbind(1)
    return replies.settings.dpo_beta * (chosen - rejected)


def dpo(replies: Replies) -> Tensor:
    """Every token carries its pair's loss."""
    return -logsigmoid(pair_margins(replies)).repeat_interleave(2)[:, None].expand_as(replies.logprobs)


def kl_divergence(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    gap = logprobs - reference_logprobs
    match estimator:
        case "k1":
            return gap
        case "k2":
            return gap.square() / 2
        case "k3":
            return torch.expm1(-gap) + gap
        case "abs":
            return gap.abs()


LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (clipped, gspo, rloo, cispo, opmd, sft, dpo)}
