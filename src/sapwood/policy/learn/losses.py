"""Losses: pure functions from some replies of a step to a loss for each of their tokens.

The update weighs and sums them with weights fixed for the whole step, so a loss cannot depend
on which replies happen to be computed together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sapwood.errors import ConfigError, RunError, suggestion
from sapwood.policy.settings import KlEstimator, LossSettings

# A reply's ratio is a product over its tokens, which can overflow. Beyond this it is capped, and has no gradient.
MAX_LOG_RATIO = 10.0


@dataclass(frozen=True)
class Replies:
    """Every tensor is (replies, tokens), with zeros where `mask` is false. Only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    """Under the weights that first trained on the reply."""
    _reference_logprobs: Tensor | None
    advantages: Tensor
    mask: Tensor
    settings: LossSettings
    """In a run, the whole `train` section."""

    @property
    def reference_logprobs(self) -> Tensor:
        """Under the starting model."""
        if self._reference_logprobs is None:
            raise RunError(
                "The loss reads replies.reference_logprobs, but the starting model has not scored these replies. "
                "Set needs_reference = True in a subclass of sapwood.Algorithm or, in a loop of your own, first call "
                'policy.logprobs(samples, "reference").'
            )
        return self._reference_logprobs

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs


LossFunction = Callable[[Replies], Tensor]


@dataclass(frozen=True)
class Loss:
    """A loss function, with what the learner must know about it."""

    of_tokens: LossFunction
    policy_gradient: bool = False
    """Whether a reply whose advantages are all 0 has no gradient, so that it can be skipped."""
    clipped_tokens: Callable[[Replies], Tensor] | None = None
    """Finds the tokens whose loss clipping changed."""
    pairs: bool = False
    """Whether the replies come in pairs, chosen and then rejected, which it must see together."""
    reference: bool = False
    """Whether it reads `reference_logprobs` even without a KL term."""
    setting: str = "loss"
    """Where the user chose it, for error messages."""


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def _token_log_ratio(replies: Replies) -> Tensor:
    return replies.log_ratio


def _mean_log_ratio(replies: Replies) -> Tensor:
    return replies.log_ratio.sum(1, keepdim=True) / replies.mask.sum(1, keepdim=True)


def _summed_log_ratio(replies: Replies) -> Tensor:
    return replies.log_ratio.sum(1, keepdim=True).clamp(max=MAX_LOG_RATIO)


def _clip_range(settings: LossSettings) -> tuple[float, float]:
    return settings.clip_low, settings.clip_high or settings.clip_low


def _cispo_cap(settings: LossSettings) -> float:
    return settings.clip_high or 5.0


def clipped(replies: Replies) -> Tensor:
    """PPO's and GRPO's loss, with a ratio for each token."""
    return clipped_surrogate(_token_log_ratio(replies), replies.advantages, *_clip_range(replies.settings))


def gspo(replies: Replies) -> Tensor:
    """One ratio for each reply: the geometric mean of its tokens'."""
    return clipped_surrogate(_mean_log_ratio(replies), replies.advantages, *_clip_range(replies.settings))


def rloo(replies: Replies) -> Tensor:
    """One ratio for each reply: the product of its tokens'."""
    return clipped_surrogate(_summed_log_ratio(replies), replies.advantages, *_clip_range(replies.settings))


def cispo(replies: Replies) -> Tensor:
    """The ratio is capped and carries no gradient, so every token keeps one."""
    weights = replies.log_ratio.exp().clamp(max=_cispo_cap(replies.settings)).detach()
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


def _clipped_by_surrogate(log_ratio: Callable[[Replies], Tensor], replies: Replies) -> Tensor:
    """The surrogate clips only a ratio that has left the range in the direction that its advantage favours."""
    ratio, (low, high) = log_ratio(replies).exp(), _clip_range(replies.settings)
    return ((ratio < 1 - low) & (replies.advantages < 0)) | ((ratio > 1 + high) & (replies.advantages > 0))


def _clipped_by_cap(replies: Replies) -> Tensor:
    return (replies.log_ratio.exp() > _cispo_cap(replies.settings)) & (replies.advantages != 0)


LOSSES = {
    "clipped": Loss(clipped, True, partial(_clipped_by_surrogate, _token_log_ratio)),
    "gspo": Loss(gspo, True, partial(_clipped_by_surrogate, _mean_log_ratio)),
    "rloo": Loss(rloo, True, partial(_clipped_by_surrogate, _summed_log_ratio)),
    "cispo": Loss(cispo, True, _clipped_by_cap),
    "opmd": Loss(opmd, policy_gradient=True),
    "sft": Loss(sft),
    "dpo": Loss(dpo, pairs=True, reference=True),
}


def as_loss(given: str | LossFunction | Loss) -> Loss:
    """From a built-in's name or a function."""
    if isinstance(given, str):
        if given not in LOSSES:
            raise ConfigError(f"loss: {given!r} is not known. {suggestion(given, LOSSES)}")
        return LOSSES[given]
    if isinstance(given, Loss):
        return given
    if not callable(given):
        raise ConfigError(f"loss: expected a built-in's name or a function, not {given!r:.60}.")
    return Loss(given)
