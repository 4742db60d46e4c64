"""`influence` on a classifier's last layer, with the exact damped Hessian."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from untilt.biases.counterfactual import Counterfactual
from untilt.biases.pair_tables import CHANGED, GIVEN, TARGET, Pairs
from untilt.deferred import torch
from untilt.locators.curvature import LastLayer, hessian, residuals, solve
from untilt.locators.examples import DAMPING, Training, table_after
from untilt.methods.method import STRENGTHS, Fitted
from untilt.methods.pair_newton import PairProblem, Teacher
from untilt.model.classifier import Classifier, Reading
from untilt.verify.guard import Guard
from untilt.verify.task import harm_to_task

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

HELD_OUT = 0.25
GAP_WEIGHTS = (0.003, 0.03, 0.3, 3.0, 30.0, 1000.0)
STEP_SIZES = tuple(2.0**-power for power in range(12))
SHARES_UNLEARNT = (0.001, 0.003, 0.01, 0.03, 0.1)
ROUNDS = 10
# Iterated steps are damped by a prior around the present weights, which more pairs outweigh.
PRIOR = 0.01
# A fairer layer may have this much more validation loss than the best one, as a share of it.
LOSS_SLACK = 0.05
SUMMARIES = {
    "attribute": "Took one influence step of size {:.3g} away from the attribute.",
    "examples": "Unlearnt the {:,} most harmful training examples.",
}


class Candidate(NamedTuple):
    step: Float[Tensor, "output input"]
    setting: float
    """The weight of the gap, the size of the step, or the number of examples."""
    strength: float = 1


class LastLayerUpdate(NamedTuple):
    """The settings are those of `Influence`."""

    unlearn: str
    single_step: bool
    step_size: float | None
    top_k: int | None
    damping: float | None

    def fit(self, model: Classifier, bias: Counterfactual, guard: Guard, seed: int) -> Fitted:
        rest, held = bias.split(HELD_OUT, seed)
        pairs, validation = rest.pairs(model, "Reading pairs"), held.pairs(model)
        if self.unlearn == "examples":
            training = Training.of(model, bias.training())
            layer, candidates = training.layer, self._without_examples(rest, pairs, training)
        else:
            layer = LastLayer.of(model, pairs.given, pairs.changed, validation.given, validation.changed)
            if not self.single_step:
                return self._iterated(_Judge(held, layer, validation, guard), pairs)
            candidates = self._paper_steps(layer, pairs)
        judge, listed = _Judge(held, layer, validation, guard), list(candidates)
        chosen = listed[-1] if self.step_size or self.top_k else judge.fairest(listed)
        if chosen is None:
            return NO_EDIT
        return Fitted([layer.change(chosen.step)], SUMMARIES[self.unlearn].format(chosen.setting))

    def _iterated(self, judge: _Judge, pairs: Pairs) -> Fitted:
        """Few labels teach less than the model knows, so they are followed only if they are clearly better."""
        labelled = judge.bias.examples[0].label is not None and not pairs.are_scores
        teachers: list[Teacher] = ["the labels", "its own answers"] if labelled else ["its mean answers"]
        damping = self.damping or PRIOR / len(pairs.paired)
        paths = {one: list(PairProblem.of(judge.layer, [pairs], one, damping).path(GAP_WEIGHTS)) for one in teachers}
        best = {teacher: min(map(judge.losses, path), key=torch.mean) for teacher, path in paths.items()}
        gain = best[teachers[-1]] - best[teachers[0]]
        for teacher in teachers if gain.mean() > 2 * gain.std() / math.sqrt(len(gain)) else teachers[-1:]:
            bearable = (1 + LOSS_SLACK) * best[teacher].mean() if labelled else math.inf
            steps = zip(GAP_WEIGHTS, paths[teacher], strict=True)
            # Without labels the model's own answers must be kept, which a part of a step may do where the whole fails.
            candidates = [
                Candidate(strength * step, weight, strength)
                for weight, step in steps
                if judge.losses(step).mean() <= bearable
                for strength in ([1] if labelled else STRENGTHS)
            ]
            if chosen := judge.fairest(candidates):
                whole = PairProblem.of(judge.layer, [pairs, judge.pairs], teacher, damping)
                summary = (
                    f"Took Newton steps on the last layer, towards {teacher}, "
                    f"with a weight of {chosen.setting:g} on the logit gap. "
                    f"Both were chosen on {len(judge.bias):,} held-out pairs."
                )
                summary += f" It was weakened to {chosen.strength:.0%} to keep the task." * (chosen.strength < 1)
                step = chosen.strength * whole.minimise(chosen.setting, chosen.step)
                return Fitted([judge.layer.change(step)], summary)
        return NO_EDIT

    def _paper_steps(self, layer: LastLayer, pairs: Pairs) -> Iterator[Candidate]:
        targets = torch.nn.functional.one_hot(pairs.targets, max(pairs.given.logits.shape[1], 2))

        def gradient(side: Reading) -> Tensor:
            return residuals(side.logits.double(), targets).T @ layer.inputs(side) / len(targets)

        curvature = hessian(layer.inputs(pairs.given), pairs.given.logits)
        direction = solve(curvature, gradient(pairs.given) - gradient(pairs.changed), self.damping or DAMPING)
        for size in [self.step_size] if self.step_size else STEP_SIZES:
            yield Candidate(size * direction, size)

    def _without_examples(self, bias: Counterfactual, pairs: Pairs, training: Training) -> Iterator[Candidate]:
        """Each round ranks the remaining examples anew, and takes the Newton step that forgets the worst."""
        total = len(training.inputs)
        most = min(self.top_k or max(round(SHARES_UNLEARNT[-1] * total), 1), total - 1)
        if self.single_step:
            plans = [[most]] if self.top_k else [[max(round(share * total), 1)] for share in SHARES_UNLEARNT]
        else:
            plans = [sorted({math.ceil(most * ((turn + 1) / ROUNDS) ** 2) for turn in range(ROUNDS)})]
        for plan in plans:
            step = training.inputs.new_zeros(training.logits.shape[1], training.inputs.shape[1])
            kept = torch.ones(total, dtype=torch.bool)
            for count in plan:
                logits = training.logits + training.inputs @ step.T
                curvature = hessian(training.inputs[kept], logits[kept]) * kept.sum() / total
                effects = training.effects(bias, pairs, step, curvature, self.damping or DAMPING).masked_fill(
                    ~kept, -torch.inf
                )
                worst = effects.topk(count - int((~kept).sum())).indices
                pull = residuals(logits[worst], training.targets[worst]).T @ training.inputs[worst] / total
                step, kept[worst] = step + solve(curvature, pull, self.damping or DAMPING), False
                yield Candidate(step, count)


NO_EDIT = Fitted([], "No step lowered the bias on held-out pairs within the guard, so no edit was made.")


def fairer(bias: Counterfactual, before: Tensor, after: Tensor, guard: Guard) -> float | None:
    """The bias that is left, if it is less than before and the task is kept."""
    then, now = (bias.figures(table)[bias.headline] for table in (before, after))
    return now if now < then and not harm_to_task(bias, before, after, guard) else None


class _Judge(NamedTuple):
    """Tries steps on the held-out pairs."""

    bias: Counterfactual
    layer: LastLayer
    pairs: Pairs
    guard: Guard

    def losses(self, step: Tensor) -> Float[Tensor, "example"]:
        if self.pairs.are_scores:  # which have no classes
            return torch.zeros(len(self.bias))
        table = table_after(self.layer, self.pairs, step)
        chances = table[torch.arange(len(table)), :TARGET, self.pairs.targets]
        return -(chances[:, GIVEN] + torch.where(self.pairs.paired, chances[:, CHANGED], chances[:, GIVEN])) / 2

    def fairest(self, candidates: list[Candidate]) -> Candidate | None:
        before = table_after(self.layer, self.pairs, torch.zeros_like(candidates[0].step))
        left = (
            fairer(self.bias, before, table_after(self.layer, self.pairs, one.step), self.guard) for one in candidates
        )
        allowed = [entry for entry in zip(left, candidates, strict=True) if entry[0] is not None]
        return min(allowed, key=lambda entry: entry[0] or 0)[1] if allowed else None
