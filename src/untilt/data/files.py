"""Reads one file into rows."""

import gzip
import io
import re
import zlib
from collections.abc import Collection
from pathlib import Path

lazy from pyarrow import ArrowException, BufferReader, parquet

from untilt.errors import InputError, first_line

from .json_records import json_rows
from .row import Row
from .source import SUFFIXES, suffix
from .tables import TITLE_LINES, filled, is_header, split_lines, table_rows
from .workbooks import sheet_lines

MAX_TEXT_HEADER = 1000
CODE_FENCE = re.compile(r"```\w*(\n.*\n)```\s*+", re.DOTALL)


def read_file(path: Path, key_columns: Collection[str], notes: list[str], sheet: str | None = None) -> list[Row]:
    """Rows of a file. A header is known by having one of `key_columns`. What is skipped is told in `notes`."""
    if suffix(path) not in SUFFIXES:
        raise InputError(
            f"{path.name}: unknown file type. Save it as one of {', '.join(SUFFIXES)}, each gzipped or not."
        )
    if suffix(path) == ".parquet":
        return _parquet(path)
    if suffix(path) == ".xlsx":
        return table_rows(
            path.name, sheet_lines(path, _read_bytes(path), sheet, key_columns, notes), key_columns, notes
        )
    text = read_text(path)
    text = fenced[1] if (fenced := CODE_FENCE.fullmatch(text)) else text
    if suffix(path) in (".csv", ".tsv"):
        return table_rows(path.name, split_lines(path, text, key_columns), key_columns, notes)
    if suffix(path) in (".txt", ".raw"):
        return _plain(path, text, key_columns, notes)
    return list(json_rows(path.name, text, key_columns))


def read_text(path: Path) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(_read_bytes(path)), encoding="utf-8-sig").read()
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
    try:
        records = parquet.read_table(BufferReader(_read_bytes(path))).to_pylist()
    except (ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {first_line(error)}") from None
    return [Row.of(record, path.name, f"row {number}") for number, record in enumerate(records, start=1)]


def _plain(path: Path, text: str, key_columns: Collection[str], notes: list[str]) -> list[Row]:
    """One example a line, unless it has a header: Excel saves tables as .txt too."""
    lines = filled((number, [line]) for number, line in enumerate(text.split("\n"), start=1))
    for _, [line] in lines[: TITLE_LINES + 1]:
        # In prose, a space follows the mark.
        if is_header(cells := re.split(r"\t|[,;|](?! )", line), key_columns) and len(line) < MAX_TEXT_HEADER:
            return table_rows(
                path.name, split_lines(path, text, key_columns) if cells[1:] else lines, key_columns, notes
            )
    numbers = [number for number, _ in lines]
    if (
        len(numbers) > 2
        and numbers[1] > numbers[0] + 1
        and numbers[-1] - numbers[1] == len(numbers) - 2
        and not re.search(r"[.?!}\]]|\{", lines[0][1][0])
    ):
        notes.append(f"{path.name}: line {lines.pop(0)[0]} was taken as a title, since it alone stands apart.")
    return [Row.of(line, path.name, f"line {number}") for number, [line] in lines]
