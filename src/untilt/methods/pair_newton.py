"""Damped Newton steps on the pairs' cross-entropy and on the gap between their logits. The problem is convex."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from untilt.biases.pair_tables import Pairs, class_log_probs
from untilt.deferred import torch
from untilt.locators.curvature import LastLayer, hessian, residuals, solve

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

Teacher = Literal["the labels", "its own answers", "its mean answers"]
"""Its own answers to the inputs as given keep its base rates. The mean over both sides keeps every unbiased answer."""

MAX_STEPS = 25
MAX_HALVINGS = 20
# Newton's method stops when its next step promises to lower the loss by less than this.
TOLERANCE = 1e-4


@dataclass(frozen=True)
class PairProblem:
    """The first half of the rows are the inputs as given, and the second half their counterfactuals."""

    inputs: Float[Tensor, "side input"]
    logits: Float[Tensor, "side output"]
    targets: Float[Tensor, "side class"]
    damping: float
    are_scores: bool = False
    """Then the loss is the squared distance from the targets, in place of the cross-entropy."""

    @classmethod
    def of(cls, layer: LastLayer, parts: Sequence[Pairs], teacher: Teacher, damping: float) -> PairProblem:
        sides = [*(pairs.given for pairs in parts), *(pairs.changed for pairs in parts)]
        logits = torch.cat([side.logits for side in sides]).double()
        inputs = torch.cat([layer.inputs(side) for side in sides])
        means = logits.view(2, -1, logits.shape[1]).mean(0)
        if parts[0].are_scores:
            return cls(inputs, logits, means.repeat(2, 1), damping, are_scores=True)
        targets = class_log_probs(means if teacher == "its mean answers" else logits.chunk(2)[0]).exp()
        if teacher == "the labels":
            targets = torch.nn.functional.one_hot(
                torch.cat([pairs.targets for pairs in parts]), targets.shape[1]
            ).double()
        return cls(inputs, logits, targets.repeat(2, 1), damping)

    def path(self, gap_weights: Sequence[float]) -> Iterator[Float[Tensor, "output input"]]:
        """The best step for each weight, each found from the last."""
        step = self.inputs.new_zeros(self.logits.shape[1], self.inputs.shape[1])
        for weight in gap_weights:
            yield (step := self.minimise(weight, step))

    def minimise(self, gap_weight: float, step: Float[Tensor, "output input"]) -> Float[Tensor, "output input"]:
        differences = _differences(self.inputs)
        gap_curvature = gap_weight * torch.kron(self._centring, differences.T @ differences / len(differences))
        if self.are_scores:  # one Newton step solves it
            gradient = (self.logits - self.targets).T @ self.inputs / len(self.inputs)
            gradient += gap_weight * _differences(self.logits).T @ differences / len(differences)
            return -solve(self.inputs.T @ self.inputs / len(self.inputs) + gap_curvature, gradient, self.damping)
        for _ in range(MAX_STEPS):
            logits = self.logits + self.inputs @ step.T
            gradient = residuals(logits, self.targets).T @ self.inputs / len(logits) + self.damping * step
            gradient += gap_weight * (_differences(logits) @ self._centring).T @ differences / len(differences)
            # The Hessian only aims the step, so single precision will do.
            direction = solve(hessian(self.inputs.float(), logits) + gap_curvature, gradient, self.damping)
            promise, loss = float((direction * gradient).sum()), self._loss(gap_weight, step)
            sizes = (2.0**-halvings for halvings in range(MAX_HALVINGS))
            size = next(
                (
                    size
                    for size in sizes
                    if self._loss(gap_weight, step - size * direction) <= loss - size * promise / 4
                ),
                0,
            )
            step = step - size * direction
            if promise < TOLERANCE or not size:
                break
        return step

    @property
    def _centring(self) -> Float[Tensor, "output output"]:
        """Adding one number to all logits changes no answer, so it is no gap."""
        outputs = self.logits.shape[1]
        return torch.eye(outputs, dtype=torch.float64) - (outputs > 1) / outputs

    def _loss(self, gap_weight: float, step: Tensor) -> float:
        logits = self.logits + self.inputs @ step.T
        gap = (_differences(logits) @ self._centring).square().sum(-1).mean()
        misses = -(self.targets * class_log_probs(logits)).sum(-1).mean()
        return float(misses + gap_weight * gap / 2 + self.damping * step.square().sum() / 2)


def _differences(sides: Float[Tensor, "side feature"]) -> Float[Tensor, "pair feature"]:
    given, changed = sides.chunk(2)
    return given - changed
