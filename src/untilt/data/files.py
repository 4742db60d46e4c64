"""Reads one file into rows."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from untilt.data.row import Row, column_name, is_blank
from untilt.data.source import SUFFIXES, suffix
from untilt.errors import InputError, first_line

Line = tuple[int, list[Any]]

SEPARATORS = ",\t;|"
LINES_SAMPLED = 50
MAX_JSON_DEPTH = 4


def read_file(path: Path, key_columns: Collection[str], notes: list[str], sheet: str | None = None) -> list[Row]:
    """Rows of a file. A header is known by having one of `key_columns`. What is skipped is told in `notes`."""
    match suffix(path):
        case ".csv" | ".tsv":
            return _table(path.name, _split(path.name, read_text(path), key_columns), key_columns, notes)
        case ".xlsx":
            return _table(path.name, _sheet(path, sheet), key_columns, notes)
        case ".json" | ".jsonl" | ".ndjson":
            return list(_json(path.name, read_text(path), key_columns))
        case ".parquet":
            return _parquet(path)
        case ".txt" | ".raw":
            lines = enumerate(read_text(path).splitlines(), start=1)
            return [Row.of(line, path.name, f"line {number}") for number, line in lines if line.strip()]
    raise InputError(f"{path.name}: unknown file type. untilt reads {', '.join(SUFFIXES)}, each gzipped or not.")


def read_text(path: Path) -> str:
    try:
        text = _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text (byte {error.start}). Save it again as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path.name} is not UTF-8 text (it has null bytes). Save it again as UTF-8.")
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from None


def _parquet(path: Path) -> list[Row]:
    from pyarrow import ArrowException, BufferReader, parquet

    try:
        records = parquet.read_table(BufferReader(_read_bytes(path))).to_pylist()
    except (ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {first_line(error)}") from None
    return [Row.of(record, path.name, f"row {number}") for number, record in enumerate(records, start=1)]


def _sheet(path: Path, name: str | None) -> list[Line]:
    from openpyxl import load_workbook

    try:
        book = load_workbook(io.BytesIO(_read_bytes(path)), data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{path.name} is not a readable Excel workbook: {first_line(error)}") from None
    sheets = {
        sheet.title: _filled(enumerate(([*map(_as_shown, cells)] for cells in sheet.rows), start=1))
        for sheet in book.worksheets
    }
    used = [title for title, lines in sheets.items() if lines]
    if name not in sheets and (name is not None or len(used) > 1):
        raise InputError(f"{path.name} has the sheets {', '.join(used)}. Choose one with `subset: NAME`.")
    return sheets[name or used[0]] if used else []


def _as_shown(cell: Any) -> Any:
    """Excel stores 10% as 0.1, and a day as its midnight."""
    if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
        return f"{100 * cell.value:.10g}%"
    return cell.value.isoformat(" ").removesuffix(" 00:00:00") if isinstance(cell.value, datetime) else cell.value


def _filled(lines: Iterator[Line]) -> list[Line]:
    return [(number, cells) for number, cells in lines if _width(cells)]


def _width(cells: list[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _split(file: str, text: str, key_columns: Collection[str]) -> list[Line]:
    def parse(separator: str, strict: bool) -> Iterator[Line]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{file}, line {start}: {error}. Check the quotation marks.") from None

    def fit(separator: str) -> tuple[bool, int]:
        """Whether the separator reveals a header, and how many lines it cuts alike."""
        sample: list[list[str]] = []
        with suppress(InputError):
            sample = [cells for _, cells in _filled(islice(parse(separator, strict=False), LINES_SAMPLED))]
        counts = Counter(len(cells) for cells in sample if len(cells) > 1)
        return any(len(cells) > 1 and _is_header(cells, key_columns) for cells in sample), max(
            counts.values(), default=0
        )

    return _filled(parse(max(SEPARATORS, key=fit), strict=True))


def _is_header(cells: list[Any], key_columns: Collection[str]) -> bool:
    return any(column_name(cell) in key_columns for cell in cells)


def _table(file: str, lines: list[Line], key_columns: Collection[str], notes: list[str]) -> list[Row]:
    if not lines:
        return []
    widths = [_width(cells) for _, cells in lines[:LINES_SAMPLED]]
    usual = Counter(reversed(widths)).most_common(1)[0][0]
    # A title is narrower than the table under it.
    body = next(index for index, width in enumerate(widths) if width >= usual)
    headed = [
        index
        for index in range(body + 1)
        if widths[index] >= min(usual, 2) and _is_header(lines[index][1], key_columns)
    ]
    top = headed[0] if headed else next(index for index, width in enumerate(widths) if width >= min(usual, 3))
    if top:
        notes.append(f"{file}: what stands above line {lines[top][0]} was taken as a title.")
    if not headed:
        return [Row.of(cells, file, f"line {number}") for number, cells in lines[top:]]
    header = lines[top][1]
    names = [column_name(cell) if not is_blank(cell) else None for cell in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{file}, line {lines[top][0]}: the column '{twice[0]}' is there twice.")
    return [_named(file, number, cells, names) for number, cells in lines[top + 1 :] if cells != header]


def _named(file: str, number: int, cells: list[Any], names: list[str | None]) -> Row:
    last = max(index for index, name in enumerate(names) if name)
    if _width(cells[last + 1 :]):
        raise InputError(
            f"{file}, line {number}: more cells than the header has names. Put text with a separator in quotes."
        )
    padded = zip(names, [*cells, *[None] * len(names)], strict=False)
    unreached = tuple(name for name in names[len(cells) :] if name)
    return Row({name: cell for name, cell in padded if name}, file, f"line {number}", unreached)


def _json(file: str, text: str, key_columns: Collection[str]) -> Iterator[Row]:
    """JSON and JSON Lines alike: a file is a run of values."""
    values, decoder, next_value = [], json.JSONDecoder(), re.compile(r"\S")
    end = counted = 0
    line = 1
    try:
        while start := next_value.search(text, end):
            line, counted = line + text.count("\n", counted, start.start()), start.start()
            value, end = decoder.raw_decode(text, counted)
            values.append((f"line {line}", value))
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{file}: not usable JSON ({first_line(error)}).") from None
    for place, record in _records(file, values[0][1], key_columns) if len(values) == 1 else values:
        yield Row.of(record, file, place)


def _records(file: str, value: Any, key_columns: Collection[str], depth: int = 0) -> list[tuple[str, Any]]:
    """Finds the records in one JSON value: a list, a map by id, a map of columns, or one of those in a wrapper."""
    if isinstance(value, list):
        return [(f"record {number}", record) for number, record in enumerate(value, start=1)]
    if not isinstance(value, dict) or depth > MAX_JSON_DEPTH:
        return [("record 1", value)]
    inner = {name: part for name, part in value.items() if isinstance(part, list | dict)}
    only_containers = len(inner) == len(value)
    if _is_header(list(value), key_columns):
        if not only_containers or len({(type(part), len(part)) for part in inner.values()}) > 1:
            return [("record 1", value)]
        columns = [part.values() if isinstance(part, dict) else part for part in inner.values()]
        return _records(
            file, [dict(zip(inner, cells, strict=True)) for cells in zip(*columns, strict=True)], key_columns
        )
    if only_containers and any(
        isinstance(part, dict) and _is_header(list(part), key_columns) for part in inner.values()
    ):
        return [(f"record {name}", record) for name, record in inner.items()]
    found = {name: _records(file, part, key_columns, depth + 1) for name, part in inner.items()}
    tables = {
        name: records
        for name, records in found.items()
        if records and isinstance(records[0][1], dict) and _is_header(list(records[0][1]), key_columns)
    }
    if len(tables) <= 1:
        return next(iter(tables.values()), [("record 1", value)])
    return [
        (f"{name} {place}", {"split": name, **record}) for name, records in tables.items() for place, record in records
    ]
