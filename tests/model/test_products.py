import pytest
import torch

import sapwood
import tiny
from sapwood.policy.model import products


@pytest.fixture(autouse=True)
def without_bf16_instructions(monkeypatch):
    monkeypatch.setattr(products, "CPU_HAS_BF16", False)
    monkeypatch.setattr(products, "SLAB", 64)
    monkeypatch.setattr(products, "NARROWEST_SLAB", 3)


@pytest.mark.parametrize("added", ["nothing", "a bias", "a matrix"])
@pytest.mark.parametrize(("rows", "columns"), [(0, 5), (1, 23), (7, 23), (23, 7)])
def test_a_widened_product_and_its_gradients_are_the_exact_ones_rounded_once(rows, columns, added):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, 19), (19, columns), *{"nothing": [], "a bias": [(columns,)], "a matrix": [(rows, columns)]}[added]]
    # Whole numbers, so that fp32 sums them exactly in any order, and large ones, so that bf16 cannot.
    grad, *narrow = (torch.randint(-99, 99, s, generator=generator).bfloat16() for s in [(rows, columns), *shapes])
    exact = [part.double().requires_grad_() for part in narrow]
    result = products.product(*(part.requires_grad_() for part in narrow))
    expected = sum(exact[2:], exact[0] @ exact[1])
    assert torch.equal(result, expected.bfloat16())
    gradients = torch.autograd.grad(result, narrow, grad), torch.autograd.grad(expected, exact, grad.double())
    assert all(torch.equal(ours, theirs.bfloat16()) for ours, theirs in zip(*gradients, strict=True))


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("llama", {"lora_rank": 4}), ("gpt2", {})])
def test_a_policy_samples_and_learns_as_with_torchs_own_products(family, settings, tmp_path, monkeypatch):
    tiny_model = tiny.save(tmp_path, family)

    def step():
        with sapwood.Policy(tiny_model, device="cpu", precision="bf16", **settings) as policy:
            [[sampled]] = policy.sample(["Hello"], max_new_tokens=1, temperature=0)
            samples = [sapwood.Sample.from_tokens([1, 2, 3], reply) for reply in ([4, 5, 6], [4, 7])]
            loss = policy.forward_backward(samples, loss="sft")["loss"]
            return [*sampled.logprobs, loss, policy.optim_step(learning_rate=1e-3)["grad_norm"]]

    monkeypatch.setattr(products, "SLAB", 2**12)
    widened = step()
    monkeypatch.setattr(products, "CPU_HAS_BF16", True)
    assert widened == pytest.approx(step(), rel=0.02)
