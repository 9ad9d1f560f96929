"""CSV and TSV as spreadsheets save them. Every cell stays text, but an empty one is None and messages are a list."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Set
from itertools import islice
from typing import NamedTuple, TextIO

from pydantic_core import from_json

from sapwood.data.columns import KNOWN_NAMES, Keys, normal
from sapwood.data.rows import MAX_ROW_BYTES, TOO_LARGE, BadFile, BadRow, Numbered, Row, bounded_lines

HEADER_WITHIN_LINES = 50
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:.*?["'](system|user|assistant)["']""", re.DOTALL)


class Header(NamedTuple):
    delimiter: str
    number: int
    cells: list[str]


def read_spreadsheet(text: TextIO, form: str, keys: Keys) -> Numbered:
    """Rows are numbered as a spreadsheet shows them, so the header and any title count."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    known = KNOWN_NAMES | {normal(key) for key in keys if key}
    header = _find_header(list(islice(bounded_lines(text), HEADER_WITHIN_LINES)), form, known)
    if header is None:
        return
    names = [cell.strip() for cell in header.cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadFile(f"the header in row {header.number} has the column {repeated[0]!r} twice. Rename one.")
    # A space at the start of a reply is part of it, unless the header shows that the writer pads every cell.
    padded = any(cell.startswith(" ") for cell in header.cells[1:])
    used = [name for name in names if normal(name) in known]
    text.seek(0)
    reader = csv.reader(bounded_lines(text), delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            if number > header.number and "".join(cells).strip() and cells != header.cells:
                yield number, _row(names, cells, header.delimiter, used)
    except csv.Error as error:
        quoting = f'is not valid CSV ({error}). Put the cell in quotes, and write each quote within it as "".'
        yield number + 1, BadRow(TOO_LARGE if "field limit" in str(error) else quoting)


def _row(names: list[str], cells: list[str], delimiter: str, used: list[str]) -> Row | BadRow:
    if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
        return BadRow(
            f"has {len(cells)} cells under {len(names)} columns. Put a cell that holds {delimiter!r} in quotes."
        )
    if len(cells) == 1 and any(names[1:]):
        return BadRow(f"has one cell under {len(names)} columns. If it is a note, remove it; else add {delimiter!r}.")
    cells += [""] * (len(names) - len(cells))
    row: Row = {
        name or f"column {place}": cell or None
        for place, (name, cell) in enumerate(zip(names, cells), 1)
        if name or cell.strip()
    }
    for name in used:
        if _MESSAGES.match(row[name] or ""):  # As text, its brackets and quotes would be the prompt.
            try:
                row[name] = from_json(row[name])
            except ValueError:
                return BadRow("holds messages, but not as JSON. Write them with json.dumps, or use JSON Lines.", name)
    return row


def _find_header(lines: list[str], form: str, known: Set[str]) -> Header | None:
    """The first row that names a known column or, where none does, the first that is as wide as the table."""
    delimiters = "\t,;|" if form == ".tsv" else ",;\t|"
    try:
        tables = {delimiter: list(csv.reader(lines, delimiter=delimiter)) for delimiter in delimiters}
    except csv.Error as error:
        raise BadFile(TOO_LARGE) from error
    candidates = [candidate for delimiter, table in tables.items() for candidate in _rated(delimiter, table, known)]
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _rated(delimiter: str, table: list[list[str]], known: Set[str]) -> Iterator[tuple[tuple[int, ...], Header]]:
    rows = [(number, cells) for number, cells in enumerate(table, 1) if "".join(cells).strip()]
    widths = Counter(len(cells) for _, cells in rows)
    # A name that comes again in its column, such as a kind called "question", is a value.
    repeats = Counter(cell for cells in {tuple(cells) for _, cells in rows} for cell in enumerate(cells))
    for number, cells in rows:
        filled = [cell for cell in enumerate(cells) if cell[1].strip()]
        named = any(normal(cell[1]) in known and repeats[cell] == 1 for cell in filled)
        is_wide, as_wide = len(filled) > 1, widths[len(cells)]
        fits = is_wide and (named or 2 * as_wide > len(rows))
        yield (named, fits, is_wide, -number, len(cells) if named else as_wide), Header(delimiter, number, cells)
