"""Tensors that took long to compute, kept on disk. Deleting them costs only time."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from untilt import processes
from untilt.deferred import torch
from untilt.writing import staged

if TYPE_CHECKING:
    from torch import Tensor


ROW_BYTES, HASHED_WHOLE = 2**9, 2**20


def folder() -> Path:
    return Path(os.environ.get("UNTILT_CACHE") or user_cache_path("untilt"))


def digest(*described: object) -> str:
    return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()[:32]


def checksum(tensor: Tensor) -> str:
    """Sums of the raw bytes by row, which are as fast to get as memory is to read, and a hash of those."""
    raw = tensor.detach().contiguous().flatten().view(torch.uint8)
    whole = len(raw) // ROW_BYTES * ROW_BYTES if raw.storage_offset() % 8 == 0 and len(raw) > HASHED_WHOLE else 0
    sums = raw[:whole].view(torch.int64).view(-1, ROW_BYTES // 8).sum(-1).view(torch.uint8) if whole else raw[:0]
    return hashlib.sha256(torch.cat([sums, raw[whole:]]).cpu().numpy().data).hexdigest()


def recall(key: str) -> Tensor | None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    found = None
    with suppress(OSError, SafetensorError, KeyError):
        found = load_file(folder() / f"{key}.safetensors")["value"]
    # Processes compute together, so if one lacks it, all must.
    return found if all(processes.from_each(found is not None)) else None


def keep(key: str, value: Tensor) -> None:
    """Whole or not at all, so that runs may share the folder. A full or read-only disk does not stop the run."""
    from safetensors.torch import save_file

    with suppress(OSError), staged(folder() / f"{key}.safetensors") as unfinished:
        save_file({"value": value.cpu().contiguous()}, unfinished)
