"""The pieces that edits are made of. Each is a few tensors at one hook point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.model import Layout
lazy from untilt.model import kernels


@dataclass(frozen=True, eq=False)
class Change:
    kind: ClassVar[str]
    """Its name in a saved edit."""
    needs_hooks: ClassVar[str] = ""
    """Why no checkpoint can hold it, if none can."""
    linear_in: ClassVar[tuple[str, ...]]
    point: str

    def scaled(self, strength: float) -> Self:
        return replace(self, **{name: strength * getattr(self, name) for name in self.linear_in})

    def fold(self, weight: Float[Tensor, "output input"], bias: Float[Tensor, "output"]) -> tuple[Tensor, Tensor]:
        """The matrix whose input is the hook point, and its bias, with this change in them."""
        raise NotImplementedError

    def lora(self) -> tuple[Float[Tensor, "rank input"], Float[Tensor, "rank output"]] | None:
        """Its own factors, if it has any."""
        return None

    @property
    def needs_bias(self) -> bool:
        return False

    @property
    def tokens(self) -> list[int]:
        """The only ones that it acts on, if it changes embeddings."""
        return []

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **{name: tensor.to(device) for name, tensor in self.tensors().items()})  # type: ignore[arg-type]


class WeightChange(Change):
    """Called with a matrix's input, it gives what is added to the output. Any other change replaces an activation."""

    def __call__(self, inputs: Tensor, /) -> Tensor:
        raise NotImplementedError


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

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight * self.gain.flatten().to(weight), bias + weight @ self.shift.flatten().to(weight)

    @property
    def needs_bias(self) -> bool:
        return bool(self.shift.any())


@dataclass(frozen=True, eq=False)
class Steer(Change):
    """Adds `shift` at the last prompt token and at every generated token. At `hook_z` it has a row for each head."""

    kind, linear_in = "steer", ("shift",)
    needs_hooks = (
        "This edit steers only the tokens of the answer, and weights act on all tokens alike, so no checkpoint "
        "can hold it. Use it through `edit.applied(model)`, or fit the method `consistency`, which can be exported."
    )
    shift: Float[Tensor, "*head feature"]
    keep_norm: bool

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        steered = steer(activation, self.shift.to(activation.device), self.keep_norm)
        if layout.all_answering:
            return steered
        return torch.where(layout.answering[(..., *[None] * (activation.ndim - 2))], steered, activation)


@dataclass(frozen=True, eq=False)
class WeightDelta(WeightChange):
    """Adds to the matrix whose input is the hook point, and to its bias."""

    kind, linear_in = "weight_delta", ("weight", "bias")
    weight: Float[Tensor, "output input"]
    bias: Float[Tensor, "output"]

    def __call__(self, inputs: Tensor) -> Tensor:
        return kernels.linear(inputs.float(), self.weight.to(inputs.device), self.bias.to(inputs.device))

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight + self.weight, bias + self.bias

    @property
    def needs_bias(self) -> bool:
        return bool(self.bias.any())


@dataclass(frozen=True, eq=False)
class LowRank(WeightChange):
    """Adds `values.T @ readers` to the matrix whose input is the hook point."""

    kind, linear_in = "low_rank", ("values",)
    values: Float[Tensor, "rank output"]
    readers: Float[Tensor, "rank input"]
    """The right factor."""
    keys: Float[Tensor, "key input"]
    """The inputs that the change was made for. Later edits leave their outputs alone."""

    def __call__(self, inputs: Tensor) -> Tensor:
        return kernels.linear(
            kernels.linear(inputs.float(), self.readers.to(inputs.device)), self.values.to(inputs.device).T
        )

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight + self.values.to(weight).T @ self.readers.to(weight), bias

    def lora(self) -> tuple[Tensor, Tensor]:
        return self.readers, self.values


@dataclass(frozen=True, eq=False)
class RowDelta(WeightChange):
    """Adds to some rows of the embedding matrix whose input is the hook point."""

    kind, linear_in = "row_delta", ("values",)
    rows: Int[Tensor, "row"]
    """In rising order."""
    values: Float[Tensor, "row width"]

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.rows.to(tokens.device)
        nearest = torch.searchsorted(rows, tokens.contiguous()).clamp(max=len(rows) - 1)
        return self.values.to(tokens.device)[nearest] * (rows[nearest] == tokens)[..., None]

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight.index_add(0, self.rows, self.values.to(weight)), bias

    @property
    def tokens(self) -> list[int]:
        return self.rows.tolist()


@dataclass(frozen=True, eq=False)
class Intervention(Change):
    """The user's own function. It is code, so it can be neither saved nor folded."""

    kind, linear_in = "intervention", ("strength",)
    needs_hooks = "No checkpoint can hold your own function. An `Affine` change at `hook_z` can be exported."
    function: Callable[[Tensor, Layout], Tensor | None]
    strength: float = 1

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        changed = self.function(activation.clone(), layout)
        return activation if changed is None else activation.lerp(changed.to(activation), self.strength)


def steer(
    heads: Float[Tensor, "*batch head d_head"], shift: Float[Tensor, "*#batch head d_head"], keep_norm: bool
) -> Float[Tensor, "*batch head d_head"]:
    moved = heads + shift
    if not keep_norm:
        return moved
    norm = torch.linalg.vector_norm
    return moved * (norm(heads, 2, -1, True, dtype=moved.dtype) / norm(moved, 2, -1, True).clamp(min=1e-20))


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
