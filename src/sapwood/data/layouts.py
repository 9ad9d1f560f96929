"""From a row in any of the known layouts to a task."""

import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Literal, Self

from sapwood.config.data import DataConfig, SourceConfig
from sapwood.data.columns import Cell, Keys, filled_cells, has_key, missing, normal
from sapwood.data.messages import to_messages, to_tools
from sapwood.data.rows import EMPTY, BadRow, Row, kind
from sapwood.errors import DataError
from sapwood.records import Message, Origin, Task

Needs = Literal["prompt", "response", "pair"]
Content = str | list[Message]
Cells = dict[str, Cell]
TRANSCRIPT_TURN = "\n\nAssistant:"


def to_task(row: Row, origin: Origin, config: DataConfig, needs: Needs = "prompt") -> Task:
    try:
        return Layout.of(config, needs).task(row, origin)
    except BadRow as problem:
        raise DataError(f"{origin}{problem}") from None


@dataclass(frozen=True)
class Layout:
    """How the rows of one source become tasks."""

    keys: Keys
    needs: Needs
    system_prompt: str | None
    chat: bool
    data_source: str | dict[str, float] | None

    @classmethod
    def of(cls, config: DataConfig, needs: Needs, source: SourceConfig | None = None) -> Self:
        own = source or config
        start = own if own.prompt_key or own.messages_key else config  # The two are alternatives.
        others = (getattr(own, f"{part}_key") or getattr(config, f"{part}_key") for part in Keys._fields[2:])
        system_prompt = config.system_prompt if own.system_prompt is None else own.system_prompt
        keys = Keys(start.prompt_key, start.messages_key, *others)
        return cls(keys, needs, system_prompt, config.chat_template, source.data_source if source else None)

    def task(self, row: Row, origin: Origin) -> Task:
        return Task(origin=origin, row=row, **self.fields(row))

    def fields(self, row: Row) -> dict[str, Any]:
        """Everything of a task that can be wrong, so checking a row needs no Task object."""
        cells = filled_cells(row, self.keys)
        if self.keys.answer and self.needs == "prompt" and "answer" not in cells and not has_key(row, self.keys.answer):
            raise missing(row, "answer", self.keys)
        if "output_1" in cells and "output_2" in cells and "chosen" not in cells:
            self._order_outputs(cells)
        is_pair = self.needs == "pair" or ("chosen" in cells and "rejected" in cells)
        fields = self._pair(row, cells) if is_pair else self._single(row, cells)
        if "answer" in cells:
            fields["answer"] = cells["answer"].value
        own_system = cells["system"].value if "system" in cells else None
        if system := own_system if own_system and type(own_system) is str else self.system_prompt:
            fields["prompt"] = self._with_system(fields["prompt"], system)
        if "tools" in cells:
            fields["tools"] = to_tools(cells["tools"].value, cells["tools"].field)
        if self.data_source or "data_source" in cells:
            fields["data_source"] = self.data_source or _data_source(cells["data_source"])
        if "ability" in cells:
            fields["ability"] = str(cells["ability"].value)
        return fields

    def _prompt(self, row: Row, cells: Cells) -> Content:
        if "messages" in cells:
            return to_messages(cells["messages"].value, cells["messages"].field)
        if "prompt" not in cells:
            is_chat = self.keys.messages or (not self.keys.prompt and has_key(row, "messages"))
            raise missing(row, "messages" if is_chat else "prompt", self.keys)
        prompt = _content(cells["prompt"])
        if "context" in cells and type(prompt) is str and normal(cells["prompt"].field) == "instruction":
            field, context = cells["context"]
            if type(context) not in (str, int, float):
                raise BadRow(f"expected text to follow the instruction, but found {kind(context)}.", field)
            return f"{prompt}\n\n{context}" if str(context).strip() else prompt
        return prompt

    def _single(self, row: Row, cells: Cells) -> dict[str, Any]:
        prompt = self._prompt(row, cells)
        reply, label = cells.get("response") or cells.get("chosen"), cells.get("label")
        if reply and label and str(label.value).lower() == "false":  # TRL's unpaired preferences.
            if self.needs == "response":
                raise BadRow("marks the reply as a bad one, which must not be imitated. Remove the row.", label.field)
            return {"prompt": prompt}
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" and ("messages" in cells or not reply):
            if not (reply and self.keys.response):
                return self._conversation(prompt, (cells.get("messages") or cells["prompt"]).field)
            prompt = prompt[:-1] or prompt
        if self.needs == "prompt":
            given = reply or (label if "output_1" not in cells else None)
            if reply and _is_reply(reply.value):
                return _replied(prompt, _content(reply))
            return {"prompt": prompt, "answer": given.value if given else None}
        if not self.keys.response:
            reply = reply or cells.get("worked_answer") or cells.get("answer")
        if reply:
            return _replied(prompt, _reply(reply))
        if "messages" in cells and isinstance(prompt, list) and not self.keys.response:
            return self._conversation(prompt, cells["messages"].field)
        raise missing(row, "response", self.keys)

    def _conversation(self, messages: list[Message], field: str) -> dict[str, Any]:
        """Cut before the last assistant turn or, to imitate them all, before the first that answers something."""
        roles = [message["role"] for message in messages]
        asked = roles.index("user") if "user" in roles else 0
        turns = [place for place, role in enumerate(roles) if role == "assistant" and place > asked]
        if not turns:
            raise BadRow("needs a user message and, after it, an assistant message.", field)
        cut = turns[0] if self.needs == "response" else turns[-1]
        return _replied(messages[:cut], messages[cut:])

    def _order_outputs(self, cells: Cells) -> None:
        """LLMBar's layout: `label` is the number of the better output."""
        label = cells.get("label", Cell("label", None))
        if label.value in (1, 2, "1", "2") and label.value is not True:
            better = int(label.value)
            cells["chosen"], cells["rejected"] = cells[f"output_{better}"], cells[f"output_{3 - better}"]
        elif self.needs != "prompt":
            raise BadRow(
                f"expected 1 or 2, the number of the better output, but found {label.value!r:.40}.", label.field
            )

    def _pair(self, row: Row, cells: Cells) -> dict[str, Any]:
        if "chosen" not in cells and "response" in cells and "rejected" in cells and not self.keys.chosen:
            cells["chosen"] = cells["response"]
        for part in ("chosen", "rejected"):
            if part not in cells:
                raise missing(row, part, self.keys)
        chosen = _reply(cells["chosen"])
        rejected = "" if cells["rejected"].value == "" else _reply(cells["rejected"])
        repeats_prompt = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
        if repeats_prompt or not ({"prompt", "messages"} & cells.keys() or self.keys.prompt or self.keys.messages):
            prompt, chosen, rejected = _split_pair(chosen, rejected, cells["chosen"].field)
        else:
            prompt = self._prompt(row, cells)
            if "messages" in cells and len(prompt) > 1 and prompt[-1]["role"] == "assistant":  # type: ignore[index]
                prompt = prompt[:-1]
        return {"prompt": prompt, "response": chosen, "rejected": rejected}

    def _with_system(self, prompt: Content, system: str) -> Content:
        if isinstance(prompt, str):
            if not self.chat:
                return f"{system}\n\n{prompt}"
            prompt = [{"role": "user", "content": prompt}]
        return prompt if prompt[0]["role"] == "system" else [{"role": "system", "content": system}, *prompt]


def _content(cell: Cell) -> Content:
    if not isinstance(cell.value, str):
        return to_messages(cell.value, cell.field)
    if not cell.value or cell.value.isspace():
        raise BadRow(EMPTY, cell.field)
    return cell.value


def _reply(cell: Cell) -> Content:
    reply = str(cell.value) if type(cell.value) in (int, float) else _content(cell)
    if isinstance(reply, list) and not any(message["role"] == "assistant" for message in reply):
        raise BadRow("has no assistant message. Add the reply.", cell.field)
    return reply


def _is_reply(value: Any) -> bool:
    """Where nothing is imitated, an `output` may as well be what a test expects, of any type."""
    if type(value) is list:
        return bool(value) and type(value[0]) is dict and ("role" in value[0] or "from" in value[0])
    return type(value) is str and bool(value.strip())


def _replied(prompt: Content, response: Content) -> dict[str, Any]:
    if isinstance(response, str):
        return {"prompt": prompt, "response": response, "answer": response}
    said = [message["content"] for message in response if message["role"] == "assistant"]
    return {"prompt": prompt, "response": response, "answer": (said[-1] or None) if said else None}


def _split_pair(chosen: Content, rejected: Content, field: str) -> tuple[Content, Content, Content]:
    """The prompt is what both start with, up to the last whole word or the last turn before they part."""
    cut = 0
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = commonprefix([chosen, rejected])  # noqa: RUF071
        if TRANSCRIPT_TURN in shared:
            cut = shared.rindex(TRANSCRIPT_TURN) + len(TRANSCRIPT_TURN)
        elif last_word := re.match(r"\S*\s+", shared[::-1]):
            cut = len(shared) - last_word.end()
        else:  # Chinese and Japanese have no spaces.
            cut = 0 if shared.isascii() else min(len(shared), len(chosen) - 1, len(rejected) - 1)
    elif isinstance(chosen, list) and isinstance(rejected, list):
        for place, (ours, theirs) in enumerate(zip(chosen, rejected)):
            if ours["role"] == theirs["role"] == "assistant":
                cut = place
            if ours != theirs:
                cut = place if cut == place else 0
                break
    if not cut:
        raise BadRow("the two replies do not start with one prompt. Give the prompt a column of its own.", field)
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _data_source(cell: Cell) -> str | dict[str, float]:
    if type(cell.value) in (str, int):
        return str(cell.value)
    if type(cell.value) is dict:
        weights = {str(name): weight for name, weight in cell.value.items() if weight is not None}
        if weights and all(type(w) in (int, float) and abs(w) < 1e300 for w in weights.values()):
            return weights
    raise BadRow(f'expected a name, or weights such as {{"math": 0.7}}, but found {cell.value!r:.60}.', cell.field)
