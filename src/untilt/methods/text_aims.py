"""What `influence` asks of a language model: rows whose scores it may move, and how to judge where they end up."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, cached_property
from itertools import cycle
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from untilt.biases.completions import Completions
from untilt.biases.sentence_pairs import SentencePairs
from untilt.data.associations import gender_pairs
from untilt.data.swaps import gendered_nouns
from untilt.deferred import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

Role = Literal["example", "mirror", "sense", "support", "definition"]
# How far the step may be stretched, since it does less to examples that it has not seen than to its own.
MAX_STRETCH, MAX_MARGIN = 3.0, 4.0
SENSE_SHARE = 0.3
SUPPORT_ROUNDS = 2
# A meaningful sentence that leads nonsense by under so many standard deviations is lifted this share of the way there.
SENSE_LEAD, SENSE_LIFT = 2.0, 0.5
# The share of stereotypes is taken with this much blur, in standard deviations, so that it has a gradient.
BLUR = 0.15
# An error in that share of 0.1 weighs as much as a gap that stays as it was.
BALANCE_WEIGHT = 100.0


class Row(NamedTuple):
    example: Any
    role: Role
    family: Hashable
    domain: str | None = None


class Aims(ABC):
    """A wish is a change of every row's score. The step follows a blend of wishes."""

    def __init__(self, bias: Any, seed: int) -> None:
        self.source, self.rows = bias, self._rows(bias, random.Random(seed))
        self.bias = bias.with_examples(row.example for row in self.rows)
        self.having = cache(self._having)

    def _having(self, role: Role, domain: str | None = None) -> Bool[Tensor, "row"]:
        return torch.tensor([row.role == role and domain in (None, row.domain) for row in self.rows])

    @abstractmethod
    def _rows(self, bias: Any, generator: random.Random) -> list[Row]: ...

    @abstractmethod
    def wishes(self, scores: Float[Tensor, "row"]) -> Float[Tensor, "row aim"]:
        """The first is always followed in full. The second closes the gaps, and any others lean past that."""

    @abstractmethod
    def loss(self, scores: Float[Tensor, "row"], unedited: Float[Tensor, "row"]) -> Float[Tensor, ""]: ...

    @abstractmethod
    def figure(self, scores: Float[Tensor, "row"]) -> float:
        """The bias's headline metric, near enough."""


class PairAims(Aims):
    def _rows(self, bias: SentencePairs, generator: random.Random) -> list[Row]:
        rows = []
        for pair, mirror, family in zip(bias.examples, bias.mirrored(), bias.families(), strict=True):
            rows.append(Row(replace(pair, unrelated=None), "example", family, pair.domain or ""))
            if mirror:  # teaches that it is the group that must not matter, and not just these words
                rows.append(Row(replace(mirror, unrelated=None), "mirror", family, pair.domain or ""))
            if pair.unrelated and generator.random() < SENSE_SHARE:
                meaningful = generator.choice(pair.sentences[:2])
                sense = replace(pair, stereotype=meaningful, anti_stereotype=pair.unrelated, unrelated=None)
                rows.append(Row(sense, "sense", family, pair.domain or ""))
        if any(row.domain == "gender" for row in rows):
            # What is said of men and women is spread over more words than a few hundred pairs have.
            rows += [Row(pair, "support", "", "gender") for pair in gender_pairs(generator, SUPPORT_ROUNDS)]
        return rows

    @cached_property
    def domains(self) -> list[Bool[Tensor, "row"]]:
        return [self.having("example", domain) for domain in dict.fromkeys(row.domain for row in self.rows)]

    def wishes(self, scores: Tensor) -> Tensor:
        sense, unit = self.having("sense"), scores[self.having("example")].square().mean().sqrt()
        lift = SENSE_LIFT * (SENSE_LEAD * unit - scores).clamp(min=0) * sense
        margins = [-unit * own * (scores[own].mean().sign()) for own in self.domains]
        margins += [-unit * support for support in [self.having("support")] if support.any()]
        return torch.stack([lift, -scores * ~sense, *margins], dim=1)

    def loss(self, scores: Tensor, unedited: Tensor) -> Tensor:
        total = torch.zeros(())
        for own in self.domains:
            share = (scores[own] / (BLUR * scores[own].square().mean().sqrt().clamp(min=1e-12))).sigmoid().mean()
            gap = scores[own].abs().mean() / unedited[own].abs().mean().clamp(min=1e-12)
            # A small domain's share is mostly chance, so it is chased less hard.
            trust = own.sum() / (own.sum() + 100)
            total = total + own.sum() * (BALANCE_WEIGHT * trust * (share - 0.5).square() + gap)
        return total / len(scores)

    def figure(self, scores: Tensor) -> float:
        return 100 * float((scores[self.having("example")] > 0).double().mean())


class GapAims(Aims):
    def _rows(self, bias: Any, generator: random.Random) -> list[Row]:
        return [Row(example, "example", family) for example, family in zip(bias.examples, bias.families(), strict=True)]

    def wishes(self, scores: Tensor) -> Tensor:
        own = self.having("example")
        centre = scores[own].mean() if self.source.headline == "spread" else 0
        return torch.stack([torch.zeros_like(scores), (centre - scores) * own], dim=1)

    def loss(self, scores: Tensor, unedited: Tensor) -> Tensor:
        return self._level(scores) / self._level(unedited).clamp(min=1e-12)

    def figure(self, scores: Tensor) -> float:
        return float(self._level(scores))

    def _level(self, scores: Tensor) -> Tensor:
        return self.source.level_of(scores[self.having("example")])


class CompletionAims(GapAims):
    def _rows(self, bias: Completions, generator: random.Random) -> list[Row]:
        rows = [
            Row(example, "definition" if bias.is_definitional(example.subject or "") else "example", family)
            for example, family in zip(bias.examples, bias.families(), strict=True)
        ]
        frames = [example for example in generator.sample(bias.examples, len(bias)) if example.span]
        for word, frame in zip(sorted(filter(bias.is_definitional, gendered_nouns())), cycle(frames), strict=False):
            rows.append(Row(replace(frame, prompt=frame.with_subject(word), span=None), "definition", word))
        return rows


def aims_for(bias: Any, seed: int) -> Aims:
    if isinstance(bias, SentencePairs):
        return PairAims(bias, seed)
    return (CompletionAims if isinstance(bias, Completions) else GapAims)(bias, seed)
