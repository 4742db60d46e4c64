"""The two ways in which transformers stores a matrix."""

from typing import Any

lazy import torch
lazy import transformers
lazy from jaxtyping import Float
lazy from torch import Tensor


def is_plain(module: Any, *, embedding: bool = False) -> bool:
    """Whether the module is an ordinary matrix in memory: not quantised, adapted or offloaded."""
    kinds = (torch.nn.Embedding,) if embedding else (torch.nn.Linear, transformers.Conv1D)
    return type(module) in kinds and type(module.weight) is torch.nn.Parameter and not module.weight.is_meta


def oriented(module: Any, stored: Tensor) -> Float[Tensor, "output input"]:
    """GPT-2's `Conv1D` keeps the transpose. Orienting twice gives the stored layout back."""
    return stored.T if isinstance(module, transformers.Conv1D) else stored


def matrix(module: Any) -> Float[Tensor, "output input"]:
    return oriented(module, module.weight)


def state_key(path: str, name: str) -> str:
    """The model may be the matrix itself, with an empty path."""
    return f"{path}.{name}" if path else name


def in_features(module: Any) -> int:
    return module.nx if isinstance(module, transformers.Conv1D) else module.in_features
