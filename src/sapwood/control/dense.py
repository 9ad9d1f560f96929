"""PPO's gradient for a small `mlp` on the CPU, written out in NumPy on the policy's own weights.

At this size torch spends several times longer on dispatch and autograd than on arithmetic. Any other network or loss
goes through autograd, which is also what the tests compare this with.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from sapwood.config.control import ControlConfig
from sapwood.control.actions import LOG_SQRT_2PI, Categorical, Gaussian
from sapwood.control.fragments import Window
from sapwood.control.networks import Network
from sapwood.control.policy import Policy

Backward = Callable[[np.ndarray, float], np.ndarray]
"""From the loss's gradient for each row's logprob and for its entropy, to that for the features."""


class Linear:
    def __init__(self, layer: nn.Linear) -> None:
        self.layer, self.weight, self.bias = layer, layer.weight.detach().numpy(), layer.bias.detach().numpy()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        self.inputs = inputs
        return inputs @ self.weight.T + self.bias

    def learn(self, gradient: np.ndarray) -> None:
        """Add the parameters' gradients, from that of the latest outputs."""
        _add_gradient(self.layer.weight, gradient.T @ self.inputs)
        _add_gradient(self.layer.bias, np.ones(len(gradient), np.float32) @ gradient)

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        self.learn(gradient)
        return gradient.dot(self.weight)


class Layers:
    def __init__(self, network: Any) -> None:
        self.layers = [Linear(layer) for layer in network.dense]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        self.outputs = [features := np.tanh(layer(features)) for layer in self.layers]
        return features

    def learn(self, gradient: np.ndarray) -> None:
        for layer, output in zip(self.layers[::-1], self.outputs[::-1]):
            gradient = gradient * (1 - output * output)
            if layer is self.layers[0]:
                layer.learn(gradient)
            else:
                gradient = layer.backward(gradient)


class CategoricalHead:
    def __init__(self, head: Categorical) -> None:
        self.logits, self.padding = Linear(head.logits), head.padding.numpy()

    def replay(self, features: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, float, Backward]:
        logits = self.logits(features).reshape(-1, *self.padding.shape) + self.padding
        logits -= logits.max(-1, keepdims=True)
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        chances, taken = np.exp(logprobs), action[..., None] == np.arange(logprobs.shape[-1])
        entropies = -(chances * logprobs).sum(-1, keepdims=True)

        def backward(of_logprob: np.ndarray, of_entropy: float) -> np.ndarray:
            gradient = of_logprob[:, None, None] * (taken - chances) - of_entropy * chances * (logprobs + entropies)
            return self.logits.backward(gradient.reshape(len(features), -1))

        return logprobs[taken].reshape(action.shape).sum(1), entropies.sum() / len(features), backward


class GaussianHead:
    def __init__(self, head: Gaussian) -> None:
        self.head, self.mean, self.log_std = head, Linear(head.mean), head.log_std.detach().numpy()

    def replay(self, features: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, float, Backward]:
        std, log_scale = np.exp(self.log_std), (self.log_std + LOG_SQRT_2PI).sum()
        distance = (action - self.mean(features)) / std

        def backward(of_logprob: np.ndarray, of_entropy: float) -> np.ndarray:
            _add_gradient(self.head.log_std, of_logprob @ (distance**2 - 1) + of_entropy * len(features))
            return self.mean.backward(of_logprob[:, None] * distance / std)

        return -(distance**2).sum(1) / 2 - log_scale, log_scale + len(std) / 2, backward


class DensePolicy:
    """It holds views of the weights, and so follows any change that is made to them in place."""

    def __init__(self, policy: Policy) -> None:
        self.inputs = policy.inputs
        self.actor, self.critic, self.value = Layers(policy.actor), Layers(policy.critic), Linear(policy.value)
        self.heads: list[Any] = [
            GaussianHead(head) if isinstance(head, Gaussian) else CategoricalHead(head) for head in policy.actions.heads
        ]

    @staticmethod
    def fits(policy: Policy) -> bool:
        """A subclass of `Network` does not, since it may compute something else."""
        actor = policy.actor
        return type(actor) is Network and not actor.images and not actor.memory and policy.is_small

    @np.errstate(all="ignore")  # the learner reports a gradient that is not finite
    def backward(self, window: Window, config: ControlConfig) -> dict[str, Any]:
        """As `Learner.backward`, for the clipped loss, the entropy bonus and the plain value loss."""
        parts = self.inputs(window.observation).values()
        inputs = np.concatenate([part.numpy().reshape(window.first.numel(), -1) for part in parts], 1)
        return self._train_actor(inputs, window, config) | self._train_critic(inputs, window, config)

    def _train_actor(self, inputs: np.ndarray, window: Window, config: ControlConfig) -> dict[str, Any]:
        rows, features, advantage = len(inputs), self.actor(inputs), window.advantage.numpy().ravel()
        actions = (part.numpy().reshape(rows, -1) for part in window.action)
        logprobs, entropies, backwards = zip(*(head.replay(features, part) for head, part in zip(self.heads, actions)))
        log_ratio = sum(logprobs) - window.logprob.numpy().ravel()
        ratio = np.exp(log_ratio)
        clipped = ratio.clip(1 - config.clip, 1 + config.clip)
        gain, clipped_gain = ratio * advantage, clipped * advantage
        of_logprob = np.where(gain > clipped_gain, 0, gain) / -rows
        first, *others = (backward(of_logprob, -config.entropy_coef / rows) for backward in backwards)
        self.actor.learn(sum(others, first))
        policy_loss, entropy = -np.minimum(gain, clipped_gain).sum() / rows, sum(entropies)
        return {
            "entropy": entropy,
            "clip_share": np.count_nonzero(ratio != clipped) / rows,
            "actor_loss": policy_loss - config.entropy_coef * entropy,
            "policy_loss": policy_loss,
            "logprob_gap": np.abs(log_ratio).sum() / rows,
        }

    def _train_critic(self, inputs: np.ndarray, window: Window, config: ControlConfig) -> dict[str, Any]:
        error = self.value(self.critic(inputs)) - window.target.numpy().reshape(-1, 1)
        self.critic.learn(self.value.backward(config.value_coef / len(error) * error))
        value_loss = np.vdot(error, error) / len(error) / 2
        return {"critic_loss": config.value_coef * value_loss, "value_loss": value_loss}


def _add_gradient(parameter: Any, gradient: np.ndarray) -> None:
    total = parameter.grad.numpy()
    total += gradient
