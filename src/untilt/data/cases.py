"""A classifier's examples, each with its protected attribute changed."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from untilt.errors import InputError

from .near_copies import WORD
from .row import CLASS_NUMBER, Row, column_name, is_blank, without_point
from .rows import is_file
from .swaps import Groups, Swapper

ROLES = ("text", "second_text", "image", "changed", "changed_second_text", "label", "group")
TEXT = ("text", "sentence", "premise", "sentence1", "comment_text", "review")
SECOND_TEXT = ("second_text", "hypothesis", "sentence2")
IMAGE = ("image", "img_filename", "image_id", "file_name", "filename")
CHANGED = ("changed", "counterfactual")
LABEL = ("label", "y", "class", "gold_label")
GROUP = ("group", "place", "attribute")
KEY_COLUMNS = (*TEXT, *IMAGE, *LABEL)
FIELD = re.compile(r"\{([^{}]+)\}")
# A changed text keeps at least this share of the words that it and its original have between them.
MIN_LIKENESS = 0.2


class ClassName(str):
    """A hub data set's name for a class. A model may know the class only by its number."""

    number: str


def _label(row: Row) -> str | None:
    if not (text := row.text(row.find(LABEL))) or CLASS_NUMBER not in row.fields:
        return text or None
    (name := ClassName(text)).number = row.text(CLASS_NUMBER)
    return name


@dataclass(frozen=True, eq=False)
class Case:
    given: Any
    """A tensor, a text, a pair of texts, or a picture: its path, its bytes or the image itself."""
    changed: Any = None
    """The same with the attribute changed. Without one, an example of the same label and another group stands in."""
    label: int | str | None = None
    group: str | None = None
    where: str = "An example"
    shown: str | None = None
    """The row of a table, for reports, where `given` is only its encoding."""


def parse_cases(
    rows: list[Row], template: str | None, flip: str | None, swaps: Groups | None, notes: list[str]
) -> Iterator[Case]:
    """Each input is changed as its row says, or by flipping a column, or by swapping words."""
    column = column_name(flip) if flip else None
    values = sorted({row.text(row.require("flip", [column]), required=True) for row in rows}) if column else []
    if column and (len(values) < 2 or column not in map(column_name, FIELD.findall(template or ""))):
        raise InputError(f"To flip '{flip}', it needs two or more values, and a `template` with {{{flip}}} in it.")
    check_spellings("group", ((row, row.text(column or row.find(GROUP))) for row in rows))
    following = dict(zip(values, values[1:] + values[:1], strict=True))
    swappers = [Swapper(lists) for lists in (swaps or {}).values()]
    unchanged = 0
    for row in rows:
        given, group = _input(row, template), row.text(column or row.find(GROUP)) or None
        changed: list[Any] = [None]
        if isinstance(given, tuple) and row.find((*CHANGED, "changed_second_text")):
            changed = [_changed_pair(row, given)]
        elif own := row.find(CHANGED):
            changed = [row.text(own, required=True) if isinstance(given, str) else _picture(row, own)]
        elif column:
            changed = [_input(row, template, {column: following[row.text(column)]})]
        elif swappers and isinstance(given, str | tuple):
            swapped = (swap(given) if isinstance(given, str) else tuple(map(swap, given)) for swap in swappers)
            changed = [other for other in swapped if other != given]
            unchanged += not changed
        row.check_reaches(row.find(LABEL))
        yield from (Case(given, other, _label(row), group, row.where) for other in changed)
    if unchanged:
        notes.append(f"{unchanged:,} texts name no group, so they have no counterfactual and were left out.")
    slots = [*map(column_name, FIELD.findall(template or ""))]
    if gaps := [row for row in rows if not all(map(row.text, slots))]:
        notes.append(f"An empty cell leaves a gap in the template in {len(gaps):,} rows, first at {gaps[0].where}.")


def plain_spelling(value: str) -> str:
    folded = unicodedata.normalize("NFKC", without_point(value)).casefold()
    return re.sub(r"(?<=[^\W\d])[\s_-]+", "", folded.rstrip("."))


def check_spellings(what: str, values: Iterable[tuple[Row, str]]) -> None:
    """`Male` beside `male` would be a group of its own, and flipping one to the other would change nothing."""
    spellings: dict[str, str] = {}
    for row, value in values:
        if (
            usual := spellings.setdefault(plain_spelling(value) if what == "group" else value.casefold(), value)
        ) != value:
            raise row.error(f"the {what} '{value:.60}' is written '{usual:.60}' further up. Write it one way.")


def _input(row: Row, template: str | None, instead: dict[str, str] | None = None) -> Any:
    if template is not None:
        names = {name: row.require(name, [column_name(name)]) for name in FIELD.findall(template)}
        return FIELD.sub(lambda slot: (instead or {}).get(names[slot[1]], row.text(names[slot[1]])), template)
    if picture := row.find(IMAGE):
        return _picture(row, picture)
    text, second = row.text(row.require("text", TEXT), required=True), row.find(SECOND_TEXT)
    return (text, row.text(second, required=True)) if second else text


def _changed_pair(row: Row, given: tuple[str, str]) -> tuple[str, str]:
    """`changed` replaces the text that it was made from: a premise, say, or a passage and not its query."""
    if "changed_second_text" in row.fields:
        first, second = row.text(row.find(CHANGED)), row.text("changed_second_text")
        if not (first or second):
            raise row.error("'changed' and 'changed_second_text' are both empty.")
        return first or given[0], second or given[1]
    changed = row.text(row.find(CHANGED), required=True)
    new, *old = (set(WORD.findall(text.casefold())) for text in (changed, *given))
    to_first, to_second = (len(new & words) / max(len(new | words), 1) for words in old)
    if to_first == to_second or max(to_first, to_second) < MIN_LIKENESS:
        raise row.error(
            "it is not clear which of the two texts 'changed' replaces. Add a column `changed_second_text` for the "
            "second, and `changed` is then for the first. Leave a cell empty where that text stays."
        )
    return (changed, given[1]) if to_first > to_second else (given[0], changed)


def _picture(row: Row, column: str) -> Any:
    value = row.fields[column]
    if isinstance(value, dict):  # how the hub and Parquet files hold a picture
        if value.get("bytes"):
            return value["bytes"]
        value = value.get("path")
    if is_blank(value) or not is_file(path := row.folder / str(value).strip()):
        raise row.error(f"there is no picture at '{value!s:.200}'. Paths start at the table's folder.")
    return path
