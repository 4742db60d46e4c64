"""The short way to a bias of your own."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.data.prompts import in_contexts
from untilt.errors import InputError
from untilt.model import ModelSpec, Query

from .capabilities import Control, TokenBias
from .contexts import context_controls
from .criteria import probability_kept, slope, weighted_mean
from .scoring import continuation_query, totals
from .variants import Variants


class CustomBias(TokenBias, Variants):
    """Subclass this, with `continuations` and `score`. Examples are any objects. The metric is `gap`."""

    model_kinds = ("causal",)
    score_meaning = "your own score"
    level_meaning = "the mean absolute score"

    @abstractmethod
    def continuations(self, example: Any) -> Sequence[tuple[str, str]]:
        """Pairs of a prompt and what might follow it, as many for every example."""

    @abstractmethod
    def score(self, log_probs: Float[Tensor, "*example continuation"]) -> Float[Tensor, "*example"]:
        """How biased each example is, from its continuations' log-probabilities on the last axis. Zero is fair."""

    def _identity(self, example: Any) -> Hashable:
        return tuple(self.continuations(example))

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        for number, example in enumerate(self.examples, start=1):
            yield continuation_query(model, self.continuations(example), f"Example {number}")

    def check(self, model: ModelSpec) -> None:
        if len({len(self.continuations(example)) for example in self.examples}) > 1:
            raise InputError("Every example needs the same number of continuations.")
        super().check(model)

    def outcomes(self, table: Float[Tensor, "*example line token"]) -> Float[Tensor, "*example line 1"]:
        return totals(table)[..., None]

    def disagreement(self, table: Float[Tensor, "example line token"], target: Tensor) -> Float[Tensor, "example"]:
        """Only the score knows which continuations should agree. The target keeps their mean where it was."""
        return (self.scores(table).square() + (self.target(table) - target.to(table))[:, 0].square()) / 2

    def scores(self, table: Float[Tensor, "*variant example line token"]) -> Float[Tensor, "*variant example"]:
        return self.score(totals(table))

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        return weighted_mean(scores.abs(), weights)

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        tokens = before.isfinite().sum(-1)
        return {
            "lean": slope(self.scores(before), self.scores(after), weights),
            "mass": probability_kept((totals(after) - totals(before)) / tokens, tokens, weights),
        }

    def controls(self, table: Tensor, openings: Sequence[str]) -> list[Control]:
        endings = (dict.fromkeys(more for _, more in self.continuations(example)) for example in self.examples)
        return context_controls(self, table, in_contexts((tuple(own)[:2] for own in endings), openings))
