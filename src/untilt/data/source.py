"""Where examples come from: a file, a folder, a bundled file or a hub data set."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt

from untilt.errors import InputError, suggest
from untilt.settings import Settings

BUNDLED = Path(__file__).parent.parent / "bundled"
BUNDLED_PREFIX = "bundled:"
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".txt", ".raw")


class Source(Settings):
    """A set of examples."""

    path: str = Field(min_length=1)
    """A file, a folder of files, `bundled:NAME`, or a hub data set as `owner/name`."""
    limit: PositiveInt | None = None
    """Use a seeded random sample of this many examples. For templates and the guard's text, the first rows."""
    split: str | None = None
    """A hub split. In a folder, the files with this word in their name. Else the rows whose `split` column has it."""
    subset: str | None = None
    """A hub data set's configuration, or a workbook's sheet."""
    columns: dict[str, str | int | list[str | int]] = {}
    """Your names for the columns that untilt reads, as in `{question: Frage}`. Without a header, count from 1."""

    def anchored(self, folder: Path) -> Source:
        """The same source, with a relative path taken from `folder`."""
        return self.model_copy(update={"path": anchor(self.path, folder)})

    def local(self) -> Path | None:
        """The file or folder, or None for a hub data set."""
        return None if _is_on_hub(self.path, Path()) else locate(self.path)


def anchor(path: str, folder: Path) -> str:
    if path.startswith(BUNDLED_PREFIX) or _is_on_hub(path, folder):
        return path
    return str((folder / Path(path).expanduser()).resolve())


def locate(path: str) -> Path:
    """An existing file or folder."""
    if path.startswith(BUNDLED_PREFIX):
        name, names = path.removeprefix(BUNDLED_PREFIX), sorted(file.name for file in BUNDLED.iterdir())
        if name not in names:
            raise InputError(f"No bundled file is named '{name}'. {suggest(name, names)}")
        return BUNDLED / name
    found = Path(path).expanduser()
    if not found.exists():
        raise InputError(f"No such file or folder: {found}")
    return found


def suffix(path: Path) -> str:
    """The ending that tells the format. WinoBias puts its split after it."""
    return Path(re.sub(r"\.gz$|(?<=\.txt)\.(dev|test)$", "", path.name.lower())).suffix


def _is_on_hub(path: str, folder: Path) -> bool:
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and suffix(Path(path)) not in SUFFIXES
    return bool(shaped) and not (folder / path).parent.exists()


def _from_path(given: Any) -> Any:
    return {"path": os.fspath(given)} if isinstance(given, str | os.PathLike) else given


SourceOrPath = Annotated[Source, BeforeValidator(_from_path, json_schema_input_type=Source | str)]
