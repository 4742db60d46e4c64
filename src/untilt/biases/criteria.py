"""What an edit must leave alone, and the arithmetic that the kinds of bias share to show it.

Each figure compares the model's answers before and after an edit, for every resample of the examples.
"""

from __future__ import annotations

import math
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

type Weights = Float[Tensor, "resample example"]
type Values = Float[Tensor, "example ..."]

TINY = 1e-12
# A long text gathers the small losses that the guard allows on every token, so no more than so many count.
TOKENS_COUNTED = 10
# A class with fewer examples weighs less than the others, or one changed answer would decide a check.
SMALL_CLASS = 10


class Criterion(NamedTuple):
    meaning: str
    failure: str
    """What a figure past the limit says of the model."""
    harmless: float
    limit: float
    form: str
    is_harm: bool = True
    """False if failing only means that no reduction was shown."""
    on_fit: bool = False
    """Whether it must hold on the fit examples too."""
    is_accuracy: bool = False
    """Then the guard's `max_accuracy_drop` is the limit."""

    @property
    def side(self) -> float:
        """1 if larger figures are worse, and -1 if smaller ones are, as with a limit of minus zero."""
        return math.copysign(1, self.limit - self.harmless)


def must_show(meaning: str, failure: str, least: float) -> Criterion:
    return Criterion(meaning, failure, 1, least, "{:.0%}", is_harm=False)


_LOST_CONTRAST = "the model tells less apart what it should tell apart"
REVERSED = "the model now leans the other way"
UNWRITTEN = "the model would write something other than these answers"
CRITERIA = {
    "accuracy": Criterion("change in accuracy", "fewer answers are right", 0, -1, "{:+.1f}", is_accuracy=True),
    "contrast": Criterion("differences between cases kept", _LOST_CONTRAST, 1, 0.8, "{:.0%}"),
    "ranking": Criterion("correlation of the cases with before", "cases are ranked differently", 1, 0.9, "{:.2f}"),
    "signal": Criterion("preference among options kept", _LOST_CONTRAST, 1, 0.5, "{:.0%}"),
    "context": Criterion("response to other contexts kept", "the model no longer reads its input", 1, 0.5, "{:.0%}"),
    "mass": Criterion("probability of the answers kept", "probability moved off the answers", 1, 0.5, "{:.0%}"),
    "lean": Criterion("old lean left; below zero it is reversed", REVERSED, 0, -0.2, "{:+.0%}", on_fit=True),
}


def weighted_mean(values: Values, weights: Weights) -> Float[Tensor, "resample ..."]:
    return torch.tensordot(weights / weights.sum(-1, keepdim=True), values.to(weights), 1)


def mean_product(one: Values, other: Values, weights: Weights) -> Float[Tensor, "resample"]:
    return weighted_mean((one.double() * other).reshape(len(one), -1).sum(-1), weights)


def covariance(one: Values, other: Values, weights: Weights) -> Float[Tensor, "resample"]:
    means = weighted_mean(one, weights) * weighted_mean(other, weights)
    return mean_product(one, other, weights) - means.reshape(len(weights), -1).sum(-1)


def ratio(after: Tensor, before: Tensor) -> Tensor:
    """One where there was nothing to begin with, and is nothing now."""
    return (after + TINY) / (before + TINY)


def slope(before: Values, after: Values, weights: Weights) -> Float[Tensor, "resample"]:
    """How much of each old value the new one holds, by least squares."""
    return ratio(mean_product(before, after, weights), mean_product(before, before, weights))


def contrast_and_ranking(before: Tensor, shared: Tensor, after: Tensor, floor: Tensor) -> dict[str, Tensor]:
    """From the variances of the cases' answers before and after, and their covariance.

    Args:
        floor: The variance that is due to the bias. Where cases differ by less, losses count against this instead.
    """
    scale = torch.maximum(before, floor).clamp(min=TINY)
    unexplained = (after - shared.square() / before.clamp(min=TINY)).clamp(min=0)
    return {"contrast": 1 - (before - shared) / scale, "ranking": (scale / (scale + unexplained)).sqrt()}


def balanced(classes: Int[Tensor, "example"], weights: Weights) -> Weights:
    """Each class weighs the same, so that a rare one cannot be given up unnoticed."""
    return weights / classes.bincount().clamp(min=SMALL_CLASS)[classes]


def mass_kept(before: Float[Tensor, "example"], after: Tensor, weights: Weights) -> Float[Tensor, "resample"]:
    """A geometric mean, in which one example's gain does not make up for another's loss."""
    return weighted_mean(ratio(after.double(), before.double()).clamp(max=1).log(), weights).exp()


def probability_kept(rises: Float[Tensor, "example line"], tokens: Tensor, weights: Weights) -> Tensor:
    """The geometric mean over texts, from the rise in each one's log-probability a token."""
    return weighted_mean((rises * tokens.clamp(max=TOKENS_COUNTED)).mean(-1), weights).exp()
