"""`influence` on a classifier's last layer, with the exact damped Hessian."""

from __future__ import annotations

import math
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import ClassifierPairs
from untilt.biases.pair_tables import GIVEN, TARGET, Pairs
from untilt.curvature.hessian import LastLayer, hessian, residuals, solve
from untilt.locators.examples import DAMPING, Training
from untilt.methods.method import STRENGTHS, Fitted
from untilt.model import Classifier
from untilt.verify.guard import Guard
from untilt.verify.task import harm_to_task

from .pair_loss import PairLoss

# Only one number is chosen on them, and the layer is then fitted on all.
HELD_OUT = 0.25
# Three grids, each from a setting that does next to nothing to one that does too much.
GAP_WEIGHTS = (0.003, 0.03, 0.3, 3.0, 30.0, 1000.0)
STEP_SIZES = tuple(2.0**-power for power in range(12))
SHARES_UNLEARNT = (0.001, 0.003, 0.01, 0.03, 0.1)
# The default update is damped by a prior around the present weights, which more pairs outweigh.
PRIOR = 0.01
# A fairer layer may have this much more held-out loss than the best, as a share. The fairest can be far less accurate.
LOSS_SLACK = 0.05
NO_EDIT = Fitted([], "No step lowered the bias on held-out pairs within the guard, so no edit was made.")


class Candidate(NamedTuple):
    step: Float[Tensor, "output input"]
    setting: float
    """The weight of the gap, the size of the step, or the number of examples."""
    strength: float = 1


class LastLayerUpdates:
    """Each is fitted on most of the pairs, and its setting is chosen on the others."""

    def __init__(
        self, model: Classifier, bias: ClassifierPairs, guard: Guard, seed: int, damping: float | None
    ) -> None:
        self.model, self.bias, self.guard, self.damping = model, bias, guard, damping
        rest, self.held = bias.split(HELD_OUT, seed)
        self.pairs, self.validation = rest.pairs(model, "Reading pairs"), self.held.pairs(model)
        self.all_pairs = self.pairs.joined(self.validation)
        self.layer = LastLayer.of(model, self.all_pairs.given, self.all_pairs.changed)

    def minimum(self) -> Fitted:
        """Few labels teach less than the model knows, so they are followed only if they are clearly better."""
        labelled = self.bias.examples[0].label is not None and not self.pairs.are_scores
        teachers = ["the labels", "its own answers"] if labelled else ["its mean answers"]
        paths = {one: list(self._loss(self.pairs, one).path(GAP_WEIGHTS)) for one in teachers}
        if labelled:
            best = {teacher: min(map(self._label_losses, path), key=torch.mean) for teacher, path in paths.items()}
            gain = best["its own answers"] - best["the labels"]
            teachers = teachers if gain.mean() > 2 * gain.std() / math.sqrt(len(gain)) else teachers[1:]
        for teacher in teachers:
            # Without labels the model's own answers must be kept, which a part of a step may do where the whole fails.
            candidates = [
                Candidate(strength * step, weight, strength)
                for weight, step in zip(GAP_WEIGHTS, paths[teacher], strict=True)
                if not labelled or self._label_losses(step).mean() <= (1 + LOSS_SLACK) * best[teacher].mean()
                for strength in ([1] if labelled else STRENGTHS)
            ]
            if chosen := self._fairest(candidates):
                summary = (
                    f"Fitted the last layer towards {teacher}, with a weight of {chosen.setting:g} on the logit gap. "
                    f"Both were chosen on {len(self.held):,} held-out pairs."
                )
                summary += f" It was weakened to {chosen.strength:.0%} to keep the task." * (chosen.strength < 1)
                step = self._loss(self.all_pairs, teacher).minimum(chosen.setting, chosen.step)
                return Fitted([self.layer.change(chosen.strength * step)], summary)
        return NO_EDIT

    def single_step(self, size: float | None) -> Fitted:
        """H⁻¹(∇L(c) − ∇L(c̄)), each a mean over the pairs."""
        given, changed, _, labels = self.all_pairs if size else self.pairs
        targets = torch.nn.functional.one_hot(labels, max(given.logits.shape[1], 2))
        one, other = (residuals(side.logits.double(), targets).T @ self.layer.inputs(side) for side in (given, changed))
        curvature = hessian(self.layer.inputs(given), given.logits)
        direction = solve(curvature, (one - other) / len(targets), self.damping or DAMPING)
        candidates = [Candidate(own * direction, own) for own in ([size] if size else STEP_SIZES)]
        return self._chosen(candidates, size, "Took one influence step of size {:.3g} away from the attribute.")

    def without_examples(self, count: int | None) -> Fitted:
        """H⁻¹Σ∇L(z) / n over the most harmful training examples."""
        training, damping = Training.of(self.model, self.bias.training()), self.damping or DAMPING
        self.layer, total = training.layer, len(training.inputs)
        order = training.effects(self.bias, self.pairs, damping).argsort(descending=True)
        candidates = []
        for size in [min(count, total - 1)] if count else [math.ceil(share * total) for share in SHARES_UNLEARNT]:
            gradient = training.residuals[order[:size]].T @ training.inputs[order[:size]] / total
            candidates.append(Candidate(solve(training.curvature, gradient, damping), size))
        return self._chosen(candidates, count, "Unlearnt the {:,} most harmful training examples.")

    def _loss(self, pairs: Pairs, teacher: str) -> PairLoss:
        """Its own answers to the inputs as given keep its base rates. Its mean ones keep every unbiased answer."""
        table, line = self.layer.table(pairs), {"the labels": TARGET, "its own answers": GIVEN}.get(teacher)
        target = self.bias.target(table) if line is None else table[:, line].exp()
        return PairLoss(self.bias, self.layer, pairs, target, self.damping or PRIOR / len(self.pairs.paired))

    def _label_losses(self, step: Tensor) -> Float[Tensor, "example"]:
        table = self.layer.table(self.validation, step)
        return self.bias.disagreement(table, table[:, TARGET].exp())

    def _chosen(self, candidates: list[Candidate], fixed: float | None, summary: str) -> Fitted:
        chosen = candidates[0] if fixed else self._fairest(candidates)
        return Fitted([self.layer.change(chosen.step)], summary.format(chosen.setting)) if chosen else NO_EDIT

    def _fairest(self, candidates: list[Candidate]) -> Candidate | None:
        before = self.layer.table(self.validation)
        left = [
            fairer(self.held, before, self.layer.table(self.validation, one.step), self.guard) for one in candidates
        ]
        return candidates[left.index(min(left))] if min(left) < math.inf else None


def fairer(bias: ClassifierPairs, before: Tensor, after: Tensor, guard: Guard) -> float:
    """The bias that is left. It is infinite unless it is less than before and the task is kept."""
    then, now = (bias.figures(table)[bias.headline] for table in (before, after))
    return now if now < then and not harm_to_task(bias, before, after, guard) else math.inf
