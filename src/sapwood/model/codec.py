"""Between text and tokens: the tokenizer, the chat template and the end tokens. It needs no weights."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from sapwood.config.schema import Config
from sapwood.errors import ConfigError
from sapwood.model.tool_calls import with_tools_as_text
from sapwood.records import Message, Task, Tokens


@contextmanager
def reading_model(name: str | None) -> Iterator[None]:
    if name is None:
        raise ConfigError("model: missing. Give a hub name or a folder.")
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ConfigError(f"model: cannot load {name!r} as a folder or a hub name. {cause}") from error


class Codec:
    def __init__(self, config: Config) -> None:
        self._data = config.data
        with reading_model(name := config.model):
            architecture = AutoConfig.from_pretrained(str(name), trust_remote_code=config.trust_remote_code)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=config.trust_remote_code)
        architecture = architecture.get_text_config()
        self.context_length: int = getattr(architecture, "max_position_embeddings", None) or sys.maxsize
        ends = [self.tokenizer.eos_token_id, getattr(architecture, "eos_token_id", None)]
        with suppress(OSError):  # Many models have no generation settings.
            ends.append(GenerationConfig.from_pretrained(str(name)).eos_token_id)
        self.end_tokens = frozenset(
            t for end in ends for t in (end if isinstance(end, list) else [end]) if t is not None
        )
        start = self.tokenizer.bos_token
        adds_start = start and self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        self._plain_start: str = start if adds_start else ""

    def encode(self, text: str) -> Tokens:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[Tokens]:
        """Adds no special tokens: rendered text has those it needs, so the start token is never doubled."""
        if not texts:
            return []
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def reply_text(self, tokens: Sequence[int], stop: Sequence[str] = (), special: bool = False) -> str:
        """Without the end token, and cut before the first stop string."""
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens, special)
        return text[: min((text.index(string) for string in stop if string in text), default=None)]

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, ask: bool = True) -> str:
        """A conversation as the model reads it. With `ask`, it ends where the assistant's reply starts."""
        messages = with_tools_as_text(messages, tools, str(self.tokenizer.chat_template))
        if self.tokenizer.chat_template is None:
            return self._render_plainly(messages)
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=ask, **self._data.template_arguments
        )

    def is_chat(self, task: Task) -> bool:
        templated = self._data.chat_template and self.tokenizer.chat_template is not None
        return templated or bool(task.tools) or not isinstance(task.prompt, str)

    def prompt_text(self, task: Task, prefixed: bool = True) -> str:
        text = self.render(task.messages, task.tools) if self.is_chat(task) else f"{self._plain_start}{task.prompt}"
        return text + self._data.reply_prefix if prefixed else text

    def _render_plainly(self, messages: list[Message]) -> str:
        """For a base model: one message after another, with the end token after each of its own."""
        endings = {"assistant": self.tokenizer.eos_token or ""}
        lines = (f"{message.get('content') or ''}{endings.get(message['role'], '')}\n" for message in messages)
        return self._plain_start + "".join(lines)
