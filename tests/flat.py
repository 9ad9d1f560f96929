"""The plain twins of the fast paths: one row at a time through unmodified transformers."""

import torch


def scores(network, tokens, trained, temperature=1.0):
    """The logprob of each trained token, and the entropy where it was drawn."""
    ids, trained = (torch.tensor(list(part), device=network.device) for part in (tokens, trained))
    logprobs = (network(ids[None], use_cache=False).logits[0, trained - 1].float() / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[trained, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def gradient(network):
    """Every parameter's gradient as one vector, which is then cleared."""
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in network.parameters() if p.requires_grad]
    network.zero_grad()
    return torch.cat([part.flatten() for part in parts])


def relative_error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())
