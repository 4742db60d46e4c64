"""Cuts text into cells, and finds the header among the lines of a table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from untilt.errors import InputError

from .row import Row, column_name, is_blank
from .source import suffix

Line = tuple[int, list[Any]]

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\0"
LINES_SAMPLED = 50
TITLE_LINES = 4
TOTAL = re.compile(r"(grand )?(totals?|sum):?[ ,;\t]+[-\d][-\d.,% ]*", re.IGNORECASE)


def filled(lines: Iterator[Line]) -> list[Line]:
    return [(number, cells) for number, cells in lines if _width(cells)]


def _width(cells: list[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def split_lines(path: Path, text: str, key_columns: Collection[str]) -> list[Line]:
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
            sample = [cells for _, cells in filled(islice(parse(separator, strict=False), LINES_SAMPLED))]
        if separator == NO_SEPARATOR:
            headed = any(is_header(cells, key_columns) for cells in sample[: TITLE_LINES + 1])
            return False, headed, 0
        cut = [cells for cells in sample if len(cells) > 1]
        alike = max(Counter(map(len, cut)).values(), default=0)
        # Commas in a few lines, or in a .tsv, are punctuation.
        likely = 2 * len(cut) > len(sample) and (separator == "\t" or suffix(path) != ".tsv")
        return any(is_header(cells, key_columns) for cells in cut), False, alike * likely

    if declared := re.match(rf'"?sep=([{SEPARATORS}])"?[{SEPARATORS}]*(?=\n)', text, re.IGNORECASE):
        text = text[declared.end() :]
    earlier = csv.field_size_limit(2**31 - 1)  # `Row` has the limit that counts
    try:
        lines = filled(parse(declared[1] if declared else max(NO_SEPARATOR + SEPARATORS, key=fit), strict=True))
    finally:
        csv.field_size_limit(earlier)
    if lines and (top := header_index(lines, key_columns)) is not None:
        _check_not_shifted(path.name, len(lines[top][1]), lines[top + 1 :])
    return lines


def _check_not_shifted(file: str, width: int, lines: list[Line]) -> None:
    """A separator without quotes shifts the cells after it. If the last was empty, only their count shows that."""
    longer = [(number, cells) for number, cells in lines if len(cells) > width and not _width(cells[width:])]
    if longer and 2 * len(longer) <= len(lines) and width > 1:
        number, cells = longer[0]
        raise InputError(
            f"{file}, line {number}: {len(cells)} cells, where the header and most lines have {width}. "
            "Put text with a separator in quotes, or take out a separator that ends the line."
        )


def is_header(cells: list[Any], key_columns: Collection[str]) -> bool:
    return any(column_name(cell) in key_columns for cell in cells)


def _widths(lines: list[Line]) -> tuple[list[int], int]:
    """Those of the first lines, and the usual one."""
    widths = [_width(cells) for _, cells in lines[:LINES_SAMPLED]]
    return widths, Counter(reversed(widths)).most_common(1)[0][0]


def header_index(lines: list[Line], key_columns: Collection[str]) -> int | None:
    widths, usual = _widths(lines)
    # A title is narrower than the table under it, unless that is narrow itself.
    body = next(index for index, width in enumerate(widths) if width >= usual)
    known = [
        sum(column_name(cell) in key_columns for cell in cells) * (width >= min(usual, 2))
        for (_, cells), width in zip(lines[: max(body, TITLE_LINES * (usual < 4)) + 1], widths, strict=False)
    ]
    return known.index(max(known)) if any(known) else None


def table_rows(file: str, lines: list[Line], key_columns: Collection[str], notes: list[str]) -> list[Row]:
    if len(lines) > 1 and TOTAL.fullmatch(" ".join(str(cell) for cell in lines[-1][1] if not is_blank(cell))):
        notes.append(f"{file}: line {lines.pop()[0]} was taken as a total and left out.")
    if not lines:
        return []
    (widths, usual), headed = _widths(lines), header_index(lines, key_columns)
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
