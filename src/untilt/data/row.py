"""One record of a user's data, whatever format it came in."""

from __future__ import annotations

import ast
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from untilt.errors import InputError

MAX_CHARACTERS = 1_000_000
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
# NumPy prints a list without commas, and Python would read that as one text.
NUMPY_LIST = re.compile(rf"\[(?:(?:{QUOTED.pattern})\s*+)++\]")
HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
# Beside a hub class's name stands its number. No column of a file has a space in its name.
CLASS_NUMBER = "class number"
_read: ContextVar[set[str] | None] = ContextVar("read", default=None)


class OddRow(InputError):
    """The row lacks something that an example needs. A few such are left out of a set."""


@contextmanager
def noting_columns() -> Iterator[set[str]]:
    """Yields the names of the columns that are asked for."""
    with _read.set(names := set[str]()):
        yield names


def _note(name: str | None) -> None:
    if name and (names := _read.get()) is not None:
        names.add(name)


def column_name(name: object) -> str:
    """`Option A`, `option-a` and `option_a` are one column."""
    return re.sub(r"[\s_-]+", "_", str(name).lstrip("\ufeff").strip().casefold())


def is_blank(value: object) -> bool:
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def closing_newlines(text: str) -> str:
    return "\n" * len(re.findall(r"\r\n?|\n", text[len(text.rstrip()) :]))


def without_point(text: str) -> str:
    """pandas writes 1 as 1.0 in a column that has gaps."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


@dataclass(frozen=True)
class Unusable:
    """A workbook's cell without a value. It stops the run only if its column is used."""

    problem: str


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    file: str
    place: str
    unreached: tuple[str, ...] = ()
    """Columns of the header at which a short line never arrives."""

    folder: Path = Path()
    """Where the paths in its cells start."""
    renamed: Mapping[str, list[str]] = field(default_factory=dict)
    """For each role that the user gave several columns, their names."""

    @classmethod
    def of(cls, record: Any, file: str, place: str) -> Row:
        if isinstance(record, str):
            return cls({"text": record}, file, place)
        if isinstance(record, list):
            record = dict(enumerate(record, start=1))
        if not isinstance(record, Mapping):
            raise InputError(f"{file}, {place}: expected a record with named fields, not {record!r:.40}.")
        fields = {column_name(name): value for name, value in record.items()}
        if len(fields) < len(record):
            raise InputError(
                f"{file}, {place}: two fields differ only in case or spacing: {', '.join(map(str, record))}."
            )
        return cls(fields, file, place)

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"

    @property
    def has_header(self) -> bool:
        return "1" not in self.fields or not all(name.isdigit() for name in self.fields)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def odd(self, problem: str) -> OddRow:
        return OddRow(f"{self.where}: {problem}")

    def find(self, names: Iterable[str]) -> str | None:
        """The first of `names` that is a column here."""
        return next((name for name in names if name in self.fields), None)

    def require(self, role: str, names: Iterable[str]) -> str:
        if (name := self.find(names)) is None:
            found = (
                ", ".join(self.fields) if self.has_header else f"none that untilt knows in {[*self.fields.values()]}"
            )
            raise self.error(f"no '{role}' column (found: {found:.200}). Name yours with `columns: {{{role}: NAME}}`.")
        if name == "1" and any(re.search(r"[^\W\d]", self.text(other)) for other in self.fields if other != name):
            raise self.error(
                f"several cells have text, and no header says which is the {role}. "
                f"Put text with a separator in quotes, or choose with `columns: {{{role}: 1}}`."
            )
        return name

    def check_reaches(self, name: str | None) -> None:
        if name in self.unreached:
            raise self.error(f"the line ends before the '{name}' column. Leave unused cells empty, not out.")

    def text(self, name: str | None, *, required: bool = False, any_length: bool = False) -> str:
        value = self.fields.get(name or "")
        _note(name)
        if required and is_blank(value):
            raise (self.error if name in self.unreached else self.odd)(f"'{name}' is empty.")
        return self.as_text(value, name, any_length=any_length)

    def prompt(self, name: str) -> str:
        """The line ends that close a prompt decide what follows it, so they stay."""
        return self.text(name, required=True) + closing_newlines(str(self.fields[name]))

    def unpacked(self, name: str) -> Any:
        """A cell's value. A list that was saved into a table as text is a list again."""
        value = self.fields.get(name)
        _note(name)
        value = value.tolist() if hasattr(value, "tolist") else value  # type: ignore[union-attr]
        if isinstance(value, str | Unusable) and (text := self.text(name)).startswith(("[", "{", "(")):
            text = f"[{','.join(QUOTED.findall(text))}]" if NUMPY_LIST.fullmatch(text) else text
            for parse in (json.loads, ast.literal_eval):
                with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                    value = parse(text)
                    break
        return list(value) if isinstance(value, tuple) else value

    def as_text(self, value: Any, name: str | None, *, any_length: bool = False) -> str:
        if isinstance(value, Unusable):
            raise self.error(f"'{name}' {value.problem}")
        if isinstance(value, Collection) and not isinstance(value, str):
            raise self.error(f"'{name}' should be text, not a {type(value).__name__}.")
        text = "" if is_blank(value) else without_point(str(value)) if isinstance(value, float) else str(value)
        if len(text) > MAX_CHARACTERS and not any_length:
            raise self.error(f"'{name}' has {len(text):,} characters. A text may have at most {MAX_CHARACTERS:,}.")
        if half := HALF_A_CHARACTER.search(text):
            raise self.error(f"'{name}' has half of a character, {half[0]!a}, as if it was cut in an emoji.")
        # Text that looks the same must give the same tokens, whichever program saved it.
        return re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text).strip()).replace("\xa0", " ")
