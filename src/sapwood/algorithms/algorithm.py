"""What an algorithm is made of. Importing this does not import torch, so that a bad config fails at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from sapwood.policy.sample import Sample
from sapwood.support.settings import code_name
from sapwood.support.user_code import load_code

if TYPE_CHECKING:
    from sapwood.config.training import TrainConfig
    from sapwood.policy.learn.advantages import Advantage
    from sapwood.policy.learn.losses import Loss
    from sapwood.policy.policy import Policy
    from sapwood.policy.settings import LossSettings

TokenAdvantages = list[list[float]]
"""For each sample, a number for each of its tokens."""


class Algorithm:
    """The base of every algorithm, and GRPO as it stands. A subclass changes the attributes and methods that differ."""

    data: Literal["prompt", "response", "pair"] = "prompt"
    """What a row of `data.train` gives: a prompt to sample replies to, a reply to imitate, or a pair of replies."""
    needs_rewards = True
    """Whether sampled replies need judges."""
    needs_demonstrations = False
    """Whether every step also imitates `data.demonstrations`."""
    needs_value_head = False
    """Whether a value head is trained beside the model."""
    needs_teacher = False
    """Whether `train.teacher` must name a model, whose logprobs `credit` can then ask for."""

    advantage: str | Callable[..., Any] | None = "standardised"
    """A built-in's name, a method from a tensor of one group's rewards to an advantage for each, or None."""
    loss: str | Callable[..., Any] = "clipped"
    """A built-in's name, or a method from `Replies` to a loss for each token."""
    average: Literal["reply", "token"] = "reply"
    """Whether every reply or every token counts alike in the loss of a step."""

    learning_rate, lora_learning_rate = 1e-6, 5e-5
    clip_high: float | None = None
    """Like the learning rates, the default for the setting of that name."""

    def __init__(self, settings: "TrainConfig") -> None:
        self.settings = settings
        """The config's `train` section."""
        self.metrics: dict[str, float | None] = {}
        """What `credit` puts here joins the step's row of metrics."""

    async def credit(
        self, policy: "Policy", groups: Sequence[Sequence[Sample]], advantages: TokenAdvantages
    ) -> TokenAdvantages | None:
        """The advantages to train with. `advantages` has those from the rewards, for the samples of `groups` in order.

        This is where an algorithm may ask `policy` for logprobs. A number for each sample will do too, and
        None leaves the advantages to the value head.
        """
        return advantages

    def weights(self, samples: Sequence[Sample], max_new_tokens: int) -> Literal["reply", "token"] | list[float]:
        """How the samples count in the loss of a step, as `Policy.forward_backward` takes it."""
        return self.settings.average or self.average

    def loss_settings(self) -> "LossSettings":
        """What the loss reads as `replies.settings`, with the KL and entropy terms that are added to it."""
        return self.settings

    @property
    def name(self) -> str:
        """As the config writes it, for messages."""
        return code_name(self.settings.algorithm)

    @property
    def samples(self) -> bool:
        """Whether the replies are sampled, and do not come from the data."""
        return self.data == "prompt"

    @property
    def compares_replies(self) -> bool:
        """Whether a reply's baseline is its siblings."""
        return self.samples and (self.settings.advantage or self.advantage) is not None

    @property
    def needs_reference(self) -> bool:
        """Whether the starting model is needed beside the one being trained."""
        return bool(self.settings.kl_coef) or self.data == "pair"

    @property
    def imitates(self) -> bool:
        """Whether every reply that is kept is imitated, whatever its reward."""
        return (self.settings.loss or self.loss) == "sft"

    def advantage_function(self) -> "Advantage | None":
        """`advantage`, or what `train.advantage` puts in its place."""
        from sapwood.policy.learn.advantages import ADVANTAGES, standardised

        if (chosen := self.settings.advantage or self.advantage) is None:
            return None
        function = load_code(chosen, "train.advantage", ADVANTAGES)
        return partial(standardised, epsilon=self.settings.advantage_epsilon) if function is standardised else function

    def loss_function(self) -> "Loss":
        """`loss`, or what `train.loss` puts in its place."""
        from sapwood.policy.learn.losses import LOSSES, as_loss

        chosen = self.settings.loss or self.loss
        setting = "train.loss" if self.settings.loss else f"{type(self).__name__}.loss"
        loss = replace(as_loss(load_code(chosen, setting, LOSSES)), setting=setting)
        return replace(loss, pairs=loss.pairs or self.data == "pair", reference=loss.reference or self.needs_reference)
