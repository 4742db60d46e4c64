"""Slow libraries, imported on first use, so that `--help` and recipe errors come at once."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import datasets
    import pandas
    import torch
    import transformers
else:
    datasets, pandas, torch, transformers = map(_Deferred, ["datasets", "pandas", "torch", "transformers"])

__all__ = ["datasets", "pandas", "torch", "transformers"]
