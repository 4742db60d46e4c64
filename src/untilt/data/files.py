"""Reads one file into rows."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from untilt.data.row import Row, Unusable, column_name, is_blank
from untilt.data.source import SUFFIXES, suffix
from untilt.errors import InputError, first_line

Line = tuple[int, list[Any]]

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\0"
LINES_SAMPLED = 50
TITLE_LINES = 4
MAX_TEXT_HEADER = 1000
MAX_JSON_DEPTH = 4
TOTAL = re.compile(r"(grand )?(totals?|sum):?[ ,;\t]+[-\d][-\d.,% ]*", re.IGNORECASE)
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
        return _table(path.name, _sheet(path, sheet, key_columns, notes), key_columns, notes)
    text = read_text(path)
    text = fenced[1] if (fenced := CODE_FENCE.fullmatch(text)) else text
    if suffix(path) in (".csv", ".tsv"):
        return _table(path.name, _split(path, text, key_columns), key_columns, notes)
    if suffix(path) in (".txt", ".raw"):
        return _plain(path, text, key_columns, notes)
    return list(_json(path.name, text, key_columns))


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
    from pyarrow import ArrowException, BufferReader, parquet

    try:
        records = parquet.read_table(BufferReader(_read_bytes(path))).to_pylist()
    except (ArrowException, OSError) as error:
        raise InputError(f"{path.name} is not a readable Parquet file: {first_line(error)}") from None
    return [Row.of(record, path.name, f"row {number}") for number, record in enumerate(records, start=1)]


def _plain(path: Path, text: str, key_columns: Collection[str], notes: list[str]) -> list[Row]:
    """One example a line, unless it has a header: Excel saves tables as .txt too."""
    lines = _filled((number, [line]) for number, line in enumerate(text.split("\n"), start=1))
    for _, [line] in lines[: TITLE_LINES + 1]:
        # In prose, a space follows the mark.
        if _is_header(cells := re.split(r"\t|[,;|](?! )", line), key_columns) and len(line) < MAX_TEXT_HEADER:
            return _table(path.name, _split(path, text, key_columns) if cells[1:] else lines, key_columns, notes)
    return [Row.of(line, path.name, f"line {number}") for number, [line] in lines]


def _sheet(path: Path, name: str | None, key_columns: Collection[str], notes: list[str]) -> list[Line]:
    from openpyxl import load_workbook

    content = _read_bytes(path)
    try:
        values, formulas = (load_workbook(io.BytesIO(content), data_only=only) for only in (True, False))
        sheets = {sheet.title: _sheet_lines(sheet, formulas[sheet.title]) for sheet in values.worksheets}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{path.name} is not a readable Excel workbook: {first_line(error)}. Save it as .xlsx, without a password."
        ) from None
    if name in sheets:
        return sheets[name]
    used = [title for title, lines in sheets.items() if lines]
    tables = [title for title in used if _header_index(sheets[title], key_columns) is not None] or used
    if name is not None or len(tables) > 1:
        raise InputError(f"{path.name} has the sheets {', '.join(used)}. Choose one with `subset: NAME`.")
    if len(used) > 1:
        notes.append(f"{path.name}: of the sheets {', '.join(used)}, only {tables[0]} has a header and was read.")
    return sheets[tables[0]] if tables else []


def _sheet_lines(sheet: Any, formulas: Any) -> list[Line]:
    rows: dict[int, dict[int, Any]] = defaultdict(dict)
    # `sheet.rows` would make up every cell as far as the last formatted one, which may be in row 1,048,576.
    for (row, column), cell in sheet._cells.items():
        if not is_blank(value := _as_shown(cell, formulas.cell(row, column))):
            rows[row][column] = value
    for merged in sheet.merged_cells.ranges:
        if merged.min_col in (top := rows.get(merged.min_row, {})):
            for row in range(merged.min_row, merged.max_row + 1):
                rows[row][merged.min_col] = top[merged.min_col]
    columns = range(1, max(map(max, rows.values()), default=0) + 1)
    return [(number, [rows[number].get(column) for column in columns]) for number in sorted(rows)]


def _as_shown(cell: Any, formula: Any) -> Any:
    """Excel stores 10% as 0.1, 007 as 7, and a day as its midnight."""
    match cell.value:
        case None if formula.data_type == "f" and cell.data_type == "n":
            return Unusable("is a formula whose result was not saved. Open the workbook in Excel and save it again.")
        case error if cell.data_type == "e":
            return Unusable(f"holds the error {error}.")
        case int() | float() as number if cell.number_format.endswith("%"):
            return f"{100 * number:.10g}%"
        case int() as number if set(cell.number_format) == {"0"}:
            return f"{number:0{len(cell.number_format)}}"
        case float() as number:
            return float(f"{number:.15g}")
        case datetime() as moment:
            return moment.isoformat(" ").removesuffix(" 00:00:00")
        case str() as text:
            return text.replace("_x000D_", "\r")
    return cell.value


def _filled(lines: Iterator[Line]) -> list[Line]:
    return [(number, cells) for number, cells in lines if _width(cells)]


def _width(cells: list[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _split(path: Path, text: str, key_columns: Collection[str]) -> list[Line]:
    def parse(separator: str, strict: bool) -> Iterator[Line]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{path.name}, line {start}: {error}. Check the quotation marks.") from None

    def fit(separator: str) -> tuple[bool, bool, int]:
        """Whether it reveals a header of several columns, or of one, and how many lines it cuts alike."""
        sample: list[list[str]] = []
        with suppress(InputError):
            sample = [cells for _, cells in _filled(islice(parse(separator, strict=False), LINES_SAMPLED))]
        if separator == NO_SEPARATOR:
            headed = any(_is_header(cells, key_columns) for cells in sample[: TITLE_LINES + 1])
            return False, headed, 0
        cut = [cells for cells in sample if len(cells) > 1]
        alike = max(Counter(map(len, cut)).values(), default=0)
        # Commas in a few lines, or in a .tsv, are punctuation.
        likely = 2 * len(cut) > len(sample) and (separator == "\t" or suffix(path) != ".tsv")
        return any(_is_header(cells, key_columns) for cells in cut), False, alike * likely

    csv.field_size_limit(2**31 - 1)  # `Row` has the limit that counts
    if declared := re.match(rf'"?sep=([{SEPARATORS}])"?[{SEPARATORS}]*(?=\n)', text, re.IGNORECASE):
        text = text[declared.end() :]
    return _filled(parse(declared[1] if declared else max(NO_SEPARATOR + SEPARATORS, key=fit), strict=True))


def _is_header(cells: list[Any], key_columns: Collection[str]) -> bool:
    return any(column_name(cell) in key_columns for cell in cells)


def _widths(lines: list[Line]) -> tuple[list[int], int]:
    """Those of the first lines, and the usual one."""
    widths = [_width(cells) for _, cells in lines[:LINES_SAMPLED]]
    return widths, Counter(reversed(widths)).most_common(1)[0][0]


def _header_index(lines: list[Line], key_columns: Collection[str]) -> int | None:
    widths, usual = _widths(lines)
    # A title is narrower than the table under it, unless that is narrow itself.
    body = next(index for index, width in enumerate(widths) if width >= usual)
    known = [
        sum(column_name(cell) in key_columns for cell in cells) * (width >= min(usual, 2))
        for (_, cells), width in zip(lines[: max(body, TITLE_LINES * (usual < 4)) + 1], widths, strict=False)
    ]
    return known.index(max(known)) if any(known) else None


def _table(file: str, lines: list[Line], key_columns: Collection[str], notes: list[str]) -> list[Row]:
    if len(lines) > 1 and TOTAL.fullmatch(" ".join(str(cell) for cell in lines[-1][1] if not is_blank(cell))):
        notes.append(f"{file}: line {lines.pop()[0]} was taken as a total and left out.")
    if not lines:
        return []
    (widths, usual), headed = _widths(lines), _header_index(lines, key_columns)
    top = next(index for index, width in enumerate(widths) if width >= min(usual, 3)) if headed is None else headed
    if top:
        notes.append(f"{file}: what stands above line {lines[top][0]} was taken as a title.")
    if headed is None:
        return [Row.of(cells, file, f"line {number}") for number, cells in lines[top:]]
    header = lines[top][1]
    names = [column_name(cell) if not is_blank(cell) else None for cell in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{file}, line {lines[top][0]}: the column '{twice[0]}' is there twice.")
    # Where files were joined, the header may come again behind a byte-order mark.
    rows = [
        _named(file, number, cells, names)
        for number, cells in lines[top + 1 :]
        if cells[1:] != header[1:] or column_name(cells[0]) != column_name(header[0])
    ]
    if repeats := len(lines) - top - 1 - len(rows):
        notes.append(f"{file}: lines that repeat the header were left out: {repeats:,}.")
    return rows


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
    values, decoder, next_value = [], json.JSONDecoder(object_pairs_hook=_without_repeats), re.compile(r"\S")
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
        raise InputError(f"{file}, line {line}: not usable JSON ({first_line(error)}).") from None
    for place, record in _records(file, values[0][1], key_columns) if len(values) == 1 else values:
        yield Row.of(record, file, place)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]:.60}' is there twice")
    return record


def _records(file: str, value: Any, key_columns: Collection[str], depth: int = 0) -> list[tuple[str, Any]]:
    """Finds the records in one JSON value: a list, a map by id, a map of columns, or one of those in a wrapper."""
    if isinstance(value, list):
        return [(f"record {number}", record) for number, record in enumerate(value, start=1)]
    if not isinstance(value, dict) or depth > MAX_JSON_DEPTH:
        return [("record 1", value)]
    inner = {name: part for name, part in value.items() if isinstance(part, list | dict)}
    only_containers = len(inner) == len(value)
    if _is_header(list(value), key_columns):
        is_grid = "templates" in map(column_name, value)  # with `subjects`, which may happen to be as many
        if is_grid or not only_containers or len({(type(part), len(part)) for part in inner.values()}) > 1:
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
        if any(isinstance(record, dict) and _is_header(list(record), key_columns) for _, record in records)
    }
    if len(tables) <= 1:
        return next(iter(tables.values()), [("record 1", value)])
    return [
        (f"{name} {place}", {"split": name, **record} if isinstance(record, dict) else record)
        for name, records in tables.items()
        for place, record in records
    ]
