"""Several processes under `accelerate launch`. All run the same program, and share out the runner's batches."""

import os
from typing import Any

lazy import torch
lazy from accelerate import PartialState
lazy from torch import Tensor

_sharing = False


def share_work() -> None:
    """From now on, the processes of `accelerate launch` share untilt's work. All must then make the same calls."""
    global _sharing
    _sharing = True


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if _sharing else 1


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if _sharing else 0


def state() -> Any:
    """Joins the other processes, the first time that it is called."""
    return PartialState(cpu=not torch.accelerator.is_available())


def from_each[Value](value: Value) -> list[Value]:
    """Every process's value, by rank."""
    if count() == 1:
        return [value]
    state()
    values = [value] * count()
    torch.distributed.all_gather_object(values, value)
    return values


def summed_over_all(own: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """A process that was dealt no batch has nothing, and learns the shapes from the others."""
    if count() == 1:
        return own
    shapes = max(from_each({key: (value.shape, value.dtype) for key, value in own.items()}), key=len)
    totals = {}
    for key, (shape, dtype) in shapes.items():
        totals[key] = (own[key] if key in own else torch.zeros(shape, dtype=dtype)).to(state().device).contiguous()
        torch.distributed.all_reduce(totals[key])
    return totals
