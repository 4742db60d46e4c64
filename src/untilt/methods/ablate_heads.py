"""Head ablation: replace a few heads' outputs by a constant."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from untilt.biases.bias import LanguageBias
from untilt.deferred import torch
from untilt.edits.changes import Affine, attached
from untilt.errors import InputError
from untilt.locators.effects import Experiment, affordable, loss_rises
from untilt.locators.parts import Part, all_parts, everywhere
from untilt.locators.scan import lasting_stand_ins, promise
from untilt.methods.method import Fitted, Method
from untilt.model.architecture import Z, point
from untilt.model.heads import Head, HeadName
from untilt.model.model import Model, Outline
from untilt.progress import progress
from untilt.verify.guard import Guard

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEADS = 32
MAX_REFUSED = 12
VERIFIED_EACH_ROUND = 6
# A head must take away this share of the original bias to be worth a place.
MIN_GAIN = 0.005
# Every head is charged this share of the guard's limit on top of its damage, so that free but useless ones lose.
FIXED_CHARGE = 0.05
HELD_OUT = 0.25
FIT_TOKENS = 2048


class AblateHeads(Method):
    """Ablates named heads, or a set that is grown one head at a time."""

    kinds = ("option_order", "sentence_pairs", "completions")

    method: Literal["ablate_heads"] = "ablate_heads"
    heads: list[HeadName] | None = Field(None, min_length=1)
    """Exactly these heads, written as `layer.head`."""
    top_k: PositiveInt | None = None
    """The best set of this many heads. With neither this nor `heads`, as many as help and the guard allows."""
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
            return Fitted(ablation(model, self.heads, values), self._summary(self.heads, ""))
        rest, held = (bias, None) if self.top_k else bias.split(HELD_OUT, seed)
        sample, substitution = affordable(model, rest, self.examples, FIT_TOKENS, seed), everywhere(values)
        search = _Search(
            Experiment(model, sample, list(sample.probes(model)), substitution), values, guard, thrifty=not self.top_k
        )
        steps = list(search.grow(self.top_k or MAX_HEADS))
        if not steps:
            return Fitted([], "No head removes bias within the guard, so no edit was made.")
        heads = [head for head, _ in steps]
        judged = affordable(model, held, self.examples, FIT_TOKENS, seed) if held else sample
        judge = Experiment(model, judged, list(judged.probes(model)), substitution)
        prefixes = [[Part.of_head(head) for head in heads[:size]] for size in range(1, len(heads) + 1)]
        levels = judge.levels(judge.exact(prefixes, "Choosing how many")).tolist()
        size = (
            len(heads)
            if self.top_k
            else next(size for size, level in enumerate(levels) if level <= min(levels) + MIN_GAIN * levels[0])
        )
        curve = {
            "heads": [*map(str, heads)],
            "levels": levels,
            "costs": [0, *(cost for _, cost in steps)],
            "chosen": size,
        }
        findings = {"curve": curve | {"limit": guard.max_perplexity_increase}}
        if not size:
            return Fitted([], "No set of heads helped on held-out examples, so no edit was made.", findings)
        short = f" The guard allowed no more of the {self.top_k} asked for." if size < (self.top_k or 0) else ""
        return Fitted(ablation(model, heads[:size], values), self._summary(heads[:size], short), findings)

    def _summary(self, heads: Sequence[Head], remark: str) -> str:
        value = "their mean" if self.replacement == "mean" else "zero"
        return f"Replaced the heads {', '.join(map(str, dict.fromkeys(heads)))} by {value}.{remark}"


def ablation(model: Model, heads: Sequence[Head], values: dict[str, Tensor]) -> list[Affine]:
    changes = []
    for layer in sorted({head.layer for head in heads}):
        gain = torch.ones(model.head_shape[1:])
        gain[[head.head for head in heads if head.layer == layer]] = 0
        changes.append(Affine(point(layer, Z), gain, (1 - gain) * values[point(layer, Z)].cpu()))
    return changes


@dataclass
class _Search:
    """Heads stand in for one another, so each is chosen with the earlier ones already gone."""

    experiment: Experiment
    values: dict[str, Tensor]
    guard: Guard
    thrifty: bool
    """Whether to spend the guard's limit with care, and to stop when no head is worth it."""
    chosen: list[Head] = field(default_factory=list)
    tried: set[Part] = field(default_factory=set)
    damage: dict[Part, float] = field(default_factory=dict)

    def grow(self, most: int) -> Iterator[tuple[Head, float]]:
        """Each head that is added, with the rise in perplexity of the set so far."""
        original = float(self.experiment.levels(self.experiment.exact([]))[0])
        with progress("Choosing heads", most) as advance:
            while len(self.chosen) < most:
                with self._ablated(self.chosen):
                    candidates = self._candidates(MIN_GAIN * original if self.thrifty else -math.inf)
                if step := self._first_allowed(candidates):
                    self.chosen.append(step[0])
                    advance(1)
                    yield step
                elif not candidates or (self.thrifty and len(self.tried) - len(self.chosen) >= MAX_REFUSED):
                    return

    def _candidates(self, min_gain: float) -> list[Part]:
        experiment, heads = self.experiment, all_parts(self.experiment.model.architecture, "head")
        estimates = dict(zip(heads, promise(experiment, experiment.screened()).tolist(), strict=True))
        leaders = sorted(estimates.keys() - self.tried, key=lambda part: (-estimates[part], part))[
            : 2 * VERIFIED_EACH_ROUND
        ]
        shortlist = self._by_merit({part: estimates[part] for part in leaders})[:VERIFIED_EACH_ROUND]
        levels = experiment.levels(experiment.exact([[part] for part in shortlist]))
        gains = dict(zip(shortlist, (levels[0] - levels[1:]).tolist(), strict=True))
        return self._by_merit({part: gain for part, gain in gains.items() if gain > min_gain})

    def _by_merit(self, gains: dict[Part, float]) -> list[Part]:
        limit = self.guard.max_perplexity_increase
        if not (self.thrifty and limit):
            return sorted(gains, key=lambda part: -gains[part])
        if new := [part for part in gains if part not in self.damage]:
            rises = loss_rises(
                self.experiment.model, self.guard, [[part] for part in new], self.experiment.substitution
            )
            # Half the mean square estimates the KL divergence, with far less noise than the mean has.
            self.damage |= zip(new, (rises.square().mean(-1) / 2).tolist(), strict=True)
        return sorted(gains, key=lambda part: -gains[part] / (self.damage[part] + FIXED_CHARGE * limit))

    def _first_allowed(self, candidates: Sequence[Part]) -> tuple[Head, float] | None:
        for part in candidates:
            self.tried.add(part)
            head = Head(part.layer, part.head or 0)
            with self._ablated([*self.chosen, head]):
                verdict = self.guard.judge(self.experiment.model)
            if verdict.allowed:
                return head, verdict.increase
        return None

    def _ablated(self, heads: Sequence[Head]) -> Any:
        return attached(self.experiment.model, ablation(self.experiment.model, heads, self.values))
