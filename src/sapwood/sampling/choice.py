"""Choosing each row's next token from its logits."""

import torch
from torch import Tensor

from sapwood.errors import RunError
from sapwood.sampling.request import Sampling

# Top-p nearly always lies within this many tokens, which saves sorting the vocabulary.
SHORTLIST = 1024


def choose_tokens(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[list[int], list[float]]:
    """Tokens and their logprobs. `uniforms` has a number in [0, 1) for each row."""
    if sampling.temperature not in (0, 1):
        logits = logits.float() / sampling.temperature
    probabilities = logits.softmax(-1, dtype=torch.float32)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    elif sampling.top_k or sampling.top_p < 1:
        kept, candidates = _likeliest(probabilities, sampling)
        tokens = candidates.gather(1, _invert(kept, uniforms))
    else:
        tokens = _invert(probabilities, uniforms)
    logprobs = probabilities.gather(1, tokens).log()
    if not logprobs.isfinite().all():
        raise RunError("The model's logits are not finite. Lower train.learning_rate, or set precision: fp32.")
    return tokens[:, 0].tolist(), logprobs[:, 0].tolist()


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The index at which each row's cumulative share first reaches 1 - its uniform. It never has weight 0."""
    # A GPU adds in parallel, which in fp32 lets the sum rise across a weight of 0.
    cumulative = weights.cumsum(-1, dtype=None if weights.is_cpu else torch.float64)
    thresholds = (1 - uniforms[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds).clamp_(max=weights.shape[1] - 1)


def _likeliest(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Top-k and then top-p of what it leaves, as in transformers."""
    vocabulary = probabilities.shape[1]
    kept, candidates = probabilities.topk(min(sampling.top_k or SHORTLIST, vocabulary))
    if sampling.top_k:
        kept = kept / kept.sum(-1, keepdim=True)
    elif (kept.sum(-1) < sampling.top_p).any():
        kept, candidates = probabilities.topk(vocabulary)
    return kept.masked_fill(kept.cumsum(-1) - kept >= sampling.top_p, 0), candidates
