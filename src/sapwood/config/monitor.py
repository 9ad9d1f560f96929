"""The settings of the loggers."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from sapwood.config.base import Code, Section


class MonitorConfig(Section):
    loggers: list[Code] = Field(default_factory=list)
    """Where metrics go besides `metrics.jsonl`: `tensorboard`, `wandb`, or your own `Logger` class."""
    project: str | None = None
    """The Weights & Biases project. By default `WANDB_PROJECT`, or else `sapwood`."""
    name: str | None = None
    """The run's name in Weights & Biases. By default `WANDB_NAME`, or else the name of the `output` folder."""
    samples: NonNegativeInt = 16
    """Replies in each sample table that the loggers get. With 0, no prompt or reply reaches them."""
    samples_every: PositiveInt = 10
    """Steps between sample tables. The first and the last step have one too."""

    @field_validator("loggers", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) or callable(given) else given
