"""`influence` on a language model: a natural-gradient step on some MLPs, with Kronecker factors of the Fisher."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from untilt.deferred import torch
from untilt.edits.changes import attached
from untilt.errors import InputError
from untilt.locators.kernel import Gradients, Linearised, Whitening, gradients_of
from untilt.methods.bounded import minimise
from untilt.methods.dual_newton import DualProblem, folds_of
from untilt.methods.method import Fitted
from untilt.methods.text_aims import MAX_MARGIN, MAX_STRETCH, Aims, aims_for
from untilt.model.model import Model
from untilt.model.packing import Batch, distinct_tokens
from untilt.model.passes import log_probs
from untilt.model.runner import each_batch
from untilt.model.taps import tapped

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

# Real passes correct the strengths so many times, or until that moves the scores by under this share of the step.
CORRECTIONS, SETTLED = 2, 0.2
SIZED_ON = 64
NO_EDIT = Fitted([], "No step lowered the bias on held-out examples, so no edit was made.")


@dataclass(frozen=True)
class TextProblem:
    model: Model
    aims: Aims
    linear: Linearised
    dual: DualProblem

    @classmethod
    def of(cls, model: Model, bias: Any, whiten: Mapping[str, Whitening], tokens: int, seed: int) -> TextProblem:
        aims = _affordable(model, bias, tokens, seed)
        if len({row.family for row in aims.rows if row.role == "example"}) < 2:
            raise InputError("There are too few distinct examples to hold some out while the step is chosen.")

        def work(batch: Batch) -> Gradients:
            with tapped(model, list(whiten)) as taps:
                scores = aims.bias.scores(log_probs(model, batch, normalise=bias.needs_normalising(batch)))
                owners = torch.where(batch.layout.position >= 0, batch.layout.example, -1).flatten()
                return gradients_of(taps, whiten, batch.indices, scores, owners)

        probes = aims.bias.probes(model)
        batches = each_batch(model, probes, work, label="Taking gradients", total=len(aims.rows), apart="examples")
        linear = Linearised.of((part for _, part in batches), whiten)
        folds = folds_of(
            [row.family for row in aims.rows], [(row.domain, row.role == "definition") for row in aims.rows], seed
        )
        folds = folds.masked_fill(aims.having("support"), -1)
        return cls(model, aims, linear, DualProblem(linear.kernel(), folds))

    def solved(self, overshoot: bool) -> Fitted:
        """Strengths are chosen on rows that the step has not seen: to first order, and then around real passes."""
        before, wishes = self.linear.values, self.aims.wishes(self.linear.values)
        highest = torch.tensor([1, MAX_STRETCH, *[MAX_MARGIN] * (wishes.shape[1] - 2)], dtype=torch.float64)
        highest = highest if overshoot else (torch.arange(len(highest)) < 2).double()
        unseen = self.dual.unseen(wishes)

        def best_near(tried: Tensor, reached: Tensor, slope: float) -> tuple[Tensor, Tensor]:
            def expected(free: Tensor) -> Tensor:
                return reached + slope * unseen @ (torch.cat([highest[:1], free]) - tried)

            free = minimise(lambda free: self.aims.loss(expected(free), before), highest[1:], rate=0.1)
            return torch.cat([highest[:1], free]), expected(free)

        own = self.aims.having("example")
        strengths, reached = best_near(torch.zeros_like(highest), before, 1)
        for _ in range(CORRECTIONS):
            tried, real = strengths, self._really_unseen(wishes @ strengths)
            slope = (real - before)[own].norm() / (unseen @ tried)[own].norm().clamp(min=1e-30)
            strengths, reached = best_near(tried, real, float(slope.clamp(0.25, 4)))
            if (reached - real)[own].norm() < SETTLED * (real - before)[own].norm():
                break
        weights = self.dual.weights(wishes @ strengths[:, None])[:, 0]
        return self._fitted(weights, reached, "Took a Gauss-Newton step")

    def single_step(self, size: float | None) -> Fitted:
        """The paper's update: the natural gradient of the mean gap."""
        before, own = self.linear.values, self.aims.having("example")
        leaning = self.aims.wishes(before)[:, 1:].sum(-1).sign() * own / own.sum()
        others = self.dual.folds[:, None] != self.dual.folds
        unseen = (self.dual.kernel * others) @ leaning * own.sum() / (others & own).sum(-1).clamp(min=1)
        chosen = size is None
        if size is None:
            sizes = (
                before[own].abs().mean() / unseen[own].abs().mean().clamp(min=1e-30) * 2 ** torch.linspace(-6, 2, 33)
            )
            size = float(min(sizes, key=lambda size: float(self.aims.loss(before + size * unseen, before))))
        return self._fitted(
            size * leaning, before + size * unseen, f"Took one influence step of size {size:.3g}", chosen
        )

    def _really_unseen(self, wish: Float[Tensor, "row"]) -> Float[Tensor, "row"]:
        """Each example's score under the step fitted without its fold. The model falls short of its tangent."""
        scores, own = self.linear.values.clone(), self.aims.having("example")
        for fold in self.dual.folds[own].unique():
            held = self.dual.folds == fold
            tried = self.aims.bias.select((held & own).nonzero()[:, 0].tolist())
            with attached(self.model, self.linear.step(self.dual.weights(wish[:, None], ~held)[:, 0])):
                scores[held & own] = tried.scores(tried.table(self.model, "Trying the step")).double()
        return scores

    def _fitted(self, weights: Tensor, unseen: Tensor, how: str, must_help: bool = True) -> Fitted:
        before = self.linear.values
        if must_help and not self.aims.loss(unseen, before) < self.aims.loss(before, before):
            return NO_EDIT
        changes, own = self.linear.step(weights), self.aims.having("example").nonzero()[:, 0]
        # The tangent is furthest off for the rows that the step was aimed at, so these get a real pass.
        with attached(self.model, changes):
            tried = self.aims.bias.select(own.tolist())
            reached = before.index_put((own,), tried.scores(tried.table(self.model, "Trying the step")).double())
        figures = [self.aims.figure(scores) for scores in (before, unseen, reached)]
        summary = (
            f"{how} on {len(self.linear.whiten)} MLPs, fitted on {len(own):,} examples. "
            f"On those, {self.aims.source.headline} goes from {figures[0]:.3g} to {figures[2]:.3g}, and by estimate to "
            f"{figures[1]:.3g} where each is held out in turn."
        )
        return Fitted(changes, summary)


def _affordable(model: Model, bias: Any, tokens: int, seed: int) -> Aims:
    """About `tokens` tokens' worth of rows. The large domains give way first."""
    some = aims_for(bias.sample(SIZED_ON, seed), seed)
    own = some.bias.with_examples(row.example for row in some.rows if row.role not in ("definition", "support"))
    count = tokens * len(some.source) // max(sum(map(distinct_tokens, own.probes(model))), 1)
    seen: dict[object, int] = {}
    ranks = {}
    for index in torch.randperm(len(bias), generator=torch.Generator().manual_seed(seed)).tolist():
        domain = getattr(bias.examples[index], "domain", None)
        ranks[index] = seen[domain] = seen.get(domain, 0) + 1
    return aims_for(bias.select(sorted(sorted(ranks, key=ranks.__getitem__)[: max(count, SIZED_ON)])), seed)
