"""Writes results so that they appear whole or not at all."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock, Timeout
lazy from safetensors import SafetensorError

from untilt.errors import InputError

UNFINISHED = ".unfinished-"
# The files by which a folder is taken for a finished run, checkpoint or adapter.
MARKERS = ("report.json", "locate.json", "config.json", "adapter_config.json")
# Its input ends when the writer does, however that happens.
CLEANER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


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
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=f".{target.name}{UNFINISHED}", dir=target.parent))
    fresh, earlier = stage / "new", stage / "earlier"
    try:
        yield fresh
        _follow_umask(fresh)
        replaceable = target.is_dir() and (replace or is_vacant(target))
        if replaceable and target.samefile(os.curdir):
            _fill(target, fresh)
            return
        if replaceable:  # Windows replaces not even an empty folder
            target.rename(earlier)
        fresh.replace(target)
    except SafetensorError as error:  # which is how it reports a full disk
        raise OSError(f"Cannot write {target}: {error}") from error
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        shutil.rmtree(stage)


def _follow_umask(fresh: Path) -> None:
    """safetensors writes files that only their owner can read. A new file shows the usual mode."""
    (usual := fresh.with_name("usual")).touch()
    for file in filter(Path.is_file, (fresh, *fresh.rglob("*"))):
        shutil.copymode(usual, file)


def _fill(folder: Path, fresh: Path) -> None:
    """The current folder stays, since a shell stands in it. It looks finished only once all files are in."""
    for old in sorted(folder.iterdir(), key=lambda file: file.name not in MARKERS):
        old.unlink()
    for new in sorted(fresh.iterdir(), key=lambda file: file.name in MARKERS):
        new.replace(folder / new.name)


@contextmanager
def staged_weights(target: Path) -> Iterator[Path]:
    """`staged`, for a folder too large to leave behind if this process is killed."""
    # A power cut, or the end of a container, takes the cleaner too. The next export beside it then tidies up.
    for lock in target.resolve().parent.glob(f".*{UNFINISHED}*/lock"):
        with suppress(Timeout, OSError), FileLock(lock, timeout=0):
            if (lock.parent / "new").exists():
                shutil.rmtree(lock.parent, ignore_errors=True)
    with staged(target) as fresh, FileLock(fresh.with_name("lock")):
        command = [sys.executable, "-I", "-S", "-c", CLEANER, str(fresh.parent)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as cleaner:
            try:
                yield fresh
            finally:
                cleaner.kill()
