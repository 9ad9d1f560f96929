"""Small environments and networks, which the tests' configs name."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Shows how many steps the episode has had, in one array that it reuses. Each step pays 1."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, length=5, time_limit=False):
        self.length, self.time_limit, self.count = length, time_limit, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        assert action in self.action_space
        self.count += 1
        over = self.count[0] == self.length
        return self.count, 1.0, over and not self.time_limit, over and self.time_limit, {}


class Faulty(Counter):
    """Fails in its step number `at`: always, or with `once`, only in whichever instance first makes that folder."""

    def __init__(self, fault="raise", at=3, once=None):
        super().__init__()
        self.fault, self.at, self.once, self.steps = fault, at, once, 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.steps != self.at:
            return observation, reward, *rest
        if self.once:
            try:
                Path(self.once).mkdir()
            except FileExistsError:
                return observation, reward, *rest
        match self.fault:
            case "exit":
                os._exit(7)
            case "hang":
                time.sleep(600)
            case "nan reward":
                return observation, np.nan, *rest
            case "nan observation":
                return observation * np.nan, reward, *rest
            case "wrong shape":
                return np.zeros(2), reward, *rest
        raise OSError("the simulator fell over")


class Spaces(gymnasium.Env):
    """Gives random observations, and insists on valid actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        ended, cut_off = self.np_random.random(2) < 0.15
        return self.observation_space.sample(), self.np_random.random(), ended, cut_off, {}


class Plain(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(*shapes["observation"], 8), torch.nn.Dropout())

    def forward(self, inputs):
        return self.layers(inputs["observation"])


class Summing(torch.nn.Module):
    """A recurrent network whose state is a dict."""

    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(*shapes["observation"], 8)

    def initial_state(self, rows):
        return {"total": torch.zeros(rows, 8)}

    def forward(self, inputs, first, state):
        total, totals = state["total"], []
        for step, fresh in zip(inputs["observation"].unbind(1), first.unbind(1)):
            total = total * ~fresh[:, None] + self.layer(step)
            totals.append(total)
        return torch.stack(totals, 1), {"total": total}
