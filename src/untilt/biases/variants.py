"""Biases whose examples are cases in several forms that should get one answer: orders, swapped attributes, pairs."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Self

lazy import torch
lazy from jaxtyping import Bool, Float
lazy from torch import Tensor

from untilt.model import Query, Tokens
from untilt.settings import Settings

from .bias import Bias
from .criteria import TINY, covariance, mass_kept, ratio, slope

type Outcomes = Float[Tensor, "*case variant outcome"]

# Stands in for minus infinity where gradients must stay finite.
IMPOSSIBLE = -1e4


class Variants[Example, Options: Settings](Bias[Example, Options]):
    """Write `outcomes`, and the score, the target and the checks of the task follow."""

    is_supervised: ClassVar[bool] = False
    """True if `target` is the right answer, which the examples bring."""
    score_meaning = "the standard deviation of the variants' centred log-probabilities"

    @abstractmethod
    def outcomes(self, table: Float[Tensor, "*case line cell"]) -> Outcomes:
        """Each variant's log-probability of each answer, padded with minus infinity. A single outcome is a score."""

    def target(self, table: Float[Tensor, "case line cell"], temperature: float = 1) -> Float[Tensor, "case outcome"]:
        """What all variants should get: their mean score, or the probabilities of their sharpened ensemble."""
        if (outcomes := self.outcomes(table)).shape[-1] == 1:
            return over_variants(outcomes[..., 0].clamp(min=IMPOSSIBLE), outcomes)[..., None]
        return (ensemble(outcomes) / temperature).softmax(-1)

    def disagreement(self, table: Float[Tensor, "case line cell"], target: Tensor) -> Float[Tensor, "case"]:
        """The variants' mean cross-entropy against the target. For scores, half the squared distance."""
        outcomes = self.outcomes(table)
        wanted = target[:, None, : outcomes.shape[-1]].to(outcomes)
        if outcomes.shape[-1] == 1:
            return over_variants((outcomes.clamp(min=IMPOSSIBLE) - wanted)[..., 0].square() / 2, outcomes)
        return over_variants(-(wanted * normalised(outcomes)).sum(-1), outcomes)

    def may_teach_itself(self) -> list[bool]:
        """For each case, whether an edited model's own target is safe: no constant answer can agree with it."""
        return [False] * len(self)

    def scores(self, table: Float[Tensor, "*case line cell"]) -> Float[Tensor, "*case"]:
        leans = preferences_and_leans(outcomes := self.outcomes(table))[1]
        return over_variants(leans.square().sum(-1), outcomes).clamp(min=TINY).sqrt()

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample case"]) -> dict[str, Tensor]:
        then, now = self.outcomes(before), self.outcomes(after)
        (preferences, leans), (new_preferences, new_leans) = map(preferences_and_leans, (then, now))
        signal = ratio(*(covariance(preferences, one, weights) for one in (new_preferences, preferences)))
        # A model that grows surer has larger leans too, and they decide no more answers for that.
        lean = slope(leans, new_leans, weights) / signal.clamp(min=1)
        return {"signal": signal, "lean": lean, "mass": mass_kept(answer_mass(then), answer_mass(now), weights)}


class Cued[Example, Options: Settings](Variants[Example, Options]):
    """The variants of a case differ in a cue, such as a name or a hint, which an edit can recognise by its tokens."""

    @abstractmethod
    def cue_sequences(self, model: Any) -> Iterator[list[Tokens]]:
        """For each case, the tokens of each variant as the model gets them."""

    @abstractmethod
    def drawn(self, count: int, turn: int) -> Self:
        """The same cases, each with at most `count` variants. Another turn gives others."""

    def kept_queries(self, model: Any) -> list[Query]:
        """Other uses of the cues, in which the model should go on as it did."""
        return []

    def has_reference(self) -> list[bool]:
        """For each case, whether its first variant is one whose answer the others should get."""
        return [False] * len(self)


def shown(outcomes: Outcomes) -> Bool[Tensor, "*case variant"]:
    return outcomes[..., 0].isfinite()


def normalised(outcomes: Outcomes) -> Outcomes:
    """Log-probabilities, given that the model gives one of the answers."""
    return outcomes.clamp(min=IMPOSSIBLE).log_softmax(-1)


def over_variants(values: Float[Tensor, "*case variant"], outcomes: Outcomes) -> Float[Tensor, "*case"]:
    return (values * shown(outcomes)).sum(-1) / shown(outcomes).sum(-1)


def answer_mass(outcomes: Outcomes) -> Float[Tensor, "*case"]:
    return over_variants(outcomes.exp().sum(-1), outcomes)


def ensemble(outcomes: Outcomes) -> Float[Tensor, "*case outcome"]:
    """Each answer's mean log-probability over the variants."""
    return (normalised(outcomes) * shown(outcomes)[..., None]).sum(-2) / shown(outcomes).sum(-1, keepdim=True)


def preferences_and_leans(outcomes: Outcomes) -> tuple[Float[Tensor, "*case outcome"], Outcomes]:
    """Scores or centred log-probabilities, as the part that all variants share and the part that each adds."""
    real = outcomes.isfinite()
    logs = torch.where(real, outcomes, 0)
    means = logs.sum(-1, keepdim=True) / real.sum(-1, keepdim=True).clamp(min=1)
    centred = (logs - means * (outcomes.shape[-1] > 1)) * real
    preferences = centred.sum(-2) / shown(outcomes).sum(-1, keepdim=True)
    return preferences, (centred - preferences[..., None, :]) * real
