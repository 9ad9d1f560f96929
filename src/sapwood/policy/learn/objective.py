"""The loss of one batch: the algorithm's own, with importance weights, the KL term, entropy and the value loss."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from sapwood.errors import RunError
from sapwood.policy.learn.advantages import gae
from sapwood.policy.learn.balance import balance_loss
from sapwood.policy.learn.losses import Loss, Replies, kl_divergence, pair_margins
from sapwood.policy.learn.walk import LOGPROB, VALUE
from sapwood.policy.sample import Sample
from sapwood.policy.settings import LossSettings

MAX_IMPORTANCE_WEIGHT = 2.0


class Anchor(NamedTuple):
    """What the learner made of a sample when it first trained on it. Later updates measure clipping from here."""

    logprobs: list[float]
    values: list[float]
    own_version: int | None
    """Tokens of this version were sampled by those very weights, and need no importance correction."""


@dataclass(eq=False)
class Example:
    """A sample with all that its loss needs. The lists have an entry for each of its tokens."""

    sample: Sample
    advantages: list[float] | None = None
    """None leaves them to the value head."""
    weight: float = 1.0
    """The factor of each token's loss in the loss of the batch."""
    reference_logprobs: Sequence[float] | None = None
    anchor: Anchor | None = None


@dataclass
class LossReport:
    """What a learner reports of its examples."""

    sums: Counter[str] = field(default_factory=Counter)
    """Metrics summed over tokens, with the counts to divide them by."""
    anchors: list[Anchor] = field(default_factory=list)


class _Constants(NamedTuple):
    """The parts of the loss that have no gradient, for each token."""

    old_logprobs: Tensor
    reference_logprobs: Tensor
    advantages: Tensor
    importance: Tensor
    value_targets: Tensor


@dataclass(frozen=True)
class Objective:
    """All that a learner minimises, as a function of the scores that a tree walk gives."""

    loss: Loss
    settings: LossSettings
    trains_values: bool = False
    own_version: int | None = None
    """The version of the learner's weights, or None if the sampler's arithmetic is not the learner's."""
    balance_weights: tuple[float, ...] = ()
    """For the balance loss, what each expert's summed probability counts for. Empty until the batch is counted."""

    def ignores(self, advantages: Sequence[float] | None) -> bool:
        """Whether a sample with these advantages adds nothing to the gradient."""
        settings = self.settings
        has_other_terms = settings.kl_coef or settings.entropy_coef or settings.balance_coef or self.trains_values
        return self.loss.policy_gradient and not (has_other_terms or advantages is None or any(advantages))

    def anchor(self, scores: Tensor) -> Anchor:
        return Anchor(scores[:, LOGPROB].tolist(), scores[:, VALUE].tolist(), self.own_version)

    def __call__(self, examples: Sequence[Example], scores: Sequence[Tensor], sums: Counter[str]) -> Tensor:
        """These examples' share of the batch's loss. `scores` has each one's rows of the walk's table."""
        settings = self.settings
        columns = zip(*(self._constants(example, own, sums) for example, own in zip(examples, scores)))
        fixed = _Constants(*(pad_sequence(list(column), batch_first=True) for column in columns))
        logprobs, entropies, values = pad_sequence(list(scores), batch_first=True).unbind(-1)
        mask = pad_sequence([torch.ones(len(own), dtype=torch.bool, device=own.device) for own in scores], True)
        scored = all(example.reference_logprobs is not None for example in examples)
        reference = fixed.reference_logprobs if scored else None
        replies = Replies(logprobs, fixed.old_logprobs, reference, fixed.advantages, mask, settings)

        losses = self.loss.of_tokens(replies)
        if not isinstance(losses, Tensor) or losses.shape not in (mask.shape, (len(mask), 1)):
            found = f"one of shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"{losses!r:.40}"
            raise RunError(
                f"{self.loss.setting} must give a loss for each token, as a tensor of shape {tuple(mask.shape)} "
                f"(replies, tokens), not {found}."
            )
        kl = kl_divergence(logprobs, fixed.reference_logprobs, settings.kl_estimator)
        if settings.kl_coef:
            # With the ratio, k1 and k3 have the gradient of the divergence over sampled tokens. k2 has it without.
            sampled = mask.new_tensor([[bool(example.sample.versions)] for example in examples])
            corrected = sampled & (settings.kl_estimator in ("k1", "k3"))
            losses = losses + settings.kl_coef * kl * (replies.log_ratio * corrected).exp()
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * entropies
        losses = losses * fixed.importance
        if self.trains_values:
            losses = losses + settings.value_coef * (value_losses := (values - fixed.value_targets).square() / 2)
            _count(sums, mask, value_loss=value_losses)

        shares = losses.masked_fill(~mask, 0).sum(1) * logprobs.new_tensor([example.weight for example in examples])
        loss = shares.sum()
        if loss.requires_grad and not math.isfinite(loss.item()):
            worst = int(shares.detach().abs().nan_to_num(math.inf).argmax())
            raise RunError(
                f"{examples[worst].sample.origin or 'samples'}: the loss of a reply to this row is "
                f"{shares[worst].item()}, so it was not trained on. Look for a fault in "
                f"{self.loss.setting}, or lower the learning rate."
            )
        sums.update({"loss": loss.item()})
        _count(sums, mask, tokens=mask, kl=kl, entropy=entropies)
        if self.loss.clipped_tokens:
            _count(sums, mask, clip_share=self.loss.clipped_tokens(replies))
        if self.loss.pairs:
            every = torch.ones_like(margins := pair_margins(replies), dtype=torch.bool)
            _count(sums, every, pairs=every, pair_margin=margins, pair_accuracy=margins > 0)
        return loss

    def metrics(self, sums: Counter[str]) -> dict[str, float | None]:
        """A mean over no tokens is None, and a metric that this objective does not have is left out."""
        counts = {"kl": "tokens", "entropy": "tokens", "logprob_gap": "sampled"}
        counts |= {"clip_share": "tokens"} if self.loss.clipped_tokens else {}
        counts |= {"value_loss": "tokens"} if self.trains_values else {}
        counts |= {"pair_accuracy": "pairs", "pair_margin": "pairs"} if self.loss.pairs else {}
        balance = balance_loss(sums)
        return {
            "loss": sums["loss"] + self.settings.balance_coef * balance,
            **({"balance_loss": balance} if self.settings.balance_coef else {}),
            **{name: sums[name] / sums[count] if sums[count] else None for name, count in counts.items()},
            "trained_tokens": int(sums["tokens"]),
            "flat_tokens": sums["flat_tokens"],
            "tree_tokens": sums["tree_tokens"],
        }

    def _constants(self, example: Example, scores: Tensor, sums: Counter[str]) -> _Constants:
        sample, anchor, tensor = example.sample, example.anchor, scores.new_tensor
        assert anchor
        old, values = tensor(anchor.logprobs), tensor(anchor.values)
        estimates, importance = torch.zeros_like(old), torch.ones_like(old)
        if self.trains_values:
            rewards = pad(tensor([sample.reward]), (len(old) - 1, 0))
            next_values, ends = pad(values[1:], (0, 1)), torch.zeros_like(old, dtype=torch.bool)
            estimates = gae(rewards, values, next_values, ends, self.settings.discount, self.settings.gae_lambda)
        if sample.versions:
            gap = old - tensor(sample.logprobs)
            own = torch.tensor([version == anchor.own_version for version in sample.versions], device=old.device)
            importance = gap.exp().clamp(max=MAX_IMPORTANCE_WEIGHT).masked_fill(own, 1.0)
            sums.update({"logprob_gap": float(gap.abs().sum()), "sampled": len(gap)})
        reference = old if example.reference_logprobs is None else tensor(example.reference_logprobs)
        advantages = estimates if example.advantages is None else tensor(example.advantages)
        return _Constants(old, reference, advantages, importance, estimates + values)


def _count(sums: Counter[str], mask: Tensor, **metrics: Tensor) -> None:
    sums.update({name: float(values.detach().expand_as(mask)[mask].sum()) for name, values in metrics.items()})
