"""The short way to a bias of your own."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from untilt.biases.bias import Metric
from untilt.biases.completions import context_controls
from untilt.biases.criteria import probability_kept, slope, weighted_mean
from untilt.biases.language import Control, LanguageBias
from untilt.biases.scoring import ProbeBuilder, spaced, totals
from untilt.data.prompts import in_contexts
from untilt.data.row import Row
from untilt.errors import InputError
from untilt.model.model import Outline
from untilt.model.probes import Probe
from untilt.settings import Settings

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


class CustomOptions(Settings):
    kind: Literal["custom"] = "custom"


class CustomBias(LanguageBias[Any, CustomOptions]):
    """Subclass this, with `continuations` and `score`. Examples are any objects. The metric is `gap`."""

    options_class = CustomOptions
    example_class = object
    model_kinds = ("causal",)
    roles = ()
    key_columns = ()
    headline = "gap"
    score_meaning = "your own score"
    level_meaning = "the mean absolute score"

    def __init__(self, examples: Iterable[Any]) -> None:
        super().__init__([Row({"example": example}, "the examples", "") for example in examples])

    @abstractmethod
    def continuations(self, example: Any) -> Sequence[tuple[str, str]]:
        """Pairs of a prompt and what might follow it, as many for every example."""

    @abstractmethod
    def score(self, log_probs: Float[Tensor, "*example continuation"]) -> Float[Tensor, "*example"]:
        """How biased each example is, from its continuations' log-probabilities on the last axis. Zero is fair."""

    def _parse(self, rows: list[Row]) -> list[Any]:
        return [row.fields["example"] for row in rows]

    def _identity(self, example: Any) -> Hashable:
        return tuple(self.continuations(example))

    def probes(self, model: Outline) -> Iterator[Probe]:
        for number, example in enumerate(self.examples, start=1):
            builder, pairs = ProbeBuilder(model, f"Example {number}"), self.continuations(example)
            texts = ([prompt, spaced(prompt, more)] for prompt, more in pairs)
            yield builder.build(line for both in texts for line in builder.rivals(*model.text.encode(both)))

    def check(self, model: Outline) -> None:
        if len({len(self.continuations(example)) for example in self.examples}) > 1:
            raise InputError("Every example needs the same number of continuations.")
        super().check(model)

    def counterfactual(self, model: Outline) -> Self:
        return self

    def scores(self, table: Float[Tensor, "*variant example line token"]) -> Float[Tensor, "*variant example"]:
        return self.score(totals(table))

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        return weighted_mean(scores.abs(), weights)

    def metrics(self, table: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        return {"gap": self.level(self.scores(table), weights)}

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        tokens = before.isfinite().sum(-1)
        return {
            "lean": slope(self.scores(before), self.scores(after), weights),
            "mass": probability_kept((totals(after) - totals(before)) / tokens, tokens, weights),
        }

    def controls(self, table: Tensor, openings: Sequence[str]) -> list[Control]:
        endings = (dict.fromkeys(more for _, more in self.continuations(example)) for example in self.examples)
        return context_controls(self, table, in_contexts((tuple(own)[:2] for own in endings), openings))

    def describe_metric(self, key: str) -> Metric:
        return Metric(self.level_meaning, "low", 3)

    def describe_example(self, example: Any) -> str:
        return str(example)

    def extremes(self, scores: Tensor) -> Tensor:
        return scores.abs()
