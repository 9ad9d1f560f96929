"""Between text and tokens: the tokenizer, the chat template and the end tokens. It needs no weights."""

import re
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from sapwood.config.schema import Config
from sapwood.errors import ConfigError
from sapwood.model.tool_calls import CLOSE, OPEN, with_tools_as_text
from sapwood.records import Message, Task, Tokens
from sapwood.records.prefixes import shared_length

THINK, END_THINK = "<think>", "</think>"
_CUT = secrets.token_hex(12)
"""Where text is tokenised in two parts. Templates pass letters and digits through as they are."""


@contextmanager
def reading_model(name: str | None) -> Iterator[None]:
    if name is None:
        raise ConfigError("model: missing. Give a hub name or a folder.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ConfigError(f"model: cannot load {name!r}, which is not a folder. Give the one that has config.json.")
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
        parted = [text.split(_CUT) for text in texts]
        starts = self._tokenise([parts[0] for parts in parted])
        return [start + self._continued(parts[1:]) for start, parts in zip(starts, parted)]

    def literal(self, value: Any) -> Any:
        """Text, or all the text in a message, with a cut in whatever spells a control token. `encode` keeps it text."""
        if isinstance(value, str):
            return self._control_tokens.sub(rf"\g<0>{_CUT}", value)
        if isinstance(value, dict):
            return {self.literal(key): self.literal(part) for key, part in value.items()}
        return [self.literal(part) for part in value] if isinstance(value, list | tuple) else value

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def reply_text(self, tokens: Sequence[int], stop: Sequence[str] = (), special: bool = False) -> str:
        """Without the end token, and cut before the first stop string."""
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens, special)
        return text[: min((text.index(string) for string in stop if string in text), default=None)]

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, ask: bool = True) -> str:
        """A conversation for `encode`, in which only the template writes control tokens.

        With `ask`, it ends where the assistant's reply starts.
        """
        messages, tools = self.literal(messages), self.literal(tools)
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
        """A prompt that goes through no template is its author's own rendering, control tokens and all."""
        text = self.render(task.messages, task.tools) if self.is_chat(task) else f"{self._plain_start}{task.prompt}"
        return text + self._data.reply_prefix if prefixed else text

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the first character of each. The tags that a reply's own text holds are none, unless special."""
        template = str(self.tokenizer.chat_template)
        marks = {*re.findall(r"<[^<>\s]+>|\[[^][\s]+\]", template)} - {THINK, END_THINK, OPEN, CLOSE}
        spellings = [
            token.content
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if (token.special or number in self.end_tokens or token.content in marks) and len(token.content.strip()) > 1
        ]
        return re.compile("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in spellings) or "(?!)")

    def _tokenise(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def _continued(self, parts: list[str]) -> Tokens:
        """Each is encoded after a line break, which is then dropped, since a tokenizer may start text with a space."""
        if not parts:
            return ()
        line_break, *encoded = self._tokenise([f"\n{part}" for part in ("", *parts)])
        return tuple(token for tokens in encoded for token in tokens[shared_length(line_break, tokens) :])

    def _render_plainly(self, messages: list[Message]) -> str:
        """For a base model: one message after another, with the end token after each of its own."""
        endings = {"assistant": self.tokenizer.eos_token or ""}
        lines = (f"{message.get('content') or ''}{endings.get(message['role'], '')}\n" for message in messages)
        return self._plain_start + "".join(lines)
