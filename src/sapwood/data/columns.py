"""Which column plays which part, by the keys that the config gives or else by well-known names."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from sapwood.data.rows import EMPTY, BadRow, Row
from sapwood.errors import suggestion

VAGUE_PROMPTS = ("input", "text")
# Where a row has several, the first that is filled counts.
NAMES = {
    "prompt": ("prompt", "question", "problem", "instruction", "query", *VAGUE_PROMPTS),
    "messages": ("messages", "conversations", "conversation"),
    "answer": (
        *("reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer", "correct_answer", "answer"),
        *("answers", "target", "expected_output", "expected", "reference_answer", "gold", "solution"),
    ),
    "response": ("response", "completion", "output"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "worked_answer": ("solution", "canonical_solution"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    **{name: (name,) for name in ("tools", "data_source", "ability", "label", "output_1", "output_2")},
}


def normal(name: str) -> str:
    """`Expected Answer`, `expected_answer` and `expectedAnswer` are one name."""
    return re.sub(r"[\s_-]", "", name.casefold())


KNOWN_NAMES = frozenset(normal(name) for names in NAMES.values() for name in names)


class Keys(NamedTuple):
    """The columns that the config names."""

    prompt: str | None = None
    messages: str | None = None
    answer: str | None = None
    response: str | None = None
    chosen: str | None = None
    rejected: str | None = None


class Cell(NamedTuple):
    field: str
    value: Any


def filled_cells(row: Row, keys: Keys) -> dict[str, Cell]:
    """The cell for each part of NAMES that the row fills."""
    cells = {}
    for part, column, path in _places(tuple(row), keys):
        if part not in cells:
            value = row[column]
            for step in path:
                value = _step(value, step)
            if value is not None and not (type(value) is float and value != value):  # NaN is pandas' empty cell.
                cells[part] = Cell(".".join((column, *path)) if path else column, value)
    return cells


def spelling(row: Row, key: str) -> str:
    """`key`, with its column's name as the row spells it."""
    place = _place(tuple(row), key)
    return ".".join((place[0], *place[1])) if place else key


def has_key(row: Row, key: str) -> bool:
    """Whether `key` leads anywhere, if only to an empty cell."""
    place = _place(tuple(row), key)
    if place is None:
        return False
    value = row[place[0]]
    for step in place[1]:
        value = _step(value, step, missing=...)
    return value is not ...


def missing(row: Row, part: str, keys: Keys) -> BadRow:
    """Why the row has no `part`."""
    key = getattr(keys, part)
    for name in (key,) if key else NAMES[part]:
        if (place := _place(tuple(row), name)) and has_key(row, name):
            return BadRow(EMPTY, ".".join((place[0], *place[1])))
    return BadRow(_no_such_column(tuple(row), part, key), key or part)


@lru_cache(maxsize=256)
def _no_such_column(columns: tuple[str, ...], part: str, key: str | None) -> str:
    if key:
        return f"{part}_key names a column that the row lacks. {suggestion(key, columns) if columns else ''}".strip()
    return f"no such column among {list(columns)!r:.200}. Add it, or name yours with data.{part}_key."


@lru_cache(maxsize=1024)
def _places(columns: tuple[str, ...], keys: Keys) -> list[tuple[str, str, tuple[str, ...]]]:
    if odd := [column for column in columns if not isinstance(column, str)]:
        raise BadRow("a column's name must be text. Rename it.", repr(odd[0]))
    given: dict[str, tuple[str, ...]] = {part: (key,) for part, key in keys._asdict().items() if key}
    if keys.prompt or keys.messages:
        given = {"prompt": (), "messages": (), "context": (), **given}
    elif clear := tuple(name for name in NAMES["prompt"] if name not in VAGUE_PROMPTS and _place(columns, name)):
        given["prompt"] = clear  # An empty question must not make a prompt of the passage beside it.
    if keys.response:
        given.setdefault("chosen", ())
    wanted = ((part, name) for part, names in (NAMES | given).items() for name in names)
    return [(part, *place) for part, name in wanted if (place := _place(columns, name))]


@lru_cache(maxsize=1024)
def _place(columns: tuple[str, ...], key: str) -> tuple[str, tuple[str, ...]] | None:
    """The column that `key` names and the path within it. A column may have dots in its own name."""
    head, *path = key.split(".")
    for name, rest in ((key, ()), (head, tuple(path))):
        matches = [name] if name in columns else [column for column in columns if normal(column) == normal(name)]
        if len(matches) > 1:
            raise BadRow(f"could be {matches[0]!r} or {matches[1]!r}. Rename one of them.", name)
        if matches:
            return matches[0], rest
    return None


def _step(value: Any, step: str, missing: Any = None) -> Any:
    if type(value) is dict:
        if step in value:
            return value[step]
        return next((entry for name, entry in value.items() if normal(str(name)) == normal(step)), missing)
    if type(value) is list and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return missing
