"""A damped Gauss-Newton step, solved among the examples and not among the weights.

In this form, what the step would do to examples that it has not seen costs one small solve a fold, and no pass.
"""

from __future__ import annotations

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from untilt.deferred import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int
    from torch import Tensor

FOLDS = 5
# How loosely a wish is held, as a share of a typical row's influence on itself.
RIDGE = 0.1


@dataclass(frozen=True)
class DualProblem:
    kernel: Float[Tensor, "row row"]
    folds: Int[Tensor, "row"]
    """A row of fold -1 is never held out."""

    def weights(self, wishes: Float[Tensor, "row aim"], among: Bool[Tensor, "row"] | None = None) -> Tensor:
        """Of each row's natural gradient, in the step that moves the rows `among` by about `wishes`."""
        among = torch.ones_like(self.folds, dtype=torch.bool) if among is None else among
        typical = self.kernel.diagonal().median().clamp(min=1e-30)
        damped = self.kernel[among][:, among] + RIDGE * typical * torch.eye(int(among.sum()))
        weights = torch.zeros_like(wishes)
        weights[among] = torch.cholesky_solve(wishes[among], torch.linalg.cholesky(damped))
        return weights

    def unseen(self, wishes: Float[Tensor, "row aim"]) -> Float[Tensor, "row aim"]:
        """How far each row moves under the step that was fitted without its fold."""
        moves = torch.zeros_like(wishes)
        for fold in self.folds[self.folds >= 0].unique():
            held = self.folds == fold
            moves[held] = self.kernel[held] @ self.weights(wishes, ~held)
        return moves


def folds_of(families: Sequence[Hashable], strata: Sequence[Hashable], seed: int) -> Int[Tensor, "row"]:
    """Families stay whole, and each stratum is spread over all folds."""
    stratum = dict(zip(families, map(str, strata), strict=True))
    shuffled = random.Random(seed).sample(list(stratum), len(stratum))
    fold = {family: number % FOLDS for number, family in enumerate(sorted(shuffled, key=stratum.__getitem__))}
    return torch.tensor([fold[family] for family in families])
