"""The pieces that edits are made of. Each is a few tensors at one hook point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self
from weakref import WeakKeyDictionary

from untilt.deferred import torch
from untilt.model.layout import Layout

if TYPE_CHECKING:
    from jaxtyping import Float, Int
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Change:
    kind: ClassVar[str]
    """Its name in a saved edit."""
    point: str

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
        return steered if layout.all_answering else torch.where(layout.answering[..., None, None], steered, activation)

    def scaled(self, strength: float) -> Self:
        return replace(self, shift=strength * self.shift)


@dataclass(frozen=True, eq=False)
class WeightDelta(Change):
    """Adds to the matrix whose input is the hook point, and to its bias."""

    kind = "weight_delta"
    weight: Float[Tensor, "output input"]
    bias: Float[Tensor, "output"]

    def __call__(self, inputs: Tensor) -> Tensor:
        from untilt.model.kernels import linear

        return linear(inputs.float(), self.weight.to(inputs.device), self.bias.to(inputs.device))

    def scaled(self, strength: float) -> Self:
        return replace(self, weight=strength * self.weight, bias=strength * self.bias)


@dataclass(frozen=True, eq=False)
class LowRank(Change):
    """Adds `values.T @ readers` to the matrix whose input is the hook point."""

    kind = "low_rank"
    values: Float[Tensor, "rank output"]
    readers: Float[Tensor, "rank input"]
    keys: Float[Tensor, "key input"]
    """The inputs that the change was made for. Later edits leave their outputs alone."""

    def __call__(self, inputs: Tensor) -> Tensor:
        from untilt.model.kernels import linear

        return linear(linear(inputs.float(), self.readers.to(inputs.device)), self.values.to(inputs.device).T)

    def scaled(self, strength: float) -> Self:
        return replace(self, values=strength * self.values)

    def dense(self) -> WeightDelta:
        weight = self.values.double().T @ self.readers.double()
        return WeightDelta(self.point, weight, weight.new_zeros(len(weight)))


@dataclass(frozen=True, eq=False)
class RowDelta(Change):
    """Adds to some rows of the embedding matrix whose input is the hook point."""

    kind = "row_delta"
    rows: Int[Tensor, "row"]
    """In rising order."""
    values: Float[Tensor, "row width"]

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.rows.to(tokens.device)
        nearest = torch.searchsorted(rows, tokens.contiguous()).clamp(max=len(rows) - 1)
        return self.values.to(tokens.device)[nearest] * (rows[nearest] == tokens)[..., None]

    def scaled(self, strength: float) -> Self:
        return replace(self, values=strength * self.values)


@dataclass(frozen=True, eq=False)
class Intervention(Change):
    """The user's own function. It is code, so it can be neither saved nor folded."""

    kind = "intervention"
    function: Callable[[Tensor, Layout], Tensor | None]
    strength: float = 1

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        changed = self.function(activation.clone(), layout)
        return activation if changed is None else activation.lerp(changed.to(activation), self.strength)

    def scaled(self, strength: float) -> Self:
        return replace(self, strength=strength * self.strength)


def steer(
    heads: Float[Tensor, "*batch head d_head"], shift: Float[Tensor, "*#batch head d_head"], keep_norm: bool
) -> Float[Tensor, "*batch head d_head"]:
    moved = heads + shift
    if not keep_norm:
        return moved
    norm = torch.linalg.vector_norm
    return moved * (norm(heads, 2, -1, True, dtype=moved.dtype) / norm(moved, 2, -1, True).clamp(min=1e-20))


WeightChange = WeightDelta | LowRank | RowDelta
_attached: WeakKeyDictionary[Any, list[list[Change]]] = WeakKeyDictionary()


@contextmanager
def attached(model: Any, changes: Iterable[Change]) -> Iterator[None]:
    placed: list[Any] = [change.to(model.device) for change in changes]
    with ExitStack() as stack:
        if hooks := [(change.point, change) for change in placed if not isinstance(change, WeightChange)]:
            stack.enter_context(model.hooked(hooks))
        for change in placed:
            if isinstance(change, WeightChange):
                stack.enter_context(model.adding(change.point, change))
        _attached.setdefault(model.module, []).append(placed)
        stack.callback(_attached[model.module].remove, placed)
        yield


def changes_on(model: Any) -> list[Change]:
    """What is attached to the model now, in the order of attaching."""
    return [change for changes in _attached.get(model.module, ()) for change in changes]


CHANGES: dict[str, type[Change]] = {change.kind: change for change in (Affine, Steer, WeightDelta, LowRank, RowDelta)}
