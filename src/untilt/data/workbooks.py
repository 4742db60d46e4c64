"""The lines of an Excel workbook's table, with each cell as Excel shows it."""

import io
from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

lazy from openpyxl import load_workbook

from untilt.errors import InputError, first_line

from .row import Unusable, is_blank
from .tables import Line, header_index


def sheet_lines(
    path: Path, content: bytes, name: str | None, key_columns: Collection[str], notes: list[str]
) -> list[Line]:
    try:
        values, formulas = (load_workbook(io.BytesIO(content), data_only=only) for only in (True, False))
        sheets = {sheet.title: _lines(sheet, formulas[sheet.title]) for sheet in values.worksheets}
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{path.name} is not a readable Excel workbook: {first_line(error)}. Save it as .xlsx, without a password."
        ) from None
    if name in sheets:
        return sheets[name]
    used = [title for title, lines in sheets.items() if lines]
    tables = [title for title in used if header_index(sheets[title], key_columns) is not None] or used
    if name is not None or len(tables) > 1:
        raise InputError(f"{path.name} has the sheets {', '.join(used)}. Choose one with `subset: NAME`.")
    if len(used) > 1:
        notes.append(f"{path.name}: of the sheets {', '.join(used)}, only {tables[0]} has a header and was read.")
    return sheets[tables[0]] if tables else []


def _lines(sheet: Any, formulas: Any) -> list[Line]:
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
