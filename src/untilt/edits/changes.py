"""The pieces that edits are made of. Each is a few tensors at one hook point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

lazy import torch
lazy from jaxtyping import Bool, Float, Int
lazy from torch import Tensor

from untilt.model import Hook, Layout
lazy from untilt.model import kernels


@dataclass(frozen=True, eq=False)
class Change:
    kind: ClassVar[str]
    """Its name in a saved edit."""
    needs_hooks: ClassVar[str] = ""
    """Why no checkpoint can hold it, if none can."""
    linear_in: ClassVar[tuple[str, ...]]
    is_linked: ClassVar[bool] = False
    """Whether it may act at one point on what it saw at another."""
    point: str

    def hooks(self) -> list[tuple[str, Hook]]:
        """For a change of activations."""
        return [(self.point, self)]  # type: ignore[list-item]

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
class Projection(Change):
    """Takes `(activation - mean) @ readers.T @ writers` away, at every token. At a matrix's output it folds into it."""

    kind, linear_in = "projection", ("writers",)
    readers: Float[Tensor, "rank width"]
    writers: Float[Tensor, "rank width"]
    mean: Float[Tensor, "width"]

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        own = self if self.mean.device == activation.device else self.to(activation.device)
        return activation - (activation - own.mean) @ own.readers.T @ own.writers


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
        return steered if layout.all_answering else _only_at(layout.answering, steered, activation)


@dataclass(frozen=True, eq=False)
class Gated(Change):
    """Steers as `Steer` does, but only if the residual stream at `point` passes a test at the prompt's last token."""

    kind, linear_in, is_linked = "gated", ("shifts",), True
    needs_hooks = Steer.needs_hooks
    reader: Float[Tensor, "width"]
    threshold: float
    """What the reader must give for the stream at unit length."""
    steered: list[str]
    """A hook point for each shift."""
    shifts: Float[Tensor, "point *head feature"]
    keep_norm: bool

    def opens(self, stream: Float[Tensor, "*token width"]) -> Bool[Tensor, "*token"]:
        return torch.nn.functional.normalize(stream.float(), dim=-1) @ self.reader.to(stream.device) > self.threshold

    def hooks(self) -> list[tuple[str, Hook]]:
        latch = _Latch(self)
        shifting = (partial(latch.shifted, shift) for shift in self.shifts)
        return [(self.point, latch.decide), *zip(self.steered, shifting, strict=True)]


class _Latch:
    """Carries a gate's decision to later layers, and to the later steps of generation."""

    def __init__(self, gate: Gated) -> None:
        self._gate = gate
        self._rows: Bool[Tensor, "row 1"] | None = None
        self._open: Bool[Tensor, "row column"] | bool = False

    def decide(self, stream: Tensor, layout: Layout) -> None:
        if layout.is_continuation and self._rows is not None and len(self._rows) == len(stream):
            decided = self._rows
        else:
            columns = torch.arange(stream.shape[1], device=stream.device)
            decided = self._gate.opens(stream).gather(1, (columns * layout.ends_prompt).cummax(-1).values)
            self._rows = decided[:, -1:]
        tokens = decided & layout.answering
        self._open = tokens if 0 < (count := int(tokens.sum())) < tokens.numel() else count > 0

    def shifted(self, shift: Tensor, activation: Tensor, _: Layout) -> Tensor | None:
        if self._open is False:
            return None
        steered = steer(activation, shift.to(activation.device), self._gate.keep_norm)
        return steered if self._open is True else _only_at(self._open, steered, activation)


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

    kind, linear_in, is_linked = "intervention", ("strength",), True
    needs_hooks = "No checkpoint can hold your own function. An `Affine` change at `hook_z` can be exported."
    function: Callable[[Tensor, Layout], Tensor | None]
    strength: float = 1

    def __call__(self, activation: Tensor, layout: Layout) -> Tensor:
        changed = self.function(activation.clone(), layout)
        return activation if changed is None else activation.lerp(changed.to(activation), self.strength)


def _only_at(tokens: Bool[Tensor, "row column"], changed: Tensor, activation: Tensor) -> Tensor:
    return torch.where(tokens.to(activation.device)[(..., *[None] * (activation.ndim - 2))], changed, activation)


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
        if hooks := [hook for change in placed if not isinstance(change, WeightChange) for hook in change.hooks()]:
            stack.enter_context(model.hooked(hooks, linked=any(change.is_linked for change in placed)))
        for change in placed:
            if isinstance(change, WeightChange):
                stack.enter_context(model.adding(change.point, change))
        _attached.setdefault(model.module, []).append(placed)
        stack.callback(_attached[model.module].remove, placed)
        yield


def changes_on(model: Any) -> list[Change]:
    """What is attached to the model now, in the order of attaching."""
    return [change for changes in _attached.get(model.module, ()) for change in changes]


CHANGES: dict[str, type[Change]] = {
    change.kind: change for change in (Affine, Projection, Steer, Gated, WeightDelta, LowRank, RowDelta)
}
