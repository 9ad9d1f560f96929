"""Which step does what, and with which weights."""

import math
from dataclasses import dataclass

from sapwood.config.schema import Config


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup: int
    """The first steps, which only imitate."""
    interval: int
    offset: int

    @classmethod
    def of(cls, config: Config, rows: int) -> "Schedule":
        train, synchronizer = config.train, config.synchronizer
        # By priority, used groups only fill in for fresh ones.
        uses = config.buffer.max_reuse if config.buffer.order == "oldest" and not train.offline else 1
        steps = train.steps or train.sft_warmup_steps + uses * math.ceil(train.epochs * rows / train.prompts_per_step)
        steps = min(steps, train.max_steps or steps)
        return cls(
            steps,
            steps if train.offline else train.sft_warmup_steps,
            synchronizer.sync_interval,
            synchronizer.sync_offset,
        )

    def syncs_after(self, step: int) -> bool:
        """Whether the sampler takes the weights that this step made."""
        return step >= self.warmup and (step - self.warmup) % self.interval == 0

    def horizon(self, trained: int) -> int:
        """The last step whose batch may be sampled once `trained` steps are done."""
        if trained < self.warmup:
            return self.warmup
        synced = trained - (trained - self.warmup) % self.interval
        return min(synced + self.interval + self.offset, self.steps)
