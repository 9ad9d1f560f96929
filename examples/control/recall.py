"""A task that cannot be done without memory."""

import gymnasium
import numpy as np


class Recall(gymnasium.Env):
    """The first observation shows one of two cues. Naming it in the last step pays 1, and naming the other -1."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))  # cue 0, cue 1, "answer now"
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length: int = 7) -> None:
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.eye(3, dtype=np.float32)[self.cue], {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == self.length
        reward = (1.0 if action == self.cue else -1.0) if ended else 0.0
        return np.array([0, 0, self.steps == self.length - 1], np.float32), reward, ended, False, {}
