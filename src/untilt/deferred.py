"""Slow libraries, imported on first use, so that `--help` and recipe errors come at once."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._name), attribute)
        if isinstance(value, ModuleType):  # `torch.nn` and its like are asked for in the hottest loops
            setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import datasets
    import pandas
    import torch
    import transformers
    from jaxtyping import Bool, Float, Int
    from torch import Tensor

    from untilt.model import kernels
else:
    Bool = Float = Int = Tensor = Any  # for annotations, which are never evaluated
    kernels = _Deferred("untilt.model.kernels")
    datasets, pandas, torch, transformers = map(_Deferred, ["datasets", "pandas", "torch", "transformers"])

__all__ = ["Bool", "Float", "Int", "Tensor", "datasets", "kernels", "pandas", "torch", "transformers"]
