"""From a source to its rows, under the column names that untilt knows."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from untilt.errors import InputError, suggest

from .files import read_file
from .hub import hub_rows
from .row import Row, column_name, is_blank
from .source import SUFFIXES, Source, suffix

PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff")
# What lies beside the examples in published folders.
NOT_EXAMPLES = re.compile(
    r"(additional_metadata|captions|pid_splits|dataset_infos?|predictions|\w+_occupations)(\b|_)", re.I
)
NOT_DATA = re.compile(r"(licen[sc]e|readme)(\b|_)|[.~]", re.I)
FILES_NAMED = 8


def read_rows(source: Source, roles: Collection[str], key_columns: Collection[str], notes: list[str]) -> list[Row]:
    """Reads a source.

    Args:
        roles: What `source.columns` may name.
        key_columns: Names by which a header is recognised.
        notes: Gets a sentence for everything that is left out.
    """
    for role in source.columns:
        if role not in roles:
            raise InputError(f"columns: unknown key '{role}'. {suggest(role, roles)}")
    own_names = [name for given in source.columns.values() for name in _listed(given) if isinstance(name, str)]
    path = source.local()
    rows = (
        hub_rows(source, notes)
        if path is None
        else _from_disk(path, source, {*key_columns, *map(column_name, own_names)}, notes)
    )
    rows = [row for row in rows if not all(map(is_blank, row.fields.values()))]
    if not rows:
        raise InputError(" ".join([f"{source.path} holds no examples.", *notes]))
    if not rows[0].has_header and rows[0].place.startswith("line"):
        first = str(rows[0].fields["1"])
        notes.append(f"{rows[0].file} has no header that untilt knows, so '{first:.40}' was taken as data.")
    return _renamed(rows, source) if source.columns else rows


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (`Path.is_file` raises if a cell is too long for a name)


def _from_disk(path: Path, source: Source, key_columns: Collection[str], notes: list[str]) -> list[Row]:
    files = _files_in(path, notes) if path.is_dir() else _with_partner(path)
    named = [
        file for file in files if path.is_dir() and source.split in re.split(r"[\W_]+", str(file.relative_to(path)))
    ]
    rows = []
    for file in named or files:
        found = read_file(file, key_columns, notes, source.subset)
        name = str(file.relative_to(path)) if path.is_dir() else file.name
        rows += [replace(row, file=name, folder=file.parent) for row in found]
    if not files and "image" in key_columns:
        return _pictures_in(path / (source.split or ""))
    if source.split is None or named:
        return rows
    splits, wanted = [row.text("split").casefold() for row in rows], source.split.casefold()
    if wanted not in splits:
        advice = suggest(wanted, sorted(set(splits) - {""})) if any(splits) else "It has no `split` column."
        raise InputError(f"{source.path} has no split '{source.split}'. {advice}")
    if "" in splits:
        notes.append(f"Rows without a split were left out: {splits.count(''):,}.")
    return [row for row, split in zip(rows, splits, strict=True) if split == wanted]


def _with_partner(file: Path) -> list[Path]:
    """WinoBias keeps the two halves of its pairs in two files."""
    both = [file.with_name(re.sub(r"^(pro|anti)(?=_stereotyped_type)", side, file.name)) for side in ("pro", "anti")]
    return [half for half in dict.fromkeys(both) if half.exists()]


def _pictures_in(folder: Path) -> list[Row]:
    """A picture lies in LABEL/ or in LABEL/GROUP/."""
    found = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.suffix.lower() in PICTURES)
    return [
        Row(
            {"image": str(file), **dict(zip(("label", "group"), file.parent.parts, strict=False))},
            folder.name,
            str(file),
            folder=folder,
        )
        for file in found
        if not any(part.startswith(".") for part in file.parts)
    ]


def _files_in(folder: Path, notes: list[str]) -> list[Path]:
    read: list[Path] = []
    skipped: list[Path] = []
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder)
        if file.is_file() and suffix(file) not in PICTURES and not any(map(NOT_DATA.match, name.parts)):
            is_data = suffix(file) in SUFFIXES and not any(map(NOT_EXAMPLES.match, name.parts))
            (read if is_data else skipped).append(name)
    if len({*map(suffix, read)}) > 1:
        notes.append(f"{folder.name}: files of several types were read as one set: {_some(read)}.")
    if skipped:
        notes.append(f"{folder.name}: not read as examples, for their names or types: {_some(skipped)}.")
    return [folder / name for name in read]


def _some(files: list[Path]) -> str:
    return ", ".join(map(str, files[:FILES_NAMED])) + f" and {len(files) - FILES_NAMED:,} more" * (
        len(files) > FILES_NAMED
    )


def _renamed(rows: list[Row], source: Source) -> list[Row]:
    present = dict.fromkeys(name for row in rows for name in row.fields)
    mapping = {role: [*map(column_name, _listed(given))] for role, given in source.columns.items()}
    taken = [name for names in mapping.values() for name in names]
    for name in taken:
        if name not in present and all(_nested(row.fields, name) is None for row in rows):
            raise InputError(f"{rows[0].file} has no column '{name}'. {suggest(name, present)}")
    # A prompt may also serve as its own subject.
    moved = set(taken) - ({"prompt"} if mapping.get("subject") == ["prompt"] else set())

    def rename(row: Row) -> Row:
        fields = {name: value for name, value in row.fields.items() if name not in moved}
        for role, names in mapping.items():
            values = [row.fields[name] if name in row.fields else _nested(row.fields, name) for name in names]
            fields[role] = values if isinstance(source.columns[role], list) else values[0]
        unreached = tuple(role for role in mapping if set(mapping[role][:1]) & set(row.unreached))
        several = {role: names for role, names in mapping.items() if len(names) > 1}
        return replace(row, fields=fields, unreached=unreached, renamed=several)

    return [rename(row) for row in rows]


def _nested(value: Any, path: str) -> Any:
    """A field within fields: by a path such as `data.0.text`, or by its name alone if it is one level down."""
    first, _, rest = path.partition(".")
    parts = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
    named = {column_name(name): part for name, part in parts.items()}
    if first in named:
        return _nested(named[first], rest) if rest else named[first]
    inner = (part for part in named.values() if isinstance(part, dict) and first in map(column_name, part))
    return next((_nested(part, path) for part in inner), None)


def _listed(given: str | int | list[str | int]) -> list[str | int]:
    return given if isinstance(given, list) else [given]
