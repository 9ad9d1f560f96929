"""The `data` section."""

from typing import Any

from sapwood.config.base import PathOrHubName, Section


class DataConfig(Section):
    train: PathOrHubName | list[Any] | None = None
    eval: PathOrHubName | list[Any] | None = None
    demonstrations: PathOrHubName | list[Any] | None = None
    prompt_key: str | None = None
    answer_key: str | None = None
    shuffle: bool = True
    """Draw the rows in a new random order in each epoch."""
    chat_template: bool = True
    """Put a plain-text prompt through the model's chat template, if it has one. Off, the model continues the text."""
    template_arguments: dict[str, Any] = {}  # noqa: RUF012
    """Extra arguments for the chat template, such as `enable_thinking: false`."""
    reply_prefix: str = ""
    """Text that every reply is made to start with. It is not trained."""
    max_prompt_tokens: int | None = None
    """Leave out rows with a longer prompt, and count them."""
