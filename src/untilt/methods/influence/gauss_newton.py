"""`influence` on a language model: natural-gradient steps on a few matrices, with Kronecker factors of the Fisher."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.curvature.gram import Gradients, Linearised, Whitening, gradients_of
from untilt.curvature.taps import tapped
from untilt.edits.changes import Change, attached
from untilt.errors import InputError
from untilt.methods.method import Fitted, within_guard
from untilt.model import Model
from untilt.model.runner import Batch, distinct_tokens, each_batch, log_probs
from untilt.verify.guard import Guard

from .dual import DualProblem, folds_of

FEWEST_EXAMPLES = 8
# The model is not its tangent, so each step corrects what a real pass shows to be left, and holds the targets tighter.
RIDGES = (0.1, 0.01, 0.001)
# Targets may depend on where the scores end up. They settle within so many solves, each of which costs no pass.
PROJECTIONS = 100
# With `overshoot`: unseen examples move about a third as far as the fitted ones.
MAX_OVERSHOOT = 3.0
# A tighter step may leave this much more of the bias on held-out examples, as a share of it.
TOLERANCE = 0.01
NO_EDIT = Fitted([], "No step lowered the bias on held-out examples, so no edit was made.")


@dataclass(frozen=True)
class TextProblem:
    model: Model
    bias: TokenBias
    rows: TokenBias
    """The examples of `bias`, and then its invariants, whose scores are to stay."""
    linear: Linearised
    dual: DualProblem

    @classmethod
    def of(cls, model: Model, bias: TokenBias, whiten: Mapping[str, Whitening], tokens: int, seed: int) -> TextProblem:
        bias = _affordable(model, bias, tokens, seed)
        if len(set(bias.bootstrap_clusters())) < 2:
            raise InputError("There are too few distinct examples to hold some out while the step is chosen.")
        rows = bias.with_examples([*bias.examples, *bias.invariants(seed)])

        def work(batch: Batch) -> Gradients:
            with tapped(model, list(whiten)) as taps:
                scores = rows.scores(log_probs(model, batch, normalise=bias.needs_normalising(batch)))
                owners = torch.where(batch.layout.position >= 0, batch.layout.example, -1).flatten()
                return gradients_of(taps, whiten, batch.indices, scores, owners)

        batches = each_batch(
            model, rows.queries(model), work, label="Taking gradients", total=len(rows), apart="examples"
        )
        linear = Linearised.of((part for _, part in batches), whiten)
        folds = torch.nn.functional.pad(
            folds_of(bias.bootstrap_clusters(), bias.strata(), seed), (0, len(rows) - len(bias)), value=-1
        )
        return cls(model, bias, rows, linear, DualProblem(linear.gram(), folds))

    def solved(self, overshoot: bool, guard: Guard) -> Fitted:
        """Brings each example to its target and no further. Cross-validation may then take less of the step."""
        before, own = self.linear.values, slice(len(self.bias))
        strengths = torch.arange(0, (MAX_OVERSHOOT if overshoot else 1) + 0.01, 0.05, dtype=torch.float64)
        weights, reached, unseen = torch.zeros_like(before), before, torch.zeros_like(before[own])
        strength, level = 0.0, float(self.bias.level_of(before[own]))
        for ridge in RIDGES:
            dual = replace(self.dual, ridge=ridge)
            moves = dual.unseen(self._towards_targets(dual, before, reached))[own]
            least, best = self.bias.level_of(before[own, None] + moves[:, None] * strengths).min(0)
            if not best or least > level + TOLERANCE * self.bias.level_of(before[own]):
                break
            tried = self._towards_targets(dual, reached - dual.gram @ weights, reached)
            if self._miss(scores := self._scores(self.linear.step(tried))) >= self._miss(reached):
                break
            weights, reached, unseen, strength, level = tried, scores, moves, float(strengths[best]), float(least)
        if not overshoot:
            strength = self._short_of_reversal(strength, before[own], reached[own])
        return self._fitted(strength * weights, strength * unseen, "Took Gauss-Newton steps", guard)

    def single_step(self, size: float | None, guard: Guard) -> Fitted:
        """The paper's update, H⁻¹Σ(∇L(c) − ∇L(c̄)) / n: down the natural gradient of the bias."""
        before, own = self.linear.values[: len(self.bias)], self.dual.folds >= 0
        with torch.enable_grad():
            scores = self.linear.values.clone().requires_grad_()
            [leaning] = torch.autograd.grad(-self.bias.level_of(scores[: len(before)]), scores)
        others = (self.dual.folds[:, None] != self.dual.folds)[own]
        unseen = (self.dual.gram[own] * others) @ leaning * len(before) / (others & own).sum(-1).clamp(min=1)
        if size is None:
            sizes = before.abs().mean() / unseen.abs().mean().clamp(min=1e-30) * 2 ** torch.linspace(-6, 2, 33)
            sizes = torch.nn.functional.pad(sizes, (1, 0))
            size = float(sizes[self.bias.level_of(before[:, None] + unseen[:, None] * sizes).argmin()])
        if not size:
            return NO_EDIT
        return self._fitted(size * leaning, size * unseen, f"Took one influence step of size {size:.3g}", guard)

    def _towards_targets(self, dual: DualProblem, start: Float[Tensor, "row"], scores: Tensor) -> Float[Tensor, "row"]:
        """The weights of the least step that takes the rows, to first order, from `start` to their targets.

        Args:
            scores: A first guess at where they end up.
        """
        margins = torch.zeros(len(self.bias), dtype=torch.float64)
        for _ in range(PROJECTIONS):
            weights = dual.solved(self._targets(scores, margins) - start)
            scores, earlier = start + dual.gram @ weights, scores
            margins += self.bias.imbalance(scores[: len(self.bias)]) / 2
            if torch.allclose(scores, earlier):
                break
        return weights

    def _targets(self, scores: Float[Tensor, "row"], margins: Tensor | float = 0) -> Float[Tensor, "row"]:
        before, invariant = self.linear.values.tensor_split([len(self.bias)])
        return torch.cat([self.bias.targets(before, scores[: len(before)] + margins) - margins, invariant])

    def _miss(self, scores: Float[Tensor, "row"]) -> float:
        return float((self._targets(scores) - scores).norm())

    def _short_of_reversal(self, most: float, before: Float[Tensor, "example"], reached: Tensor) -> float:
        """The greatest strength at which no group of examples has crossed over to the other side."""
        strengths = torch.linspace(most, 0, 101).tolist()
        return next(one for one in strengths if not (one and self.bias.is_reversed(before, before.lerp(reached, one))))

    def _scores(self, changes: Sequence[Change]) -> Float[Tensor, "row"]:
        with attached(self.model, changes):
            return self.rows.scores(self.rows.table(self.model, "Trying the step")).double()

    def _fitted(
        self, weights: Float[Tensor, "row"], unseen: Float[Tensor, "example"], how: str, guard: Guard
    ) -> Fitted:
        """`unseen` is how far each example would move if it were held out."""
        if not weights.any():
            return NO_EDIT
        summary = f"{how} on {len(self.linear.whiten)} matrices, fitted on {len(self.bias):,} examples."
        if invariants := len(self.rows) - len(self.bias):
            summary += f" The scores of {invariants:,} invariant examples were held in place."
        fitted = within_guard(self.model, Fitted(self.linear.step(weights), summary), guard)
        if not fitted.changes:
            return fitted
        before, reached = (scores[: len(self.bias)] for scores in (self.linear.values, self._scores(fitted.changes)))
        estimate = before + fitted.strength * unseen
        (name, old), (_, new), (_, held_out) = map(self.bias.in_brief, (before, reached, estimate))
        outcome = (
            f" On the fit examples, {name} goes from {old:.3g} to {new:.3g}, "
            f"and by estimate to {held_out:.3g} where each is held out in turn."
        )
        return fitted._replace(summary=fitted.summary + outcome)


def _affordable(model: Model, bias: TokenBias, tokens: int, seed: int) -> TokenBias:
    """About `tokens` tokens' worth of examples. The large strata give way first."""
    some = bias.affordable(model, tokens, seed)
    # That has a floor of examples, which long texts would take far past the budget.
    if (held := sum(map(distinct_tokens, some.queries(model)))) > 2 * tokens:
        some = some.sample(max(len(some) * tokens // held, FEWEST_EXAMPLES), seed)
    if len(set(strata := bias.strata())) == 1:
        return some
    seen, ranks = Counter[Hashable](), {}
    for index in torch.randperm(len(bias), generator=torch.Generator().manual_seed(seed)).tolist():
        seen[strata[index]] += 1
        ranks[index] = seen[strata[index]]
    return bias.select(sorted(sorted(ranks, key=ranks.__getitem__)[: len(some)]))
