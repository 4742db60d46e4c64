"""The pieces that edits are made of. Each is a few tensors at one hook point."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, ClassVar, Self

from untilt.deferred import torch
from untilt.model.layout import Layout
from untilt.model.model import Model

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Change:
    kind: ClassVar[str]
    """Its name in a saved edit."""
    point: str

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        raise NotImplementedError

    def scaled(self, strength: float) -> Self:
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **{name: tensor.to(device) for name, tensor in self.tensors().items()})  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Affine(Change):
    """`activation * gain + shift`, at every token. At the input of a matrix it folds into that matrix."""

    kind = "affine"
    gain: Float[Tensor, "*feature"]
    shift: Float[Tensor, "*feature"]

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        return torch.addcmul(self.shift.to(activation.device), activation, self.gain.to(activation.device))

    def scaled(self, strength: float) -> Self:
        return replace(self, gain=1 + strength * (self.gain - 1), shift=strength * self.shift)


@dataclass(frozen=True, eq=False)
class Steer(Change):
    """Adds `shift` to each head at the last prompt token and at every generated token."""

    kind = "steer"
    shift: Float[Tensor, "head d_head"]
    keep_norm: bool

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        steered = steer(activation, self.shift.to(activation.device), self.keep_norm)
        return torch.where(layout.answering[..., None, None], steered, activation)

    def scaled(self, strength: float) -> Self:
        return replace(self, shift=strength * self.shift)


def steer(
    heads: Float[Tensor, "*batch head d_head"], shift: Float[Tensor, "*#batch head d_head"], keep_norm: bool
) -> Float[Tensor, "*batch head d_head"]:
    moved = heads + shift
    if not keep_norm:
        return moved
    before, after = (torch.linalg.vector_norm(z, dim=-1, keepdim=True, dtype=moved.dtype) for z in (heads, moved))
    return moved * (before / after.clamp(min=1e-20))


def attached(model: Model, changes: Iterable[Change]) -> AbstractContextManager[None]:
    return model.hooked([(change.point, change.to(model.device)) for change in changes])


CHANGES: dict[str, type[Change]] = {change.kind: change for change in (Affine, Steer)}
