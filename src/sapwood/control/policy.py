"""A policy: inputs, the actor's and the critic's networks, and the heads that read actions and a value from them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from sapwood.config.control import NetworkConfig
from sapwood.control import nested
from sapwood.control.actions import Actions, Parts, small_layer
from sapwood.control.moments import RunningMoments
from sapwood.control.networks import build_network
from sapwood.control.spaces import Inputs
from sapwood.errors import ConfigError, SapwoodError


class Output(NamedTuple):
    odds: Any
    """The distribution over each part of the action space."""
    value: Any
    """In the units of `Policy.returns`."""
    state: Any


class Policy(nn.Module):
    def __init__(self, observation_space: Space, action_space: Space, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.inputs = Inputs(observation_space, config.normalize_observations)
        self.returns = RunningMoments()
        try:
            copies = 1 if config.share_network else 2
            self.networks: Any = nn.ModuleList(build_network(self.inputs.shapes, config) for _ in range(copies))
            self._make_repeatable()
            blank = nested.to_torch(self.inputs.blank(2, 3))
            features, _ = self._features(blank, torch.zeros(2, 3, dtype=torch.bool), self.initial_state(2))
            if features[0].shape[:-1] != (2, 3):
                raise ValueError(f"it must give one vector for each observation, not shape {features[0].shape[2:]}")
        except SapwoodError:
            raise
        except Exception as error:
            raise ConfigError(
                f"control.policy: on inputs of shapes {self.inputs.shapes}, the network failed with "
                f"{type(error).__name__}: {error}"
            ) from error
        self.actions = Actions(features[0].shape[-1], action_space)
        self.value = small_layer(features[0].shape[-1], 1)

    def _make_repeatable(self) -> None:
        """With dropout or batch statistics, a replay would not match the acting."""
        self.eval()
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):
                layer.train().dropout = 0.0  # cuDNN has no backward pass outside training mode

    @property
    def device(self) -> torch.device:
        return self.returns.mean.device

    def initial_state(self, rows: int) -> Any:
        return nested.to_torch(tuple(network.initial_state(rows) for network in self.networks), self.device)

    def forward(self, observations: dict[str, Tensor], first: Tensor, state: Any) -> Output:
        """Observations and `first`, which marks the starts of episodes, are shaped [rows, steps, ...]."""
        features, state = self._features(observations, first, state)
        return Output(self.actions(features[0]), self.value(features[-1])[..., 0], state)

    def _features(self, observations: dict[str, Tensor], first: Tensor, state: Any) -> tuple[Parts, Any]:
        inputs = self.inputs(observations)
        features, state = zip(*(network(inputs, first, own) for network, own in zip(self.networks, state)))
        return features, state

    @torch.inference_mode()
    def step(self, observations: dict[str, np.ndarray], first: np.ndarray, state: Any) -> Output:
        """One step for each row. The odds and the values are arrays, the values in the units of the reward."""
        device = self.device
        tensors = {name: torch.from_numpy(part[:, None]).to(device) for name, part in observations.items()}
        odds, value, state = self(tensors, torch.from_numpy(first[:, None]).to(device), state)
        value = torch.addcmul(self.returns.mean, value, self.returns.std)
        return Output(tuple(part.cpu().numpy()[:, 0] for part in odds), value.cpu().numpy()[:, 0], state)

    @torch.no_grad()
    def observe_returns(self, returns: Tensor) -> None:
        """Update the units of the value, and rescale its head so that it predicts what it did (PopArt)."""
        mean, std = self.returns.mean.clone(), self.returns.std.clone()
        self.returns.update(returns)
        self.value.weight *= std / self.returns.std
        self.value.bias.copy_(self.returns.normalize(mean + std * self.value.bias))

    def arrays(self) -> dict[str, np.ndarray]:
        """A copy of the weights."""
        return {name: tensor.numpy(force=True).copy() for name, tensor in self.state_dict().items()}
