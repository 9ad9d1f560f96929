"""AdamW whose state has the type of the weights: 16 bytes a parameter in fp32, and 10 in bf16.

A bf16 weight has a 16-bit remainder, with which it makes an fp32 master weight, so that small updates add up. Each
step is computed in fp32, on pieces that are widened and then rounded back while they are still in the CPU's cache.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim.adamw import adamw

from sapwood.errors import ConfigError, RunError
from sapwood.policy.model.rounding import join, round_with_offset, split, starting_remainder
from sapwood.policy.settings import LearnerSettings
from sapwood.support.memory import available_memory

VALUE_HEAD = "value_head."
WEIGHTS, MOMENTS = "weights.safetensors", "optimiser.safetensors"
State = tuple[dict[str, Tensor], dict[str, Tensor]]
"""The trained weights by name, and the optimiser's tensors for each as `name/key`."""
MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
PIECE = {"cpu": 2**18, "cuda": 2**24}
MOST_ADDENDS = 256
"""A bf16 sum of this many gradients is off by 2%. One of 2,000 loses the last ones, and can be off by a quarter."""
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def state_bytes(dtype: torch.dtype) -> int:
    """What the optimiser keeps for one trained weight of this type, beside the weight and its gradient."""
    return 6 if dtype == torch.bfloat16 else 2 * dtype.itemsize


class Optimiser:
    def __init__(self, parameters: Mapping[str, Tensor], settings: LearnerSettings) -> None:
        """`parameters` are those to train. Of a sharded one, it updates this rank's rows."""
        self.parameters, self._settings = dict(parameters), settings
        self.weights = {name: _own_rows(parameter) for name, parameter in parameters.items()}
        self._state: dict[str, dict[str, Tensor]] = {name: {} for name in parameters}
        self._addends = 0
        self._set_aside: dict[str, Tensor] = {}
        """In main memory, what a long batch's earlier micro-batches added to each bf16 gradient."""

    def allocate(self) -> None:
        """Make the state and the gradient before any activation, or they would splinter the memory that those reuse."""
        for name, weight in self.weights.items():
            state = self._state[name]
            if weight.dtype == torch.bfloat16 and "remainder" not in state:
                state["remainder"] = starting_remainder(weight)
            if "step" not in state:
                state |= {key: torch.zeros_like(weight) for key in MOMENT_KEYS}
                state["step"] = torch.zeros((), device=weight.device)
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def count_micro_batch(self) -> None:
        """Call it after each backward pass. A long sum in bf16 is set aside and begun again."""
        self._addends += 1
        if self._addends % MOST_ADDENDS:
            return
        narrow = {name: one for name, one in self._own_gradients().items() if one.dtype == torch.bfloat16}
        if not self._set_aside:
            if (needed := sum(gradient.nbytes for gradient in narrow.values())) > available_memory():
                raise RunError(
                    f"A step of over {MOST_ADDENDS} micro-batches needs {needed / 2**30:.1f} GiB more of main memory "
                    "to keep its gradient exact. Raise train.tokens_per_pass, or lower train.prompts_per_step."
                )
            self._set_aside = {name: torch.zeros_like(gradient, device="cpu") for name, gradient in narrow.items()}
        for name, gradient in narrow.items():
            self._set_aside[name] += gradient.cpu()
            gradient.zero_()

    def gradients(self) -> list[Tensor]:
        """Zeros where nothing was learned, so that skipping a group is the same as training on it."""
        gradients = self._own_gradients()
        while self._set_aside:
            name, earlier = self._set_aside.popitem()
            gradients[name] += earlier.to(gradients[name].device)
        return list(gradients.values())

    def clear_gradient(self) -> None:
        """Until the next batch, its memory is the sampler's."""
        for parameter in self.parameters.values():
            parameter.grad = None
        self._addends, self._set_aside = 0, {}

    def step(self, learning_rate: float, value_learning_rate: float, norm: float | None = None) -> float:
        """Apply and clear the gradient. Returns its norm before clipping."""
        gradients, limit = self.gradients(), self._settings.max_grad_norm
        norm = total_norm(gradients) if norm is None else norm
        self.clear_gradient()
        if not math.isfinite(norm):
            raise RunError(
                f"The gradient's norm is {norm}, so the weights were left as they are. "
                "Look for a huge reward or a fault in your own loss, or lower the learning rate."
            )
        scale = limit / norm if limit and norm > limit else 1.0
        steps = 1 + int(next(iter(self._state.values()))["step"])
        for (name, weight), gradient in zip(self.weights.items(), gradients):
            state, rate = self._state[name], value_learning_rate if name.startswith(VALUE_HEAD) else learning_rate
            if weight.dtype == torch.bfloat16:
                self._update_in_pieces(weight, gradient, state, rate, scale, steps)
            else:
                self._update([weight, gradient, *(state[key] for key in MOMENT_KEYS)], state["step"], rate, scale)
            state["step"] += 1
        return norm

    def state(self) -> State:
        moments = {f"{name}/{key}": tensor for name, state in self._state.items() for key, tensor in state.items()}
        return self.weights, moments

    def restore(self, weights: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        """From a state of either precision. The gradient and the moments so far are dropped."""
        own, given = ({name: one.shape for name, one in each.items()} for each in (self.weights, weights))
        if unfit := sorted(name for name, _ in own.items() ^ given.items()):
            raise ConfigError(f"The checkpoint does not fit this policy's model or adapter, for example in {unfit[0]}.")
        self.clear_gradient()
        for name, weight in self.weights.items():
            saved, remainder = weights[name], moments.get(f"{name}/remainder")
            state = self._state[name] = {}
            if weight.dtype != torch.bfloat16:
                saved = saved if remainder is None else join(saved, remainder)
            elif remainder is not None:
                state["remainder"] = remainder.to(weight.device, copy=True)
            elif moments and saved.dtype == torch.float32:
                state["remainder"] = torch.empty_like(weight, dtype=torch.int16)
                split(saved.to(weight.device, copy=True), weight, state["remainder"])
            weight.copy_(saved)
            if f"{name}/step" in moments:
                state |= {key: moments[f"{name}/{key}"].to(weight, copy=True) for key in MOMENT_KEYS}
                state["step"] = moments[f"{name}/step"].to(weight.device, copy=True)

    def _own_gradients(self) -> dict[str, Tensor]:
        self.allocate()
        return {name: _own_rows(parameter.grad) for name, parameter in self.parameters.items()}

    def _update(self, tensors: list[Tensor], step: Tensor, rate: float, scale: float) -> None:
        """`tensors` are the weight, its gradient and its two moments, in fp32."""
        weight, gradient, mean, square = tensors
        if scale != 1:
            gradient.mul_(scale)
        adamw(
            [weight],
            [gradient],
            [mean],
            [square],
            max_exp_avg_sqs=[],
            state_steps=[step.clone()],  # adamw adds one to it, and a weight's pieces share their step.
            lr=rate,
            beta1=self._settings.adam_betas[0],
            beta2=self._settings.adam_betas[1],
            weight_decay=self._settings.weight_decay,
            eps=1e-8,
            fused=True,
            amsgrad=False,
            maximize=False,
        )

    def _update_in_pieces(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], rate: float, scale: float, steps: int
    ) -> None:
        # A moment may change by less than its rounding, so its offset is spread evenly over the steps.
        offset = steps * GOLDEN_RATIO % 1
        tensors = weight, state["remainder"], gradient, *(state[key] for key in MOMENT_KEYS)
        for rounded, remainder, *narrow in zip(*map(_pieces, tensors)):
            master, wide = join(rounded, remainder), [piece.float() for piece in narrow]
            self._update([master, *wide], state["step"], rate, scale)
            split(master, rounded, remainder)
            for moment, exact in zip(narrow[1:], wide[1:]):
                moment.copy_(round_with_offset(exact, offset))


def total_norm(gradients: Iterable[Tensor]) -> float:
    """Summed in fp32, a piece at a time."""
    norms = [torch.linalg.vector_norm(piece.float()) for gradient in gradients for piece in _pieces(gradient)]
    return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0


def write_state(state: State, folder: Path) -> None:
    for tensors, name in zip(state, (WEIGHTS, MOMENTS)):
        save_file(tensors, folder / name)


def read_state(folder: Path, weights_only: bool) -> State:
    return load_file(folder / WEIGHTS), {} if weights_only else load_file(folder / MOMENTS)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    return iter(tensor.view(-1).split(PIECE.get(tensor.device.type, PIECE["cuda"])))


def _own_rows(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
