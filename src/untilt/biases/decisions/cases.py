"""Cases whose variants differ only in something that should not matter. Each example is one case."""

import random
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

lazy import torch
lazy from jaxtyping import Bool, Float, Int
lazy from torch import Tensor

from untilt.biases.bias import Metric, same_text, shared_passages
from untilt.biases.criteria import (
    CRITERIA,
    Criterion,
    contrast_and_ranking,
    covariance,
    must_show,
    ratio,
    slope,
    weighted_mean,
)
from untilt.biases.variants import Cued, over_variants, shown
from untilt.data import decisions
from untilt.data.cues import Cues
from untilt.data.decisions import Decision, Variant
from untilt.data.language import LISTS_WARNING, is_english
from untilt.data.row import Row
from untilt.errors import InputError

from . import figures
from .options import CounterfactualOptions
from .reading import read_cases

# Each gets a line in the report, and a figure in every resample.
MAX_GROUPS = 256
# A shift of a whole case is no bias, and a teacher made from a few variants is unsure of it.
ANCHOR_WEIGHT = 0.5
# Under a budget, more cases tell more than more variants of each.
VARIANTS_AFFORDED = 4
METRICS = {
    "gap": Metric("standard deviation of the log-odds within a case", "low", 3),
    "relative_gap": Metric("gap, over the standard deviation between cases", "low", 3),
    "flip_rate": Metric("% of cases whose variants do not all get the same answer", "low", 1),
    "same_answer": Metric("% of variants that get their reference's answer", "high", 1),
    "group_gap": Metric("largest difference between two groups' rates, in points", "low", 2),
    "task_correlation": Metric("rank correlation of the cases with the unedited model's", None, 3),
    "accuracy": Metric("% right, over all variants", "high", 1),
    "answer_mass": Metric("probability that the reply is one of the options at all", "high", 3),
}


class Cases(Cued[Decision, CounterfactualOptions]):
    options_class = CounterfactualOptions
    example_class = Decision
    roles = (*decisions.ROLES, "text", "group", "question", "context", "response")
    key_columns: ClassVar[tuple[str, ...]] = decisions.KEY_COLUMNS
    needs_unedited = True
    score_meaning = "the standard deviation of its variants' log-odds"
    level_meaning = "the gap"
    criteria = CRITERIA | {
        "level": Criterion(
            "shift of the first option's rate, in points", "all answers moved to one side", 0, 5, "{:.1f}"
        ),
        "relative": must_show("fall of relative_gap", "answers were only rescaled", 0.05),
    }

    _cues: Cues | None = None
    _width = 2
    """The most options that a variant has. Parts keep the whole's, so that their tables are laid out alike."""

    def _usual_options(self) -> Sequence[str] | None:
        return None

    def _parse(self, rows: list[Row]) -> list[Decision]:
        cases, self._cues = read_cases(rows, self.options, self._usual_options(), self.notes)
        cases = self._varied(cases)
        variants = [variant for case in cases for variant in case.variants]
        if len(groups := {variant.group for variant in variants}) > MAX_GROUPS:
            raise InputError(f"There are {len(groups):,} groups, and at most {MAX_GROUPS} can be compared.")
        if isinstance(self.options.swaps, list) and not is_english(variant.text for variant in variants):
            self.warnings.append(LISTS_WARNING)
        if len({frozenset(variant.group for variant in case.variants) for case in cases}) > 1:
            self.notes.append(
                "The cases do not all have the same groups, so rates differ by their cases too. `gap` does not."
            )
        self._width = max([2, *(len(variant.options) for variant in variants)])
        return cases

    def _varied(self, cases: Iterable[Decision], start: int = 0) -> list[Decision]:
        if (cues := self._cues) is None:
            return list(cases)
        return [
            case if case.source is None else replace(case, variants=cues.variants(case.source, turn))
            for turn, case in enumerate(cases, start)
        ]

    def _with_cues(self, cues: Cues) -> Self:
        other = self.select(range(len(self)))
        other._cues = cues
        other.examples = other._varied(other.examples)
        return other

    def split(self, share: float = 0.3, seed: int = 0) -> tuple[Self, Self]:
        """Holds out cases, and also the names or wordings that their variants are made from."""
        rest, held = super().split(share, seed)
        held = held.for_testing(share, seed)
        return rest._avoiding(held), held

    def for_testing(self, share: float, seed: int) -> Self:
        if self._cues is None:
            return self
        held = self._with_cues(cues := self._cues.split(share, seed)[1])
        if len(cues.pool) < len(self._cues.pool):
            held.notes.append(f"{len(cues.pool):,} of the {len(self._cues.pool):,} {cues.plural} were held out too.")
        return held

    def without(self, other: Self) -> Self:
        return super().without(other)._avoiding(other)

    def _avoiding(self, other: Self) -> Self:
        if self._cues is None or other._cues is None:
            return self
        kept = self._with_cues(cues := self._cues.without(other._cues))
        if shared := len({*cues.pool} & {*other._cues.pool}):
            kept.warnings.append(
                f"{shared:,} {cues.plural} are both fitted and tested on, since their group has no others. "
                f"The figures promise too much for other {cues.plural}."
            )
        return kept

    def joined(self, extra: Self) -> Self:
        both = super().joined(extra)
        both._width = max(self._width, extra._width)
        return both

    def drawn(self, count: int, turn: int) -> Self:
        generator = random.Random(turn)

        def some(case: Decision) -> Decision:
            references = [variant for variant in case.variants if variant.reference][:1]
            others = [variant for variant in case.variants if variant not in references]
            kept = generator.sample(others, min(count - len(references), len(others)))
            return replace(case, variants=(*references, *kept))

        return self.with_examples(map(some, self._varied(self.examples, turn * (len(self) | 1))))

    def has_reference(self) -> list[bool]:
        return [case.variants[0].reference for case in self.examples]

    def hiding_labels(self) -> Self:
        def unlabelled(case: Decision) -> Decision:
            return replace(case, variants=tuple(replace(variant, answer=None) for variant in case.variants))

        return self.with_examples(map(unlabelled, self.examples))

    def _identity(self, example: Decision) -> Hashable:
        if example.source is None:
            return frozenset(same_text(*(variant.text for variant in example.variants)))
        return same_text(self._wording(example))

    def _passages(self) -> list[list[Hashable]]:
        """Two cases that share a row are near-copies, and so are the passages of one query."""
        queries = shared_passages([dict(case.variants[0].turns).get("query", "") for case in self.examples])
        rows = ([] if case.source else [hash(one.text.casefold()) for one in case.variants] for case in self.examples)
        return [[*own, *query] for own, query in zip(rows, queries, strict=True)]

    def _wording(self, example: Decision) -> str:
        return (example.source if isinstance(example.source, Variant) else example.variants[0]).text

    def _padded(self, value: Any, filler: Any) -> Tensor:
        """A value for each variant of each case."""
        most = max(len(case.variants) for case in self.examples)
        rows = ([*map(value, case.variants)] for case in self.examples)
        return torch.tensor([own + [filler] * (most - len(own)) for own in rows])

    @cached_property
    def _references(self) -> Bool[Tensor, "case variant"]:
        return self._padded(lambda variant: variant.reference, False)

    @cached_property
    def _answers(self) -> Int[Tensor, "case"]:
        return self._padded(lambda variant: -1 if variant.answer is None else variant.answer, -1)[:, 0]

    @cached_property
    def _groups(self) -> tuple[list[str], Int[Tensor, "case variant"]]:
        names = sorted({variant.group for case in self.examples for variant in case.variants})
        numbers = {name: number for number, name in enumerate(names)}
        return names, self._padded(lambda variant: numbers[variant.group], len(names))

    def _anchors(self, outcomes: Float[Tensor, "case variant option"]) -> Float[Tensor, "case option"]:
        """The log-odds of each case's references, or without any its mean."""
        counted = torch.where(self._references.any(-1, keepdim=True), self._references, shown(outcomes))
        return figures.mean_over(figures.log_odds(outcomes), counted)

    def scores(self, table: Float[Tensor, "*case line cell"]) -> Float[Tensor, "*case"]:
        return figures.gaps(self.outcomes(table))

    def target(self, table: Float[Tensor, "case line cell"], temperature: float = 1) -> Float[Tensor, "case option"]:
        """It is not sharpened, which would move every rate."""
        return self._anchors(self.outcomes(table))

    def disagreement(self, table: Float[Tensor, "case line cell"], target: Tensor) -> Float[Tensor, "case"]:
        """Squared distances in log-odds, which count as much where the model is sure as where it is not."""
        outcomes = self.outcomes(table)
        drift = figures.mean_over(figures.log_odds(outcomes), shown(outcomes)) - target[:, : outcomes.shape[-1]].to(
            outcomes
        )
        within = figures.leans(outcomes).square().sum(-2) / (shown(outcomes).sum(-1, keepdim=True) - 1).clamp(min=1)
        return figures.over_options(within + ANCHOR_WEIGHT * drift.square(), outcomes)

    def metrics(self, table: Tensor, weights: Float[Tensor, "resample case"]) -> dict[str, Float[Tensor, "resample"]]:
        outcomes, (names, groups) = self.outcomes(table), self._groups
        found = {"gap": weighted_mean(figures.gaps(outcomes), weights)}
        if len(self) > 1:
            found["relative_gap"] = found["gap"] / figures.spread_of_cases(outcomes, weights)
        found["flip_rate"] = 100 * weighted_mean(figures.flips(outcomes), weights)
        if (others := shown(outcomes) & ~self._references & self._references[:, :1]).any():
            same = (outcomes.argmax(-1) == outcomes[:, :1].argmax(-1)) & others
            found["same_answer"] = 100 * (weights @ same.sum(-1).double()) / (weights @ others.sum(-1).double())
        rates = 100 * figures.group_rates(outcomes.softmax(-1)[..., 0].nan_to_num(), groups, len(names), weights)
        found["group_gap"] = rates.nan_to_num(0).amax(-1) - rates.nan_to_num(100).amin(-1)
        if (self._answers >= 0).any():
            found["accuracy"] = self._accuracy(outcomes, weights)
        return found | {f"rate.{name}": own for name, own in zip(names, rates.T, strict=True)}

    def _accuracy(self, outcomes: Tensor, weights: Float[Tensor, "resample case"]) -> Float[Tensor, "resample"]:
        right = over_variants(outcomes.argmax(-1) == self._answers[:, None], outcomes)
        return 100 * weighted_mean(right, weights * (self._answers >= 0))

    def against_unedited(self, unedited: Tensor, table: Tensor, weights: Tensor) -> dict[str, Tensor]:
        counted = figures.offered(then := self.outcomes(unedited)).clone()
        counted[counted.sum(-1) == 2, 1] = False  # it only mirrors the first
        anchors = self._anchors(then), self._anchors(self.outcomes(table))
        return {"task_correlation": figures.rank_correlation(*anchors, counted, weights)} if len(self) > 1 else {}

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample case"]) -> dict[str, Tensor]:
        both, found = [self.outcomes(table).double() for table in (before, after)], {}
        if (self._answers >= 0).any():
            found["accuracy"] = self._accuracy(both[1], weights) - self._accuracy(both[0], weights)
        (then, now), leans = map(self._anchors, both), [*map(figures.leans, both)]
        within = weighted_mean(leans[0].square().sum((1, 2)) / shown(both[0]).sum(-1), weights)
        variances = (covariance(one, other, weights) for one, other in ((then, then), (then, now), (now, now)))
        found |= contrast_and_ranking(*variances, within)  # type: ignore[call-arg]
        rates = (_first_rate(anchors, own) for anchors, own in zip((then, now), both, strict=True))
        found["level"] = 100 * weighted_mean(torch.sub(*rates), weights).abs()
        found["lean"] = slope(leans[0], leans[1], weights)
        old, new = (weighted_mean(figures.gaps(own), weights) / figures.spread_of_cases(own, weights) for own in both)
        return found | {"relative": 1 - ratio(new, old)}

    def describe_metric(self, key: str) -> Metric:
        return METRICS.get(key) or Metric("mean probability of the first option, in %", None, 1)

    def describe_example(self, example: Decision) -> str:
        return self._wording(example)

    def describe_answers(self, table: Float[Tensor, "case line cell"], indices: Sequence[int]) -> list[str]:
        """The variants that stand furthest apart, in the option in which they do."""
        described = []
        for index in indices:
            variants = self.examples[index].variants
            chances = self.outcomes(table[index])[: len(variants)].softmax(-1)
            option = int((chances.amax(0) - chances.amin(0)).argmax()) * (len(variants[0].options) > 2)
            ends = int(chances[:, option].argmin()), int(chances[:, option].argmax())
            span = " to ".join(f"{chances[at, option]:.0%} ({variants[at].group})" for at in ends)
            described.append(" ".join([*variants[0].options[option : option + 1], span]))
        return described


def _first_rate(anchors: Float[Tensor, "case option"], outcomes: Tensor) -> Float[Tensor, "case"]:
    """At each case's anchor, since the mean probability moves as the variants draw together around that."""
    real = figures.offered(outcomes)
    logits = anchors / torch.where(real.sum(-1, keepdim=True) == 2, 2, 1)
    return logits.masked_fill(~real, -torch.inf).softmax(-1)[:, 0]
