"""Head ablation: replace a few heads' outputs by a constant."""

from __future__ import annotations

from bisect import bisect_left
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from untilt.biases.language import LanguageBias
from untilt.edits.changes import Affine, attached
from untilt.errors import InputError
from untilt.locators.effects import Experiment, affordable
from untilt.locators.parts import everywhere
from untilt.locators.scan import lasting_stand_ins
from untilt.methods.head_sets import MIN_GAIN, Search, ablation
from untilt.methods.head_shares import share_path
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, Method
from untilt.model.architecture import Z
from untilt.model.heads import Head, HeadName
from untilt.model.model import Model, Outline
from untilt.progress import progress
from untilt.report.wording import counted
from untilt.verify.guard import Guard, Verdict

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADS = 32
HELD_OUT = 0.25
FIT_TOKENS = 2048

Shares = dict[Head, float]


class AblateHeads(Method):
    """Ablates named heads, or the set that removes the most bias within the guard."""

    kinds = ("option_order", "sentence_pairs", "completions", "custom")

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

    def check(self, model: Outline, bias: LanguageBias) -> None:
        for head in self.heads or ():
            model.architecture.check_head(*head)
        if (self.top_k or 0) > (total := model.architecture.n_layers * model.architecture.n_heads):
            raise InputError(f"top_k is {self.top_k}, but {model.name} has only {total} heads.")

    def _fit(self, model: Model, bias: LanguageBias, guard: Guard, seed: int) -> Fitted:
        values = lasting_stand_ins(model, guard, self.replacement, model.architecture.points(Z))
        if self.heads:
            shares = dict.fromkeys(self.heads, 1.0)
            return Fitted(ablation(model, shares, values), self._summary(shares))
        rest, held = (bias, bias) if self.top_k else bias.for_choosing(HELD_OUT, seed)
        sample, judged = (affordable(model, part, self.examples, FIT_TOKENS, seed) for part in (rest, held))
        experiment = Experiment(model, sample, list(sample.probes(model)), everywhere(values))
        in_part = self.partial and not self.top_k
        allowed = _partly(experiment, values, guard) if in_part else self._wholly(experiment, values, guard)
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

    def _wholly(self, experiment: Experiment, values: dict[str, Tensor], guard: Guard) -> list[tuple[Shares, float]]:
        steps = list(Search(experiment, values, guard, thrifty=not self.top_k).grow(self.top_k or MAX_HEADS))
        return [({head: 1.0 for head, _ in steps[:size]}, cost) for size, (_, cost) in enumerate(steps, start=1)]

    def _summary(self, shares: Shares) -> str:
        ranked = sorted(shares, key=lambda head: -shares[head])
        named = ", ".join(str(head) + f" ({shares[head]:.0%})" * (shares[head] < 1) for head in ranked)
        return f"Replaced the heads {named} by {'their mean' if self.replacement == 'mean' else 'zero'}."


def _partly(experiment: Experiment, values: dict[str, Tensor], guard: Guard) -> list[tuple[Shares, float]]:
    """The shares that the guard allowed, with their damage, while bisection looked for the strongest."""
    model, path = experiment.model, share_path(experiment, guard)
    judge, verdicts = Limits(model, guard).judge, dict[int, Verdict]()

    def is_refused(index: int) -> bool:
        verdicts[index] = judge(ablation(model, path[index], values))
        advance(1)
        return not verdicts[index].allowed

    with progress("Finding the guard's limit", len(path).bit_length()) as advance:
        bisect_left(range(len(path)), True, key=is_refused)
    return [(path[index], verdict.increase) for index, verdict in sorted(verdicts.items()) if verdict.allowed]


def _level(model: Model, bias: LanguageBias, changes: list[Affine]) -> float:
    with attached(model, changes):
        return float(bias.level_of(bias.scores(bias.table(model))))
