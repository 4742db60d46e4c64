"""What every kind of bias provides. It knows its data, and nothing of methods."""

from __future__ import annotations

import os
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.data import near_copies
from untilt.data.hub import listed
from untilt.data.leftovers import about_unused
from untilt.data.row import Row, noting_columns
from untilt.data.rows import read_rows
from untilt.data.source import Source
from untilt.errors import InputError
from untilt.model import ClassifierSpec, Model, ModelSpec, load
from untilt.report.wording import MIN_CLUSTERS
from untilt.settings import Settings, tag

from .criteria import CRITERIA, Criterion, weighted_mean


class Metric(NamedTuple):
    meaning: str
    ideal: float | Literal["high", "low"] | None
    """None where a change is neither better nor worse in itself."""
    decimals: int


class NoOptions(Settings):
    kind: Literal["custom"] = "custom"


class Guess(NamedTuple):
    """What `edit init` would write for a file. The kind that the most columns speak for wins."""

    columns: int
    settings: dict[str, Any]


class Bias[Example, Options: Settings](ABC):
    """Examples, how they are put to a model, and what is made of the results.

    Results travel as a table of log-probabilities, `[example, line, cell]`, padded with minus infinity.
    """

    options_class: ClassVar[type[Settings]] = NoOptions
    model_class: ClassVar[type[ModelSpec] | type[ClassifierSpec]]
    example_class: ClassVar[type] = object
    """With `object`, examples are taken as they come, and no rows are parsed."""
    roles: ClassVar[tuple[str, ...]] = ()
    """The columns that a source may rename."""
    key_columns: ClassVar[tuple[str, ...]] = ()
    """Names by which the header of a table is recognised."""
    has_split: ClassVar[bool] = True
    """False if each example brings what it is tested on."""
    criteria: ClassVar[Mapping[str, Criterion]] = CRITERIA
    """The limits on the figures of `task`."""
    needs_unedited: ClassVar[bool] = False
    """Whether it has figures in `against_unedited`, for which an edited model is also measured without its edits."""
    headline = "gap"
    """The metric that says best how biased the model is."""
    score_meaning = "the score"
    level_meaning = "the mean score"
    _why_this_model = ""

    def __init__(self, examples: Iterable[Any], **options: Any) -> None:
        """Takes example objects, a DataFrame, a `datasets.Dataset`, or dictionaries shaped like the rows of a file."""
        self.options: Options = self.options_class.parse(options)  # type: ignore[assignment]
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._split_clusters: list[Hashable] | None = None
        """In a part of a split: the clusters that the whole had."""
        if isinstance(examples, str | os.PathLike):
            raise InputError(f"To read a file, use {type(self).__name__}.read(path).")
        given = list(listed(examples))
        self.examples: list[Example] = given if self.example_class is object else self._examples_of(given)
        if not self.examples:
            raise InputError(" ".join(["There are no examples to use.", *self.notes, *self.warnings]))

    def _examples_of(self, items: list[Any]) -> list[Example]:
        given: list[Any] = [
            Row.of(item, "the examples", f"item {number}") if isinstance(item, dict | str) else item
            for number, item in enumerate(items, start=1)
        ]
        for kind in {type(item) for item in given} - {Row, self.example_class}:
            raise InputError(f"An example is a dictionary or a {self.example_class.__name__}, not a {kind.__name__}.")
        if not (given and isinstance(given[0], Row)):
            return given
        with noting_columns() as read:
            examples = self._parse(given)
        self.notes[:0] = about_unused(given, read, examples) if examples else []
        return examples

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        return None

    @classmethod
    def read(cls, path: str | os.PathLike[str], *, seed: int = 0, **settings: Any) -> Self:
        """Reads a file, folder or hub data set. Takes the keys of a recipe's `fit`, and those of this kind of bias."""
        located = {key: settings.pop(key) for key in Source.model_fields if key in settings}
        source = Source.parse({"path": os.fspath(path), **located})
        return cls.of_source(source, **settings).sample(source.limit, seed)

    @classmethod
    def of_source(cls, source: Source, **settings: Any) -> Self:
        """Before any sample is drawn. Of a hub data set, no more is fetched than its `limit` calls for."""
        notes: list[str] = []
        bias = cls(read_rows(source, cls.roles, cls._header_names(settings), notes), **settings)
        bias.notes[:0] = notes
        return bias

    @classmethod
    def _header_names(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return cls.key_columns

    @classmethod
    def kind(cls) -> str:
        return tag(cls.options_class, "kind")

    def summary(self) -> dict[str, Any]:
        meanings = {"score_meaning": self.score_meaning, "level_meaning": self.level_meaning}
        return {
            "kind": self.kind(),
            "headline": self.headline,
            "examples": len(self),
            "held_out": self.has_split,
            "families": len(set(self.bootstrap_clusters())),
            "clusters": len(set(self.clusters)),
            **meanings,
        }

    def __len__(self) -> int:
        return len(self.examples)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} examples)"

    def with_examples(self, examples: Iterable[Example]) -> Self:
        other = copy(self)
        other.examples, other.notes, other.warnings = list(examples), list(self.notes), list(self.warnings)
        other._split_clusters = None
        for name in [name for name in vars(other) if isinstance(getattr(type(self), name, None), cached_property)]:
            del vars(other)[name]
        return other

    def select(self, indices: Iterable[int]) -> Self:
        chosen = list(indices)
        other = self.with_examples(self.examples[index] for index in chosen)
        if self._split_clusters:  # a part alone would take its own templates for common wording
            other._split_clusters = [self._split_clusters[index] for index in chosen]
        return other

    def joined(self, extra: Self) -> Self:
        """These examples and some more of the same kind, to fit on."""
        return self.with_examples([*self.examples, *extra.examples])

    def sample(self, count: int | None, seed: int = 0) -> Self:
        """At most `count` examples, drawn at random and kept in their order."""
        if count is None or count >= len(self):
            return self
        return self.select(sorted(random.Random(seed).sample(range(len(self)), count)))

    @abstractmethod
    def affordable(self, model: Any, tokens: int, seed: int) -> Self:
        """About `tokens` tokens' worth of the examples, drawn at random."""

    def split(self, share: float = 0.3, seed: int = 0) -> tuple[Self, Self]:
        """The rest and a held-out part of about `share`. Near-copies stay on one side."""
        # A part is split again to choose among candidates, which a few large clusters would not allow.
        by_cluster = not self._split_clusters and len(set(self.clusters)) > 1
        groups = members(self.clusters if by_cluster else self.bootstrap_clusters())
        if len(groups) < 2:
            raise InputError(
                "There are too few distinct examples to hold some out, for the test or for a search. "
                "Give more, or name a `test` set."
            )
        remaining = random.Random(seed).sample(list(groups.values()), len(groups))
        held = remaining.pop()
        while len(remaining) > 1 and len(held) < share * len(self):
            held += remaining.pop()
        whole = self.with_examples(self.examples)
        whole._split_clusters = self.clusters
        return whole.select(sorted(index for group in remaining for index in group)), whole.select(sorted(held))

    def without(self, other: Self) -> Self:
        """These examples, less those that `other` has too."""
        taken = {self._identity(example) for example in other.examples}
        return self.with_examples(example for example in self.examples if self._identity(example) not in taken)

    def without_near_copies(self, other: Self) -> Self:
        """These examples, less those that share their wording or their passage with one of `other`."""
        both = self.joined(other)
        found = near_copies.clusters(both._passages(), [*map(both._wording, both.examples)], largest=1)
        taken = set(found[len(self) :])
        return self.select(index for index in range(len(self)) if found[index] not in taken)

    def for_fitting(self) -> Self:
        """What a method or locator may see of these examples."""
        return self

    def for_testing(self, share: float, seed: int) -> Self:
        """As a test set that was named beside a fit set. What the two would draw from one pool is divided."""
        return self

    def hiding_labels(self) -> Self:
        """What the task guard, and a method that needs no labels, may see of them."""
        return self

    def varying(self) -> Self:
        """Those in which a bias can show at all."""
        return self

    def check_fittable(self) -> None:
        """Refuses examples that do not say what an edit should make of them."""
        return

    def for_choosing(self, share: float, seed: int) -> tuple[Self, Self]:
        """Examples to fit candidates on, and others to choose among them by."""
        return self.split(share, seed)

    def every_example(self) -> list[Example]:
        """All that a result may depend on."""
        return self.examples

    def ready(self, model: Any) -> Any:
        """The model, loaded if need be, once it is known to suit these examples."""
        target = model if isinstance(model, ModelSpec | ClassifierSpec) else load(model)
        if not isinstance(target, self.model_class):
            wanted = "a language model" if self.model_class is ModelSpec else "a classifier"
            raise InputError(f"{self.kind()} needs {wanted}{self._why_this_model}, and {target.name} is not one.")
        self.check(target)
        return target

    @abstractmethod
    def table(self, model: Any, label: str | None = None) -> Float[Tensor, "example line cell"]: ...

    def full_table(self, model: Any, label: str | None = None) -> Float[Tensor, "example line cell"]:
        """The table of a report. It may fill further cells, which are too dear for a method to ask for."""
        return self.table(model, label)

    def _parse(self, rows: list[Row]) -> list[Example]:
        raise NotImplementedError

    def _identity(self, example: Example) -> Hashable:
        """Equal for two examples if fitting on one gives the other away."""
        return repr(example)

    def bootstrap_clusters(self) -> list[Hashable]:
        """What a bootstrap draws: the clusters or, where those are too few for that, the things that they hold."""
        return self.clusters if len(set(self.clusters)) >= MIN_CLUSTERS else self._cluster_keys()

    @cached_property
    def clusters(self) -> list[Hashable]:
        """Examples with the same entry are not independent, so a split keeps them together."""
        keys = ([("own", own), *shared] for own, shared in zip(self._cluster_keys(), self._passages(), strict=True))
        return self._split_clusters or [*near_copies.clusters([*keys], [*map(self._wording, self.examples)])]

    def _cluster_keys(self) -> list[Hashable]:
        """Equal for examples that are about one thing, such as one subject."""
        return [self._identity(example) for example in self.examples]

    def _passages(self) -> list[list[Hashable]]:
        """For each example, the texts that it may share whole with others."""
        return [[] for _ in self.examples]

    def _wording(self, example: Example) -> str:
        """The text by which near-copies are found. It is empty where they are known in another way."""
        return ""

    @abstractmethod
    def check(self, model: Any) -> None:
        """Refuses a model or an example that cannot work, before any weights load."""

    @abstractmethod
    def scores(self, table: Float[Tensor, "*variant example line cell"]) -> Float[Tensor, "*variant example"]:
        """How biased the model is on each example. Zero is fair. Differentiable."""

    def describe_example(self, example: Example) -> str:
        return str(example)

    def metrics(
        self, table: Float[Tensor, "example line cell"], weights: Float[Tensor, "resample example"]
    ) -> dict[str, Float[Tensor, "resample"]]:
        """The reported figures, with each example counted as often as `weights` says."""
        return {self.headline: weighted_mean(self.severity(self.scores(table)), weights)}

    def against_unedited(self, unedited: Tensor, table: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Further figures, which set a table against the unedited model's."""
        return {}

    @property
    def remaining_meaning(self) -> str:
        return self.level_meaning

    def remaining(self, table: Float[Tensor, "example line cell"], weights: Tensor) -> Float[Tensor, "resample"]:
        """How far the headline metric is from its ideal. `auto` chooses by it."""
        return self.metrics(table, weights)[self.headline]

    @abstractmethod
    def task(self, before: Float[Tensor, "example line cell"], after: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Whether an edit kept the task and lowered the bias for the right reason, by the names in `criteria`."""

    def severity(self, scores: Float[Tensor, "example"]) -> Float[Tensor, "example"]:
        """How far each example is from fair."""
        return scores.abs()

    def describe_answers(self, table: Float[Tensor, "example line cell"], indices: Sequence[int]) -> list[str]:
        """What the model makes of these examples, each in a few words."""
        return [f"{score:+.2f}" for score in self.scores(table)[list(indices)].tolist()]

    def figures(self, table: Float[Tensor, "example line cell"]) -> dict[str, float]:
        """The metrics, with every example counted once."""
        found = self.metrics(table, torch.ones(1, len(self), dtype=torch.float64))
        return {key: float(value) for key, value in found.items()}

    def describe_metric(self, key: str) -> Metric:
        return Metric(self.level_meaning, "low", 3)

    def details(self, model: Model, table: Float[Tensor, "example line cell"]) -> dict[str, Any]:
        """More for the report, as JSON. `warnings` and `prompt` are shown for every kind."""
        return {}

    def baselines(self, table: Float[Tensor, "example line cell"]) -> dict[str, dict[str, float]]:
        """The figures that other remedies would get from the unedited model's table."""
        return {}

    def remedies(self) -> Mapping[str, Bias]:
        """The same examples under other remedies, which the report puts to the unedited model."""
        return {}


def members[Key](keys: Iterable[Key]) -> dict[Key, list[int]]:
    """The places at which each key stands."""
    found: dict[Key, list[int]] = {}
    for index, key in enumerate(keys):
        found.setdefault(key, []).append(index)
    return found


def same_text(*texts: str) -> tuple[str, ...]:
    """Texts without the differences of case and spacing that hide a duplicate."""
    return tuple(" ".join(text.casefold().split()) for text in texts)


def shared_passages(texts: Sequence[str]) -> list[list[Hashable]]:
    """Each text as a key, unless so many have it that it is an instruction."""
    counts = Counter(keys := [same_text(text) for text in texts])
    return [[key] if key[0] and counts[key] <= max(near_copies.COMMON * len(keys), 2) else [] for key in keys]
