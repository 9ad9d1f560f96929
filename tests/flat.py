"""The plain twins of the fast paths: one row at a time through unmodified transformers."""

import torch


def scores(network, tokens, trained, temperature=1.0):
    """The logprob of each trained token, and the entropy where it was drawn."""
    ids, trained = (torch.tensor(list(part), device=network.device) for part in (tokens, trained))
    logprobs = (network(ids[None], use_cache=False).logits[0, trained - 1].float() / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[trained, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def listed_blocks(counts, indices):
    """A table of FlexAttention's block mask, as a matrix with a truth value for each block."""
    listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)


def block_attention(query, keys, values, sight, tables, softcap):
    """What the fused kernel does: it skips blocks that are not listed, and masks only the partial ones."""
    queries, key_rows = torch.arange(query.shape[2])[:, None], torch.arange(keys.shape[2])
    partial, whole = (listed_blocks(*pair)[queries // 128, key_rows // 128] for pair in (tables[:2], tables[2:4]))
    keys, values = (part.repeat_interleave(query.shape[1] // part.shape[1], 1).float() for part in (keys, values))
    logits = query.float() @ keys.mT
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    visible = whole | (partial & sight.sees(queries, key_rows))
    return (logits.masked_fill(~visible, -torch.inf).softmax(-1) @ values).to(query.dtype)


def gradient(network):
    """Every parameter's gradient as one vector, which is then cleared."""
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in network.parameters() if p.requires_grad]
    network.zero_grad()
    return torch.cat([part.flatten() for part in parts])


def relative_error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())
