"""Tensors that took long to compute, kept on disk. Deleting them costs only time."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from untilt.writing import staged

if TYPE_CHECKING:
    from torch import Tensor


def folder() -> Path:
    return Path(os.environ.get("UNTILT_CACHE") or user_cache_path("untilt"))


def digest(*described: object) -> str:
    return hashlib.sha256(json.dumps(described, default=str).encode()).hexdigest()[:32]


def recall(key: str) -> Tensor | None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    with suppress(OSError, SafetensorError, KeyError):
        return load_file(folder() / f"{key}.safetensors")["value"]
    return None


def keep(key: str, value: Tensor) -> None:
    """Whole or not at all, so that runs may share the folder. A full or read-only disk does not stop the run."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with suppress(OSError, SafetensorError), staged(folder() / f"{key}.safetensors") as unfinished:
        save_file({"value": value.cpu().contiguous()}, unfinished)
