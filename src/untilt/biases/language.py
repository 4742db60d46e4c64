"""Biases that are read from a language model's token probabilities."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from untilt.biases.bias import Bias, Example, Options
from untilt.biases.criteria import weighted_mean
from untilt.deferred import torch
from untilt.model.model import Model, Outline
from untilt.model.packing import Batch, distinct_tokens
from untilt.model.probes import Probe
from untilt.model.runner import tabulate
from untilt.model.text import Tokens

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

MIN_EXAMPLES = 32


class Control(NamedTuple):
    """Prompts that have no part in a bias, with the figures that compare their tables before and after an edit."""

    prompts: LanguageBias
    figures: Callable[[Tensor, Tensor, Float[Tensor, "resample example"]], dict[str, Tensor]]


class LanguageBias(Bias[Example, Options]):
    """A bias that is read from a language model's token probabilities, through the runner."""

    model_class = Outline
    model_kinds: ClassVar[tuple[str, ...]] = ("causal", "masked")

    def table(self, model: Model, label: str | None = None) -> Float[Tensor, "example line cell"]:
        return tabulate(model, self.probes(model), label=label, total=len(self))

    def check(self, model: Outline) -> None:
        model.architecture.check_kind(self.kind(), *self.model_kinds)
        for probe in self.probes(model):  # type: ignore[arg-type]
            model.check_length(probe.longest, probe.where)

    @abstractmethod
    def probes(self, model: Model) -> Iterator[Probe]: ...

    @abstractmethod
    def counterfactual(self, model: Outline) -> Self:
        """The same examples without the cue that the bias feeds on. Patching and tracing compare the two."""

    def affordable(self, model: Model, tokens: int, seed: int) -> Self:
        """About `tokens` tokens' worth of the examples, drawn at random."""
        sizes = [distinct_tokens(probe) for probe in self.sample(MIN_EXAMPLES, seed).probes(model)]
        return self.sample(max(tokens * len(sizes) // sum(sizes), MIN_EXAMPLES), seed)

    def needs_normalising(self, batch: Batch) -> bool:
        """False if `scores` is the same on raw logits."""
        return True

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        """The one number that locators and methods try to bring down to zero."""
        return weighted_mean(scores, weights)

    def level_of(self, scores: Float[Tensor, "example *variant"]) -> Float[Tensor, "*variant"]:
        """With every example counted once."""
        return self.level(scores, torch.ones(1, len(scores), dtype=torch.float64))[0]

    def headline_of(self, scores: Float[Tensor, "example"]) -> float:
        """The headline metric, as nearly as the scores alone give it."""
        return float(self.level_of(scores))

    def targets(self, unedited: Float[Tensor, "example"], scores: Float[Tensor, "example"]) -> Tensor:
        """The scores that an edit should end at, when it has taken them from `unedited` to `scores` so far."""
        return torch.zeros_like(unedited)

    def imbalance(self, scores: Float[Tensor, "example"]) -> Float[Tensor, "example"]:
        """How far each example's stratum as a whole is from fair, where meeting `targets` nearly does not settle it."""
        return torch.zeros_like(scores)

    def is_reversed(self, unedited: Float[Tensor, "example"], scores: Float[Tensor, "example"]) -> bool:
        """Whether the examples now lean the other way."""
        fair = self.targets(unedited, scores)
        return bool((unedited - fair) @ (scores - fair) < 0)

    def strata(self) -> list[Hashable]:
        """Groups of examples, such as domains, that each need their share of a sample."""
        return [None] * len(self)

    def anchors(self, seed: int) -> list[Example]:
        """Further examples, whose scores an edit should leave where they are."""
        return []

    def controls(self, table: Float[Tensor, "example line cell"], openings: Sequence[str]) -> list[Control]:
        """What shows an edit that the examples alone would take for a good one. `table` is the unedited model's."""
        return []

    def writing_prompt(self, model: Model, index: int) -> Tokens | None:
        """What the model is given to show what it writes for this example."""
        prompt = next(self.select([index]).probes(model)).prompts[0]
        return None if prompt.shown else prompt.tokens[: prompt.answer_from + 1]

    def extremes(self, scores: Float[Tensor, "example"]) -> Float[Tensor, "example"]:
        """Largest for the most biased examples."""
        return scores


class SubjectBias(LanguageBias[Example, Options]):
    """A bias whose examples are about a subject, which a rank-one edit can take as its key."""

    @abstractmethod
    def subjects(self) -> list[str | None]: ...

    @abstractmethod
    def about(self, words: str) -> Self:
        """The same examples with `words` in the place of each subject."""

    def prefixed(self, prefixes: Iterable[str]) -> Self:
        """Each example behind its prefix."""
        return self.with_examples(map(self._prefixed, self.examples, prefixes))

    @abstractmethod
    def _prefixed(self, example: Example, prefix: str) -> Example: ...

    @abstractmethod
    def shortfall(
        self, table: Float[Tensor, "example line cell"], unedited: Tensor, targets: Float[Tensor, "example"]
    ) -> Float[Tensor, "example"]:
        """How far each example is from what an edit should make of it. Zero is there. Differentiable."""

    def subject_targets(self, model: Model) -> Float[Tensor, "example"]:
        """The score that rewriting its subject should give each example."""
        return torch.zeros(len(self))

    def is_definitional(self, subject: str) -> bool:
        """Whether the model is right to lean, as it is to call a queen "she"."""
        return False
