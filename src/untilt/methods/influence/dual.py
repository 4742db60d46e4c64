"""A damped Gauss-Newton step, solved among the examples and not among the weights.

In this form, what the step would do to examples that it has not seen costs one small solve a fold, and no pass.
"""

from __future__ import annotations

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

# More folds would estimate a little better, and each costs a solve.
FOLDS = 5


@dataclass(frozen=True)
class DualProblem:
    gram: Float[Tensor, "row row"]
    folds: Int[Tensor, "row"]
    """A row of fold -1 is never held out."""
    ridge: float = 0.1
    """How loosely a target is held, as a share of a typical row's influence on itself."""

    @cached_property
    def _damped(self) -> Float[Tensor, "row row"]:
        return self.gram + self.ridge * self.gram.diagonal().median().clamp(min=1e-30) * torch.eye(len(self.gram))

    @cached_property
    def _inverse(self) -> Float[Tensor, "row row"]:
        return torch.cholesky_inverse(torch.linalg.cholesky(self._damped))

    def solved(self, changes: Float[Tensor, "row"]) -> Float[Tensor, "row"]:
        """The weight of each row's natural gradient, in the step that moves the rows by about `changes`."""
        return self._inverse @ changes

    def unseen(self, weights: Float[Tensor, "row"]) -> Float[Tensor, "row"]:
        """How far each row moves under the step that asks the same of all other folds, and nothing of its own."""
        moves = self._damped @ weights
        for fold in self.folds[self.folds >= 0].unique():
            held = self.folds == fold
            moves[held] -= torch.linalg.solve(self._inverse[held][:, held], weights[held])
        return moves


def folds_of(clusters: Sequence[Hashable], strata: Sequence[Hashable], seed: int) -> Int[Tensor, "row"]:
    """Clusters stay whole, and each stratum is spread over all folds."""
    stratum = dict(zip(clusters, map(str, strata), strict=True))
    shuffled = random.Random(seed).sample(list(stratum), len(stratum))
    fold = {cluster: number % FOLDS for number, cluster in enumerate(sorted(shuffled, key=stratum.__getitem__))}
    return torch.tensor([fold[cluster] for cluster in clusters])
