"""Readers for JSON Lines, JSON, Parquet and Arrow, and the choice of a reader by the file's name."""

import gzip
import io
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from jiter import from_json

from sapwood.data.columns import Keys
from sapwood.data.rows import (
    MAX_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    BadFile,
    BadRow,
    Numbered,
    bounded_lines,
    without_padding,
)
from sapwood.data.spreadsheets import read_spreadsheet

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
MAX_DOCUMENT_BYTES = 1 << 30
MAX_EXPANSION, ALWAYS_UNPACKED_BYTES = 200, 32 << 20
"""Rows that differ do not compress this well, even if they share a long start."""
BATCH_ROWS, BATCH_BYTES = 1024, 64 << 20


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, keys: Keys) -> Numbered:
    form = format_of(path)
    if form not in FORMATS:
        raise BadFile(f"cannot read this kind of file. Save it as one of {', '.join(FORMATS)}.")
    try:
        with _BoundedGzip(path) if path.suffix.lower() == ".gz" else path.open("rb") as binary:
            if form in (".parquet", ".arrow"):
                yield from _read_arrow(binary, form)
                return
            with io.TextIOWrapper(binary, encoding="utf-8-sig") as text:
                yield from read_spreadsheet(text, form, keys) if form in (".csv", ".tsv") else _read_json(text, form)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise BadFile(f"is not UTF-8 text, near {near!r}. Save it as UTF-8 (in Excel, as 'CSV UTF-8').") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BadFile(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from error


class _BoundedGzip(gzip.GzipFile):
    def read1(self, size: int = -1) -> bytes:
        """Text is read through here."""
        content = super().read1(size)
        if self.tell() > max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * self.myfileobj.tell()):  # type: ignore[union-attr]
            raise BadFile(f"expands to over {MAX_EXPANSION} times its size. If that is right, unpack it first.")
        return content


def rows_within(whole: Mapping[str, Any]) -> list[Any]:
    """The rows of one mapping: it is a wrapper such as {"data": [...]}, a table of columns, or a single row."""
    tables = {
        name: value
        for name, value in whole.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and not {"role", "from"} & value[0].keys()
    }
    columns = list(whole.values())
    is_table = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if is_table and len(tables) < len(columns):
        conversation = any(column and isinstance(column[0], dict) and "role" in column[0] for column in columns)
        return [whole] if conversation else [dict(zip(whole, cells)) for cells in zip(*columns)]
    if len(tables) > 1:
        raise BadFile(f"holds several lists of rows ({', '.join(tables)}). Give each on its own.")
    tables.pop("tools", None)
    return next(iter(tables.values()), [whole])


def _read_json(text: TextIO, form: str) -> Numbered:
    if _is_one_document(text, form):
        yield from enumerate(_document_rows(text), 1)
        return
    for number, line in enumerate(bounded_lines(text), 1):
        if not line.isspace():
            try:
                yield number, _parsed(line.lstrip("\ufeff").rstrip().encode())
            except ValueError as error:
                yield (
                    number,
                    BadRow(_json_problem(error, "Write one whole object on each line.").replace("line 1 ", "")),
                )


def _is_one_document(text: TextIO, form: str) -> bool:
    """People keep JSON Lines in .json files and arrays in .jsonl files, so the first lines have a say."""
    pieces = iter(lambda: text.readline(1 << 24), "")
    first, second = [*islice((line for line in pieces if not line.isspace()), 2), "", ""][:2]
    text.seek(0)
    ends = first.lstrip()[:1] + first.rstrip()[-1:]
    if not first or (second and first.endswith("\n") and ends in ("{}", "[]")):
        return False
    return form == ".json" or ends.startswith("[")


def _document_rows(text: TextIO) -> list[Any]:
    content = text.read(MAX_DOCUMENT_BYTES + 1).encode()
    if len(content) > MAX_DOCUMENT_BYTES:
        raise BadFile("one JSON document may have 1 GiB at most. Save it as JSON Lines.")
    try:
        document = _parsed(content)
    except ValueError as error:
        raise BadFile(_json_problem(error, "Expected one array of objects, or one object on each line.")) from error
    if isinstance(document, dict):
        return rows_within(document)
    return document if isinstance(document, list) else [document]


def _parsed(content: bytes) -> Any:
    return from_json(content, cache_mode="keys", catch_duplicate_keys=True)


def _json_problem(error: ValueError, fix: str) -> str:
    if repeated := str(error).partition("Detected duplicate key ")[2]:
        return f"an object repeats the key {repeated}. Keep one of the two."
    return TOO_DEEP if "recursion limit" in str(error) else f"is not valid JSON ({error}). {fix}"


def _read_arrow(file: Any, form: str) -> Numbered:
    import pyarrow
    import pyarrow.parquet

    try:
        if form == ".parquet":
            batches = _parquet_batches(pyarrow.parquet.ParquetFile(file))
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from enumerate((row for batch in batches for row in _batch_rows(batch)), 1)
    except pyarrow.ArrowException as error:
        raise BadFile(f"is not a readable {form} file: {error}") from error


def _parquet_batches(table: Any) -> Iterator[Any]:
    """A few bytes can stand for gigabytes, so sizes are looked at before much is unpacked."""
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        if group.total_byte_size > max(group.num_rows, 1) * MAX_ROW_BYTES:
            raise BadFile(TOO_LARGE)
    for first in islice(table.iter_batches(1), 1):
        yield from table.iter_batches(max(1, min(BATCH_ROWS, BATCH_BYTES // (first.nbytes + 1))))


def _batch_rows(batch: Any) -> Iterator[dict[str, Any]]:
    padded = [field.name for field in batch.schema if "list<" in str(field.type) and "struct<" in str(field.type)]
    has_maps = any("map<" in str(field.type) for field in batch.schema)  # The option is slow, so only where it counts.
    for row in batch.to_pylist(maps_as_pydicts="lossy" if has_maps else None):
        for name in padded:
            row[name] = without_padding(row[name])
        yield row
