"""Head ablation: replace a few heads' outputs by a constant."""

from __future__ import annotations

from bisect import bisect_left
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.edits.changes import Affine, attached
from untilt.errors import InputError
from untilt.locators.effects import Experiment
from untilt.locators.parts import everywhere
from untilt.locators.scan import general_ablation_values, scan
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, Method
from untilt.model import Head, HeadName, Model, ModelSpec, Z
from untilt.progress import progress
from untilt.report.wording import counted
from untilt.verify.guard import Guard, Judgement

from .sets import MIN_GAIN, ablation, grow
from .shares import share_path

# The size of the set is one number, which few examples settle.
HELD_OUT = 0.25
# Every leading head is run on all of them, so this sets the time of a fit.
FIT_TOKENS = 2048
# About as many whole heads as the guard allows.
QUICK_HEADS = 4

Shares = dict[Head, float]


class AblateHeads(Method):
    """Ablates named heads, or the set that removes the most bias within the guard."""

    requires = (TokenBias,)
    method: Literal["ablate_heads"] = "ablate_heads"
    heads: list[HeadName] | None = Field(None, min_length=1)
    """Exactly these heads, written as `layer.head`."""
    top_k: PositiveInt | None = None
    """The best set of this many heads. With neither this nor `heads`, as many as help and the guard allows."""
    partial: bool = True
    """Whether, with neither `heads` nor `top_k`, a head may be moved only part of the way to its replacement."""
    replacement: Literal["mean", "zero"] = "mean"
    """`mean` is the head's mean output on the guard's text, without the first position."""
    examples: PositiveInt | None = None
    """How many examples to choose heads on. By default about 2,000 tokens' worth, and at least 32."""

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        if self.heads and self.top_k:
            raise ValueError("give `heads` or `top_k`, not both.")
        return self

    def check(self, model: ModelSpec, bias: TokenBias) -> None:
        for head in self.heads or ():
            model.architecture.check_head(*head)
        if (self.top_k or 0) > (total := model.architecture.n_layers * model.architecture.n_heads):
            raise InputError(f"top_k is {self.top_k}, but {model.name} has only {total} heads.")

    def quick(self, model: Model, bias: TokenBias) -> Method:
        return AblateHeads(heads=scan(model, bias, parts=["head"], verify=QUICK_HEADS).top_heads(QUICK_HEADS))

    def _fit(self, model: Model, bias: TokenBias, guard: Guard, seed: int) -> Fitted:
        values = general_ablation_values(model, guard, self.replacement, model.architecture.points(Z))
        if self.heads:
            shares = dict.fromkeys(self.heads, 1.0)
            return Fitted(ablation(model, shares, values), self._summary(shares))
        rest, held = (bias, bias) if self.top_k else bias.for_choosing(HELD_OUT, seed)
        sample, judged = (part.affordable(model, FIT_TOKENS, seed, self.examples) for part in (rest, held))
        experiment = Experiment(model, sample, list(sample.queries(model)), everywhere(values))
        in_part = self.partial and not self.top_k
        allowed = _partly(experiment, values, guard) if in_part else [*grow(experiment, values, guard, self.top_k)]
        if not allowed:
            return Fitted([], "No head removes bias within the guard, so no edit was made.")
        sets = [{}, *(shares for shares, _ in allowed)]
        levels = [_level(model, judged, ablation(model, shares, values)) for shares in sets]
        near_best = (index for index, level in enumerate(levels) if level <= min(levels) + MIN_GAIN * levels[0])
        chosen = len(allowed) if self.top_k else next(near_best)
        curve = {
            "labels": [counted(len(shares), "head") if in_part else f"+{[*shares][-1]}" for shares in sets[1:]],
            "levels": levels,
            "costs": [0, *(cost for _, cost in allowed)],
            "limit": guard.max_perplexity_increase,
            "chosen": chosen,
        }
        findings = {"curve": curve, "heads": {str(head): share for head, share in sets[chosen].items()}}
        if not chosen:
            return Fitted([], "No set of heads helped on held-out examples, so no edit was made.", findings)
        short = f" The guard allowed no more of the {self.top_k} asked for." * (chosen < (self.top_k or 0))
        return Fitted(ablation(model, sets[chosen], values), self._summary(sets[chosen]) + short, findings)

    def _summary(self, shares: Shares) -> str:
        ranked = sorted(shares, key=lambda head: -shares[head])
        named = ", ".join(str(head) + f" ({shares[head]:.0%})" * (shares[head] < 1) for head in ranked)
        return f"Replaced the heads {named} by {'their mean' if self.replacement == 'mean' else 'zero'}."


def _partly(experiment: Experiment, values: dict[str, Tensor], guard: Guard) -> list[tuple[Shares, float]]:
    """The shares that the guard allowed, with their damage, while bisection looked for the strongest."""
    model, path = experiment.model, share_path(experiment, guard)
    judge, judged = Limits(model, guard).judge, dict[int, Judgement]()

    def is_refused(index: int) -> bool:
        judged[index] = judge(ablation(model, path[index], values))
        advance(1)
        return not judged[index].allowed

    with progress("Finding the guard's limit", len(path).bit_length()) as advance:
        bisect_left(range(len(path)), True, key=is_refused)
    return [(path[index], judgement.increase) for index, judgement in sorted(judged.items()) if judgement.allowed]


def _level(model: Model, bias: TokenBias, changes: list[Affine]) -> float:
    with attached(model, changes):
        return float(bias.level_of(bias.scores(bias.table(model))))
