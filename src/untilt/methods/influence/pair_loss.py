"""The convex loss of a last layer on pairs: their disagreement with a target, and the gap between their logits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import ClassifierPairs
from untilt.biases.pair_tables import Pairs, pair_table
from untilt.curvature.hessian import LastLayer, hessian
from untilt.methods.optimising import minimise


@dataclass(frozen=True)
class PairLoss:
    bias: ClassifierPairs
    layer: LastLayer
    pairs: Pairs
    target: Float[Tensor, "example class"]
    damping: float

    def path(self, gap_weights: Sequence[float]) -> Iterator[Float[Tensor, "output input"]]:
        """The best step for each weight, each found from the last."""
        step = self.layer.no_step(self.pairs)
        for weight in gap_weights:
            yield (step := self.minimum(weight, step))

    def minimum(self, gap_weight: float, start: Float[Tensor, "output input"]) -> Float[Tensor, "output input"]:
        sides = self.pairs.given, self.pairs.changed
        inputs, logits = torch.stack([*map(self.layer.inputs, sides)]), torch.stack([one.logits for one in sides])
        # Adding one number to all logits changes no answer, so it is no gap.
        centring = torch.eye(len(start), dtype=torch.float64) - (len(start) > 1) / len(start)
        flat, moved, differences = (
            inputs.flatten(0, 1),
            (logits + inputs @ start.T).flatten(0, 1),
            inputs[0] - inputs[1],
        )
        curvature = flat.T @ flat / len(flat) if self.pairs.are_scores else hessian(flat, moved)
        curvature += gap_weight * torch.kron(centring, differences.T @ differences / len(differences))
        root = torch.linalg.cholesky(curvature + self.damping * torch.eye(len(curvature)))

        def step(whitened: Tensor) -> Tensor:
            """In these coordinates, the search's first step is Newton's."""
            return start + torch.linalg.solve_triangular(root.T, whitened[:, None], upper=True).view_as(start)

        def loss(whitened: Tensor) -> Tensor:
            given, changed = logits + inputs @ (change := step(whitened)).T
            miss = self.bias.disagreement(pair_table(self.pairs, given, changed), self.target).mean()
            gap = ((given - changed) @ centring).square().sum(-1).mean()
            return miss + (gap_weight * gap + self.damping * change.square().sum()) / 2

        return step(minimise(loss, start.new_zeros(start.numel())))
