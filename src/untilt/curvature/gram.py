"""How examples influence each other through a few matrices, under Kronecker factors of the Fisher.

An example's gradient is a sum of outer products, one for each of its tokens. It is kept in that form, so no gradient of
a matrix's size is ever made for one example.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.edits.changes import WeightDelta
from untilt.progress import progress
lazy from untilt.model import kernels

from .moments import Cholesky, Side
from .taps import Taps, outer_sum


class Whitening(NamedTuple):
    """Square roots of the inverse factors of one matrix. They turn F⁻¹ into a plain inner product."""

    keys: Float[Tensor, "input input"]
    gradients: Float[Tensor, "output output"]


def whitenings(
    moments: Mapping[tuple[str, Side], Tensor], key_damping: float, gradient_damping: float
) -> dict[str, Whitening]:
    return {
        point: Whitening(
            Cholesky(moments[point, "keys"], key_damping).whitening(),
            Cholesky(moments[point, "gradients"], gradient_damping).whitening(),
        )
        for point in dict.fromkeys(point for point, _ in moments)
    }


class Gradients(NamedTuple):
    """The values of some rows, and their gradients token by token, whitened."""

    rows: Int[Tensor, "row"]
    values: Float[Tensor, "row"]
    owners: Int[Tensor, "token"]
    keys: dict[str, Float[Tensor, "token input"]]
    gradients: dict[str, Float[Tensor, "token output"]]


def gradients_of(
    taps: Taps, whiten: Mapping[str, Whitening], rows: list[int], values: Tensor, owners: Int[Tensor, "slot"]
) -> Gradients:
    """`owners` gives each token's place in `rows`, or -1 for padding. No two rows may share a token."""
    gradients = taps.output_gradients(values.sum())
    real, numbers = (owners := owners.cpu()) >= 0, torch.tensor(rows)

    def whitened(tokens: Tensor, root: Tensor) -> Tensor:
        return kernels.linear(tokens.to(root)[real.to(root.device)], root)

    return Gradients(
        numbers,
        values.detach().cpu(),
        numbers[owners[real]],
        {point: whitened(taps.inputs[point], whiten[point].keys) for point in gradients},
        {point: whitened(gradient, whiten[point].gradients) for point, gradient in gradients.items()},
    )


@dataclass(frozen=True)
class Linearised:
    """Some figures of a model, to first order in a change of the matrices."""

    values: Float[Tensor, "row"]
    parts: list[Gradients]
    whiten: Mapping[str, Whitening]

    @classmethod
    def of(cls, parts: Iterable[Gradients], whiten: Mapping[str, Whitening]) -> Linearised:
        kept = list(parts)
        values = torch.cat([part.values for part in kept])[torch.cat([part.rows for part in kept]).argsort()]
        return cls(values.cpu().double(), kept, whiten)

    def gram(self) -> Float[Tensor, "row row"]:
        """∇ᵢᵀ F⁻¹ ∇ⱼ: how far row i moves when the natural gradient of row j is followed."""
        lower = torch.zeros(len(self.values), len(self.values), device=self.parts[0].owners.device)
        with progress("Relating the examples", len(self.parts) * (len(self.parts) + 1) // 2) as advance:
            for number, one in enumerate(self.parts):
                against = lower.new_zeros(len(lower), len(one.owners))
                for other in self.parts[: number + 1]:
                    tokens = lower.new_zeros(len(other.owners), len(one.owners))
                    for point in self.whiten:
                        alike = kernels.linear(other.keys[point], one.keys[point])
                        tokens.addcmul_(alike, kernels.linear(other.gradients[point], one.gradients[point]))
                    against.index_add_(0, other.owners, tokens, alpha=0.5 if other is one else 1)
                    advance(1)
                lower.index_add_(1, one.owners, against)
        return (lower + lower.T).cpu().double()

    def step(self, weights: Float[Tensor, "row"]) -> list[WeightDelta]:
        """F⁻¹ Σ wᵢ∇ᵢ, which moves the rows by `gram() @ weights`."""
        changes = []
        for point, roots in self.whiten.items():
            total: Any = sum(
                outer_sum(weights.to(roots.keys)[part.owners, None] * part.gradients[point], part.keys[point])
                for part in self.parts
            )
            weight = kernels.linear(roots.gradients.T @ total, roots.keys.T)
            changes.append(WeightDelta(point, weight, weight.new_zeros(len(weight))))
        return changes
