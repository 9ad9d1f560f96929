"""A worker acts in its environments with one batched call a step, and cuts what happens into fragments."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Protocol

import numpy as np
import optree
import torch

from sapwood.config.control import ControlConfig
from sapwood.control import nested
from sapwood.control.environments import Environments, make_env
from sapwood.control.fragments import Collected, Fragment, FragmentIndex, StepRecord, Weights
from sapwood.control.policy import Policy


class Worker(Protocol):
    """The calls block, and only arrays and plain values cross them, so a worker can be anywhere."""

    def set_weights(self, weights: Weights) -> None: ...

    def collect(self) -> Collected:
        """The next fragment of each environment, less those that a crash broke."""

    def close(self) -> None: ...


MakeWorker = Callable[[ControlConfig, int, int], Worker]
"""From the config, a number of environments and a seed."""


class RolloutWorker:
    def __init__(self, config: ControlConfig, envs: int, seed: int, device: torch.device | str = "cpu") -> None:
        made = [make_env(config) for _ in range(envs)]
        self.length = config.fragment_length
        self.policy = Policy(made[0].observation_space, made[0].action_space, config).to(device)
        self.reference: Policy | None = None
        self.envs = Environments(config, made, self.policy.inputs, seed)
        self.random = np.random.default_rng([seed, 1])
        self.streams = [f"{seed:x}-{row}" for row in range(envs)]
        self.state = self.reference_state = self.policy.initial_state(envs)
        self.number = 0

    def set_weights(self, weights: Weights) -> None:
        self.metadata = weights.metadata
        self.policy.load_state_dict(nested.to_torch(weights.policy))
        if weights.reference and not self.reference:
            self.reference = deepcopy(self.policy)
            self.reference.load_state_dict(nested.to_torch(weights.reference))

    @torch.inference_mode()
    def collect(self) -> Collected:
        envs, start = self.envs, optree.tree_map(np.copy, nested.to_numpy(self.state))
        records, odds, crashed = nested.stack([self._step() for _ in range(self.length)])
        logprob = self.policy.actions.logprob(*nested.to_torch((odds, records.action)))
        leaves, structure = optree.tree_flatten(records._replace(logprob=logprob.numpy()))
        next_values = self.policy.step(envs.observations, envs.first, self.state).value
        fragments = [
            Fragment(
                FragmentIndex(self.streams[row], self.number),
                self.metadata,
                optree.tree_map(lambda part, row=row: part[row], start),
                structure.unflatten(leaf[:, row].copy() for leaf in leaves),
                float(next_values[row]),
            )
            for row in np.flatnonzero(~crashed.any(0))
        ]
        collected = Collected(fragments, envs.episodes, envs.crashes)
        self.number, envs.episodes, envs.crashes = self.number + 1, [], []
        return collected

    def close(self) -> None:
        self.envs.close()

    def _step(self) -> tuple[StepRecord, Any, np.ndarray]:
        observation, first, episode = self.envs.observations, self.envs.first, self.envs.episode
        odds, value, self.state = self.policy.step(observation, first, self.state)
        reference = None
        if self.reference:
            reference, _, self.reference_state = self.reference.step(observation, first, self.reference_state)
        action = self.policy.actions.sample(odds, self.random)
        reward, terminated, truncated, crashed, last = self.envs.step(self.policy.actions.for_envs(action))
        final_value = np.zeros_like(value)
        if last:
            final_value[truncated] = self.policy.step(last, np.zeros_like(first), self.state).value[truncated]
        record = StepRecord(
            observation, first, episode, action, None, value, reference, reward, terminated, truncated, final_value
        )
        return record, odds, crashed
