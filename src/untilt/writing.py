"""Writes results so that they appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from untilt.errors import InputError


def is_vacant(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def check_writable(path: Path) -> None:
    """Fails now, and not after an hour's work."""
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write to {path}: {parent} is not a folder that you may write in.")
    if os.path.ismount(path.resolve()):
        raise InputError(f"{path} is a mount point, which a finished folder cannot replace. Name a folder inside it.")


@contextmanager
def staged(target: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder at. It takes the place of `target` if the block ends well."""
    from safetensors import SafetensorError

    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=f".{target.name}.unfinished-", dir=target.parent))
    fresh, earlier = stage / "new", stage / "earlier"
    try:
        yield fresh
        if target.is_dir() and (replace or is_vacant(target)):  # Windows replaces not even an empty folder
            target.rename(earlier)
        fresh.replace(target)
    except SafetensorError as error:  # which is how it reports a full disk
        raise OSError(f"Cannot write {target}: {error}") from error
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        shutil.rmtree(stage)
