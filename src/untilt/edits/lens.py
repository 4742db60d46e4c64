"""An edit as TransformerLens hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from untilt.deferred import torch
from untilt.edits.changes import Change, WeightChange
from untilt.errors import InputError
from untilt.model.architecture import MLP_POST
from untilt.model.layout import Layout

if TYPE_CHECKING:
    from torch import Tensor

LensHooks = list[tuple[str, Callable[..., Any]]]


def fwd_hooks(changes: Sequence[Change]) -> LensHooks:
    hooks: LensHooks = []
    for change in changes:
        if not isinstance(change, WeightChange):
            hooks.append((change.point, partial(_on_activation, change)))
        elif change.point.endswith(MLP_POST):
            hooks += _around_matrix(change)
        else:
            raise InputError(f"TransformerLens has no hook point for a change of the weights at {change.point}.")
    return hooks


def _on_activation(change: Any, activation: Tensor, hook: Any) -> Tensor:
    layout = Layout.of_padded_rows(torch.ones(activation.shape[:2], dtype=torch.bool, device=activation.device))
    return change(activation, layout).to(activation.dtype)


def _around_matrix(change: WeightChange) -> LensHooks:
    """A change of weights reads before the matrix and writes after it."""
    terms = []

    def read(keys: Tensor, hook: Any) -> None:
        terms.append(change(keys))

    def write(output: Tensor, hook: Any) -> Tensor:
        return (output + terms.pop()).to(output.dtype)

    return [(change.point, read), (change.point.replace(MLP_POST, "mlp.out.hook_out"), write)]
