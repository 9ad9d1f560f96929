"""The mean and deviation of everything seen so far, kept among a policy's weights."""

import torch
from torch import Tensor, nn

LEAST_VARIANCE = 1e-8


class RunningMoments(nn.Module):
    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def normalize(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.std)

    def update(self, values: Tensor) -> None:
        """Add `values`, pooled over every axis that the statistics broadcast along."""
        count = values.numel() // self.mean.numel()
        mean = values.sum_to_size(self.mean.shape) / count
        variance = (values - mean).square_().sum_to_size(self.mean.shape) / count
        self.count += count
        share, shift = count / self.count, mean - self.mean
        pooled = (1 - share) * self.std.square() + share * variance + share * (1 - share) * shift.square()
        self.mean += share * shift
        self.std.copy_(pooled.clamp(min=LEAST_VARIANCE).sqrt())
