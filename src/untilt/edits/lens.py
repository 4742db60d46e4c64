"""An edit as TransformerLens hooks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

lazy import torch
lazy from torch import Tensor

from untilt.errors import InputError
from untilt.model import ATTN_OUT, MLP_OUT, MLP_POST, Hook, Layout, Z

from .changes import Change, WeightChange

LensHooks = list[tuple[str, Callable[..., Any]]]
# For the input of each matrix that can be changed, the hook point at its output.
OUTPUTS = {MLP_POST: "mlp.out.hook_out", Z: "attn.o.hook_out"}


def fwd_hooks(changes: Sequence[Change]) -> LensHooks:
    hooks: LensHooks = []
    # A matrix reads what all changes of its input have made of that.
    for change in sorted(changes, key=lambda change: isinstance(change, WeightChange)):
        if not isinstance(change, WeightChange):
            hooks += [(_before_any_norm(name), partial(_on_activation, own)) for name, own in change.hooks()]
        elif site := next(filter(change.point.endswith, OUTPUTS), None):
            hooks += _around_matrix(change, change.point.replace(site, OUTPUTS[site]))
        else:
            raise InputError(f"TransformerLens has no hook point for a change of the weights at {change.point}.")
    return hooks


def _before_any_norm(name: str) -> str:
    """In Gemma 2 and OLMo 2, TransformerLens's own points of these names follow a norm."""
    return name.replace(ATTN_OUT, OUTPUTS[Z]).replace(MLP_OUT, "mlp.hook_out")


def _on_activation(own: Hook, activation: Tensor, hook: Any) -> Tensor | None:
    """A single column is a step of generation behind a cache."""
    real = torch.ones(activation.shape[:2], dtype=torch.bool, device=activation.device)
    changed = own(activation, Layout.of_padded_rows(real, 0 if real.shape[1] == 1 else None))
    return None if changed is None else changed.to(activation.dtype)


def _around_matrix(change: WeightChange, output: str) -> LensHooks:
    """A change of weights reads before the matrix and writes after it."""
    terms = []

    def read(keys: Tensor, hook: Any) -> None:
        terms.append(change(keys.flatten(2)))

    def write(values: Tensor, hook: Any) -> Tensor:
        return (values + terms.pop()).to(values.dtype)

    return [(change.point, read), (output, write)]
