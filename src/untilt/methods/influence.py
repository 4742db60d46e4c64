"""Fast Model Debiasing (Chen et al., 2023): Newton steps on a classifier's last layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from untilt.biases.counterfactual import CHANGED, GIVEN, TARGET, Counterfactual, Pairs
from untilt.deferred import torch
from untilt.locators.curvature import LastLayer, hessian, residuals, solve
from untilt.locators.examples import DAMPING, Training, table_after
from untilt.methods.method import Fitted, Method
from untilt.methods.pair_newton import PairProblem
from untilt.model.classifier import Classifier, ClassifierOutline, Reading
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

HELD_OUT = 0.25
GAP_WEIGHTS = (0.003, 0.03, 0.3, 3.0, 30.0, 1000.0)
STEP_SIZES = tuple(2.0**-power for power in range(12))
SHARES_UNLEARNT = (0.001, 0.003, 0.01, 0.03, 0.1)
ROUNDS = 10
# Iterated steps are damped by a prior around the present weights, which more pairs outweigh.
PRIOR = 0.05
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


class Influence(Method):
    """Unlearns a classifier's bias from its last layer, with the exact damped Hessian."""

    kinds = ("counterfactual",)

    method: Literal["influence"] = "influence"
    unlearn: Literal["attribute", "examples"] = "attribute"
    """`attribute` needs only the pairs. `examples` removes the most harmful of the training examples."""
    single_step: bool = False
    """One step, as in the paper, instead of as many as help."""
    step_size: PositiveFloat | None = None
    """Of the single step for the attribute. By default it is chosen on held-out pairs."""
    top_k: PositiveInt | None = None
    """How many examples to unlearn. By default it is chosen on held-out pairs."""
    damping: PositiveFloat | None = None
    """Added to the Hessian's diagonal, for features scaled to unit mean square. By default it suits the update."""

    @model_validator(mode="after")
    def _settings_belong_together(self) -> Self:
        if self.top_k and self.unlearn != "examples":
            raise ValueError("`top_k` needs `unlearn: examples`.")
        if self.step_size and not (self.single_step and self.unlearn == "attribute"):
            raise ValueError("`step_size` needs `single_step: true` and `unlearn: attribute`.")
        return self

    def check(self, model: ClassifierOutline, bias: Counterfactual) -> None:
        if self.unlearn == "examples":
            bias.training()

    def _fit(self, model: Classifier, bias: Counterfactual, guard: Guard, seed: int) -> Fitted:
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
        labelled = judge.bias.examples[0].label is not None
        damping = self.damping or PRIOR / len(pairs.paired)
        paths = {
            use_labels: list(PairProblem.of(judge.layer, [pairs], use_labels, damping).path(GAP_WEIGHTS))
            for use_labels in {False, labelled}
        }
        best = {use_labels: min(map(judge.losses, path), key=torch.mean) for use_labels, path in paths.items()}
        gain = best[False] - best[labelled]
        for use_labels in (True, False) if gain.mean() > 2 * gain.std() / math.sqrt(len(gain)) else (False,):
            bearable = (1 + LOSS_SLACK) * best[use_labels].mean()
            steps = zip(GAP_WEIGHTS, paths[use_labels], strict=True)
            if chosen := judge.fairest(
                [Candidate(step, weight) for weight, step in steps if judge.losses(step).mean() <= bearable]
            ):
                whole = PairProblem.of(judge.layer, [pairs, judge.pairs], use_labels, damping)
                teacher = "the labels" if use_labels else "its mean answer to each pair"
                summary = (
                    f"Took Newton steps on the last layer, towards {teacher}, "
                    f"with a weight of {chosen.setting:g} on the logit gap. "
                    f"Both were chosen on {len(judge.bias):,} held-out pairs."
                )
                return Fitted([judge.layer.change(whole.minimise(chosen.setting, chosen.step))], summary)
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


class _Judge(NamedTuple):
    """Tries steps on the held-out pairs."""

    bias: Counterfactual
    layer: LastLayer
    pairs: Pairs
    guard: Guard

    def figures(self, step: Tensor) -> dict[str, float]:
        found = self.bias.metrics(
            table_after(self.layer, self.pairs, step), torch.ones(1, len(self.bias), dtype=torch.float64)
        )
        return {key: float(value) for key, value in found.items()}

    def losses(self, step: Tensor) -> Float[Tensor, "example"]:
        table = table_after(self.layer, self.pairs, step)
        chances = table[torch.arange(len(table)), :TARGET, self.pairs.targets]
        return -(chances[:, GIVEN] + torch.where(self.pairs.paired, chances[:, CHANGED], chances[:, GIVEN])) / 2

    def fairest(self, candidates: list[Candidate]) -> Candidate | None:
        before = self.figures(torch.zeros_like(candidates[0].step))
        # One held-out pair answered differently is no evidence against a step.
        slack = 100 / len(self.bias)
        tried = [(self.figures(candidate.step), candidate) for candidate in candidates]
        allowed = [
            (after["counterfactual_bias"], candidate)
            for after, candidate in tried
            if after["counterfactual_bias"] < before["counterfactual_bias"]
            and self.guard.outcome(before, after, slack)["passed"]
        ]
        return min(allowed, key=lambda entry: entry[0])[1] if allowed else None
