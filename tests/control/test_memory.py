import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.control import Memory


def step_by_step(memory, inputs, first, state):
    """The plain twin: an ordinary cell, whose state is zeroed wherever an episode starts."""
    from_input, *others = memory.rnn.parameters()
    cell = (torch.nn.LSTMCell if memory.is_lstm else torch.nn.GRUCell)(inputs.shape[-1], state.shape[-1])
    weights = dict(zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), (from_input[:, :-1], *others)))
    outputs = []
    for step in range(inputs.shape[1]):
        state = state * ~first[:, step, None, None]
        new = torch.func.functional_call(
            cell, weights, (inputs[:, step], state.unbind(1) if memory.is_lstm else state[:, 0])
        )
        state = torch.stack(new, 1) if memory.is_lstm else new[:, None]
        outputs.append(state[:, 0])
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@settings(max_examples=30)
@given(st.integers(1, 5), st.integers(1, 20), st.sampled_from([0, 0.1, 0.5, 1]), st.integers(0, 99))
def test_the_fused_call_equals_the_plain_loop(kind, rows, steps, starts, seed):
    torch.manual_seed(seed)
    memory = Memory(3, 8, kind)
    inputs, first = torch.randn(rows, steps, 3, requires_grad=True), torch.rand(rows, steps) < starts
    state, probe = torch.randn_like(memory.initial_state(rows)), torch.randn(rows, steps, 8)
    results = []
    for outputs, end in (memory(inputs, first, state), step_by_step(memory, inputs, first, state)):
        gradients = torch.autograd.grad((outputs * probe).sum() + end.sum(), [inputs, *memory.parameters()])
        results.append((outputs, end, gradients))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    assert not results[0][2][1][:, -1].any(), "training must not move the weights that carry the cell over padding"


def test_one_long_episode_among_short_ones_does_not_pad_them_all():
    memory, computed = Memory(3, 8), []
    memory.rnn.register_forward_pre_hook(lambda _, arguments: computed.append(arguments[0].shape[:2].numel()))
    inputs, first = torch.randn(2, 100, 3, requires_grad=True), torch.tensor([[False], [True]]).expand(2, 100)
    fused, plain = (way(memory, inputs, first, memory.initial_state(2)) for way in (Memory.forward, step_by_step))
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(outputs.sum(), inputs) for outputs, _ in (fused, plain)))
    assert sum(computed) <= 8 * first.numel()
