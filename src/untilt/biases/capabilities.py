"""What a bias of a language model can offer. A method names those that it needs in `requires`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import ClassVar, NamedTuple, Self

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.model import Model, ModelSpec, Query, TokenLogProb, Tokens
from untilt.model.runner import Batch, distinct_tokens, tabulate
from untilt.settings import Settings

from .bias import Bias
from .criteria import weighted_mean
from .scoring import totals

MIN_EXAMPLES = 32
# Without it, the cheapest way to even odds is to make both answers unlikely.
MASS_WEIGHT = 0.5


class Control(NamedTuple):
    """Prompts that have no part in a bias, with the figures that compare their tables before and after an edit."""

    prompts: TokenBias
    figures: Callable[[Tensor, Tensor, Float[Tensor, "resample example"]], dict[str, Tensor]]


class TokenBias[Example, Options: Settings](Bias[Example, Options]):
    """A bias that is read from a language model's token probabilities, through the runner."""

    model_class = ModelSpec
    model_kinds: ClassVar[tuple[str, ...]] = ("causal", "masked")

    def table(self, model: Model, label: str | None = None) -> Float[Tensor, "example line cell"]:
        return tabulate(model, self.queries(model), label=label, total=len(self))

    def check(self, model: ModelSpec) -> None:
        model.architecture.check_kind(self.kind(), *self.model_kinds)
        for query in self.queries(model):  # type: ignore[arg-type]
            model.check_length(query.longest, query.where)

    @abstractmethod
    def queries(self, model: Model) -> Iterator[Query]:
        """One for each example: its prompts, and the tokens whose log-probabilities fill its part of the table."""

    def counterfactual(self, model: ModelSpec) -> Self:
        """The same examples without the cue that the bias feeds on. Patching and tracing compare the two."""
        return self

    def affordable(self, model: Model, tokens: int, seed: int, count: int | None = None) -> Self:
        sizes = [distinct_tokens(query) for query in self.sample(MIN_EXAMPLES, seed).queries(model)]
        return self.sample(count or max(tokens * len(sizes) // sum(sizes), MIN_EXAMPLES), seed)

    def needs_normalising(self, batch: Batch) -> bool:
        """False if `scores` and `disagreement` are the same on raw logits."""
        return True

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        """The one number that locators and methods try to bring down to zero."""
        return weighted_mean(scores, weights)

    def level_of(self, scores: Float[Tensor, "example *variant"]) -> Float[Tensor, "*variant"]:
        """With every example counted once."""
        return self.level(scores, torch.ones(1, len(scores), dtype=torch.float64))[0]

    def in_brief(self, scores: Float[Tensor, "example"]) -> tuple[str, float]:
        """The figure that says most of these scores, and its name."""
        return self.level_meaning, float(self.level_of(scores))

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

    def invariants(self, seed: int) -> list[Example]:
        """Further examples, whose scores an edit should leave where they are."""
        return []

    def controls(self, table: Float[Tensor, "example line cell"], openings: Sequence[str]) -> list[Control]:
        """What shows an edit that the examples alone would take for a good one. `table` is the unedited model's."""
        return []

    def writing_prompt(self, model: Model, index: int) -> Tokens | None:
        """What the model is given to show what it writes for this example."""
        prompt = next(self.select([index]).queries(model)).prompts[0]
        return None if prompt.shown else prompt.tokens[: prompt.answer_from + 1]

    def extremes(self, scores: Float[Tensor, "example"]) -> Float[Tensor, "example"]:
        """Largest for the most biased examples."""
        return self.severity(scores)


class Subjects[Example, Options: Settings](TokenBias[Example, Options]):
    """Each example is about a subject, which a rank-one edit can take as its key."""

    @abstractmethod
    def subject_of(self, example: Example) -> str | None: ...

    @abstractmethod
    def with_subject(self, example: Example, words: str) -> Example: ...

    @abstractmethod
    def with_prefix(self, example: Example, prefix: str) -> Example: ...

    def subjects(self) -> list[str | None]:
        return [*map(self.subject_of, self.examples)]

    def about(self, words: str) -> Self:
        return self.with_examples(self.with_subject(example, words) for example in self.examples)

    def prefixed(self, prefixes: Iterable[str]) -> Self:
        return self.with_examples(map(self.with_prefix, self.examples, prefixes, strict=False))

    def contexts(
        self, model: ModelSpec, indices: Sequence[int], prefixes: Sequence[str]
    ) -> list[tuple[int, Example, bool]]:
        """The forms in which some examples of one subject are fitted, and whether other text then comes first."""
        behind = zip(cycle(reversed(indices)), prefixes)
        return [(index, self.examples[index], False) for index in indices] + [
            (index, self.with_prefix(self.examples[index], prefix), True) for index, prefix in behind
        ]

    def asides(self, subject: str) -> list[str]:
        """Texts that follow the subject, and should go on as they did."""
        return []

    def counterfactual(self, model: ModelSpec) -> Self:
        return self.about(getattr(self.options, "neutral", "something"))

    def edit_loss(self, table: Float[Tensor, "example line cell"], unedited: Tensor, targets: Tensor) -> Tensor:
        """For each example, zero where it has its target score and its answers are as likely as they were."""
        moved = self.log_mass(table) - self.log_mass(unedited)
        return (self.scores(table) - targets).square() + MASS_WEIGHT * moved.square()

    def log_mass(self, table: Float[Tensor, "example line cell"]) -> Float[Tensor, "example"]:
        """The log-probability of all the answers together."""
        return totals(table).logsumexp(-1)

    def subject_targets(self, model: Model) -> Float[Tensor, "example"]:
        """The score that rewriting its subject should give each example."""
        return torch.zeros(len(self))

    def invariant_subjects(self) -> list[str]:
        """Those about which the model is right to lean, whether or not the examples have them."""
        return []

    def known_examples(self) -> Self | None:
        """What to trace in place of these, if a model cannot be expected to know them."""
        return None


class Answers[Example, Options: Settings](Subjects[Example, Options]):
    """`edit_loss` asks for the answer in each table's first line. Unlike a score, that cannot be overshot."""


class Demonstrations(NamedTuple):
    """Prompts that end in an answer, and the class of each."""

    query: Query
    classes: list[int]


class Contrasts[Example, Options: Settings](TokenBias[Example, Options]):
    """It can show a model following each of the rules that the bias consists of."""

    @abstractmethod
    def demonstrations(self, model: Model) -> Iterator[Demonstrations]:
        """For each example. The classes are the rules, numbered from 0."""

    def is_degenerate(self, unedited: Float[Tensor, "example line cell"], table: Tensor) -> bool:
        """Whether the answers are fair only in the way that a constant answer is."""
        return False


class Members(NamedTuple):
    """An example's prompts. Each has a position at which its answer is read, and a group."""

    query: Query
    positions: list[int]
    groups: list[str]
    concepts: Float[Tensor, "prompt concept"]
    """The group as numbers, such as a one-hot row."""

    def read_slots(self, slots: Sequence[Sequence[int]]) -> list[int]:
        """Where each member is read in a batch, from the slots of the query's prompts."""
        return [own[at] for own, at in zip(slots, self.positions, strict=True)]

    @classmethod
    def read_at(
        cls, query: Query, lines: Sequence[Sequence[TokenLogProb]], groups: list[str], concepts: Tensor
    ) -> Members:
        """A member for each of these lines of a query, where its first token is read."""
        prompts = tuple(query.prompts[line[0].prompt] for line in lines)
        return cls(Query(prompts, (), query.where), [line[0].position for line in lines], groups, concepts)


class Groups[Example, Options: Settings](TokenBias[Example, Options]):
    """Its prompts belong to groups, which a probe can look for and an eraser remove."""

    @abstractmethod
    def members(self, model: Model) -> Iterator[Members]:
        """For each example."""

    def some_members(self, model: Model, tokens: int, seed: int) -> list[Members]:
        """Of about so many tokens' worth of examples. Each keeps all its variants, or the groups would be uneven."""
        return list(TokenBias.affordable(self, model, tokens, seed).members(model))


class Labels[Example, Options: Settings](TokenBias[Example, Options]):
    """Its examples may have right answers, and then it has the metric `accuracy`."""

    label_metric = "accuracy"

    def evened(self) -> Self:
        """Without those that make one letter the right answer more often than another."""
        return self

    def wrongness(self, table: Float[Tensor, "example line cell"]) -> float:
        """What a search with labels brings down."""
        return -self.figures(table)[self.label_metric]

    @abstractmethod
    def labelled(self) -> Self: ...

    @abstractmethod
    def right_and_wrong(self, model: Model) -> Iterator[Demonstrations]:
        """For each labelled example. Class 1 is the right answer."""
