from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sapwood import control
from sapwood.config.control import ControlConfig
from sapwood.control import nested
from sapwood.control.dense import DensePolicy
from sapwood.control.fragments import Window
from sapwood.control.networks import Network
from sapwood.control.policy import Policy
from sapwood.control.ppo import Learner
from sapwood.errors import RunError

VECTOR = spaces.Box(-1, 1, (3,))
SEEN = spaces.Dict({"arm": VECTOR, "cue": spaces.Discrete(3), "image": spaces.Box(0, 255, (4, 5, 3), np.uint8)})
ACTIONS = spaces.Tuple([spaces.MultiDiscrete([2, 5]), spaces.Box(0, 2, (2, 2)), spaces.Discrete(3)])
ODD_ACTIONS = spaces.Dict(
    scalar=spaces.Box(-np.inf, np.inf, (), np.float64),
    whole=spaces.Box(0, 9, (2,), np.int64),
    grid=spaces.MultiDiscrete([[2, 3], [1, 4]], start=[[1, 0], [0, -1]]),
    only=spaces.Discrete(1),
)


@pytest.mark.parametrize(
    ("seen", "actions", "settings"),
    [
        (VECTOR, spaces.Discrete(2), {}),
        (VECTOR, VECTOR, {"entropy_coef": 0.1, "value_coef": 2}),
        (SEEN, ACTIONS, {"entropy_coef": 0.1, "hidden_sizes": [8, 16, 4], "clip": 0.4, "context_length": 3}),
        (SEEN, ACTIONS, {"share_network": True, "normalize_observations": False}),
        (VECTOR, ACTIONS, {"hidden_sizes": []}),
        (spaces.MultiBinary([2, 3]), spaces.MultiBinary([2, 2]), {"entropy_coef": 0.1, "value_coef": 0}),
        (spaces.Box(-9, 9, (2, 2), np.float64), spaces.Discrete(4, start=-2), {"hidden_sizes": [1]}),
        (spaces.Tuple([spaces.Discrete(5, start=3), VECTOR]), ODD_ACTIONS, {"entropy_coef": 0.1}),
    ],
)
def test_numpy_gives_the_figures_and_the_gradient_that_torch_gives(seen, actions, settings):
    config = ControlConfig(env="unused", policy="mlp", **settings)
    policy = Policy(seen, actions, config)
    fast, plain = Learner(policy, config, 0), Learner(deepcopy(policy), config, 0)
    assert fast.dense
    plain.dense = None
    plain.vector.copy_(fast.vector.add_(0.1 * torch.randn_like(fast.vector)))
    observations, first = policy.inputs.blank(32), np.zeros((4, 8), bool)
    seen.seed(0)
    for row in range(32):
        policy.inputs.write(seen.sample(), observations, row)
    observations = {name: part.reshape(4, 8, *part.shape[1:]) for name, part in observations.items()}
    odds, _ = policy.odds(observations, first, None)
    action = nested.to_torch(policy.actions.sample(odds, np.random.default_rng(0)))
    logprob = policy.actions.logprob(nested.to_torch(odds), action) + 0.4 * torch.randn(4, 8)
    window = Window(*nested.to_torch((observations, first)), action, logprob, None, *torch.randn(3, 4, 8))
    ours, theirs = ({name: float(x) for name, x in one.backward((None, None), window).items()} for one in (fast, plain))
    assert 0 < ours["clip_share"] < 1 and ours == pytest.approx(theirs, abs=1e-5)
    torch.testing.assert_close(fast.gradient, plain.gradient, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"value_clip": 0.01}, {"kl_coef": 1}, {"value_warmup_steps": 1}])
def test_a_run_is_the_same_without_numpy(configure, rows, tmp_path, monkeypatch, settings):
    settings = settings | {"env": "CartPole-v1", "epochs": 3}
    control.run(fast := configure(settings))
    monkeypatch.setattr(DensePolicy, "fits", lambda policy: False)
    control.run(plain := configure(settings, output=tmp_path / "plain"))
    for ours, theirs in zip(rows(fast), rows(plain), strict=True):
        assert list(ours) == list(theirs)
        figures = [name for name in ours if "second" not in name]
        assert [ours[name] for name in figures] == pytest.approx([theirs[name] for name in figures], abs=1e-3)


def test_a_subclass_of_the_built_in_network_goes_through_autograd():
    class Doubled(Network):
        def forward(self, inputs, first, state):
            return 2 * super().forward(inputs, first, state)[0], state

    config = ControlConfig(env="unused", policy=lambda shapes: Doubled(shapes, config, "mlp"))
    assert Learner(Policy(VECTOR, VECTOR, config), config, 0).dense is None


@pytest.mark.parametrize("policy", ["mlp", "gru"])
def test_a_gradient_that_is_not_finite_stops_the_run(configure, policy):
    with pytest.raises(RunError, match=r"not finite in step 1\. Lower control\.learning_rate"):
        control.run(configure({"env": "Pendulum-v1", "policy": policy, "learning_rate": 1e30}))
