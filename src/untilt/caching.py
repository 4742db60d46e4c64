"""Tensors that took long to compute, kept on disk. Deleting them costs only time."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter
lazy import torch
lazy from safetensors import SafetensorError
lazy from safetensors.torch import load_file, save_file
lazy from torch import Tensor

from untilt import processes
from untilt.errors import InputError
from untilt.writing import staged

ROW_BYTES, HASHED_WHOLE = 2**9, 2**20
# Enough for the statistics of twelve layers of an 8B model.
DEFAULT_LIMIT = "16GB"
ENTRY = re.compile(r"(unfinished/)?[0-9a-f]{32}(/[^./][^/]*)?\.safetensors$")


def folder() -> Path:
    return Path(os.environ.get("UNTILT_CACHE") or user_cache_path("untilt"))


def limit() -> int:
    given = os.environ.get("UNTILT_CACHE_LIMIT") or DEFAULT_LIMIT
    try:
        return TypeAdapter(ByteSize).validate_python(given)
    except ValueError:
        raise InputError(f"UNTILT_CACHE_LIMIT is a size, such as 4GB or 500MB, not '{given}'.") from None


def digest(*described: object) -> str:
    return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()[:32]


def checksum(tensor: Tensor) -> str:
    """Sums of the raw bytes by row, which are as fast to get as memory is to read, and a hash of those."""
    raw = tensor.detach().contiguous().flatten().view(torch.uint8)
    whole = len(raw) // ROW_BYTES * ROW_BYTES if raw.storage_offset() % 8 == 0 and len(raw) > HASHED_WHOLE else 0
    sums = raw[:whole].view(torch.int64).view(-1, ROW_BYTES // 8).sum(-1).view(torch.uint8) if whole else raw[:0]
    return hashlib.sha256(torch.cat([sums, raw[whole:]]).cpu().numpy().data).hexdigest()


def recall(key: str) -> Tensor | None:
    found = None
    with suppress(OSError, SafetensorError, KeyError):
        found = load_file(file := folder() / f"{key}.safetensors")["value"]
        os.utime(file)
    # Processes compute together, so if one lacks it, all must.
    return found if all(processes.from_each(found is not None)) else None


def keep(key: str, value: Tensor) -> None:
    """Whole or not at all, so that runs may share the folder. A full or read-only disk does not stop the run."""
    if value.nbytes < limit():
        with suppress(OSError), staged(folder() / f"{key}.safetensors") as unfinished:
            save_file({"value": value.cpu().contiguous()}, unfinished)
    trim()


def trim() -> None:
    """Deletes the entries used longest ago until the rest is within the limit. Other files are left alone."""
    with suppress(OSError):
        files = [file for file in folder().rglob("*.safetensors") if ENTRY.match(file.relative_to(folder()).as_posix())]
        room = limit()
        for file in sorted(files, key=lambda file: -file.stat().st_mtime_ns):
            if (size := file.stat().st_size) > room:
                file.unlink()
            else:
                room -= size
