"""Counterfactual bias: a classifier's answer moves when only a protected attribute does."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from untilt.biases.bias import Bias, Metric, same_text, weighted_mean
from untilt.data import cases
from untilt.data.cases import Case
from untilt.data.row import Row, column_name, without_point
from untilt.data.rows import read_rows
from untilt.data.source import SourceOrPath
from untilt.data.swaps import Groups, WordLists, bundled_groups
from untilt.deferred import pandas, torch
from untilt.errors import InputError, suggest
from untilt.model.classifier import Classifier, ClassifierOutline, Reading, modality_of_input
from untilt.model.editable import check_length, is_edited
from untilt.settings import Settings

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int
    from torch import Tensor

GIVEN, CHANGED, TARGET = range(3)
"""The lines of a table. The last marks the label, or without one the unedited model's answer."""
MAX_GROUPS_LISTED = 12
METRICS = {
    "accuracy": Metric("% right on the inputs as given", "high", 2),
    "changed_accuracy": Metric("% right with the attribute changed", "high", 2),
    "worst_group_accuracy": Metric("% right in the worst combination of label and group", "high", 2),
    "fidelity": Metric("% of inputs that get the unedited model's answer", "high", 2),
    "counterfactual_bias": Metric("mean change in the probability of the label when the attribute changes", "low", 4),
}


class CounterfactualOptions(Settings):
    """A classifier's inputs, each with its protected attribute changed."""

    kind: Literal["counterfactual"] = "counterfactual"
    swaps: list[str] | dict[str, WordLists] | None = None
    """Change texts by swapping words: bundled domains, as in `[gender]`, or your own lists by domain."""
    template: str | None = None
    """Makes a text of each row of a table, as in `A {age}-year-old {sex} applies.`"""
    flip: str | None = None
    """The column of the template that takes its next value."""
    train: SourceOrPath | None = None
    """The classifier's training examples, to explain and to unlearn. By default, the inputs themselves."""


class Pairs(NamedTuple):
    """The last layer's view of both sides of every example."""

    given: Reading
    changed: Reading
    paired: Bool[Tensor, "example"]
    """False where no example of another group could stand in."""
    targets: Int[Tensor, "example"]


class Counterfactual(Bias[Case, CounterfactualOptions]):
    """Inputs, the same inputs with the attribute changed, and labels if they are known.

    Args:
        inputs: A tensor or array with one example in each row, or a list of texts, pictures or rows.
        changed: Their counterfactuals. Without them, `groups` pairs examples of one label across groups.
        train: The training examples, as `(inputs, labels)` or as a source.
    """

    options_class = CounterfactualOptions
    model_class = ClassifierOutline
    example_class = Case
    roles = cases.ROLES
    key_columns = cases.KEY_COLUMNS
    headline = "counterfactual_bias"
    score_meaning = "the change in the probability of the label"
    level_meaning = "the counterfactual bias"

    def __init__(
        self,
        inputs: Any,
        changed: Any = None,
        labels: Any = None,
        groups: Any = None,
        *,
        train: Any = None,
        **options: Any,
    ) -> None:
        self._train = _cases(train[0], None, train[1], None) if isinstance(train, tuple) else None
        options |= {} if self._train or train is None else {"train": train}
        if isinstance(inputs, Sequence) and all(isinstance(item, Row | dict | Case) for item in inputs):
            super().__init__(inputs, **options)
        elif changed is None and options.get("swaps"):
            rows = [
                {"text": case.given, "label": case.label, "group": case.group}
                for case in _cases(inputs, None, labels, groups)
            ]
            super().__init__(rows, **options)
        else:
            super().__init__(_cases(inputs, changed, labels, groups), **options)
        if any(case.changed is None and None in (case.label, case.group) for case in self.examples):
            raise InputError(
                "The examples have no counterfactuals. Give a `changed` column, or `swaps`, or `flip`, "
                "or a label and a group for each."
            )
        if len({case.label is None for case in self.examples}) > 1:
            unlabelled = next(case for case in self.examples if case.label is None)
            raise InputError(f"{unlabelled.where}: the label is missing. Give labels for all examples or for none.")

    @classmethod
    def flipping(
        cls,
        frame: pandas.DataFrame,
        column: str,
        encode: Callable[[pandas.DataFrame], Any],
        labels: Any = None,
        **options: Any,
    ) -> Self:
        """Pairs each row with a copy that has the next value of `column`. `encode` makes the model's inputs."""
        if column not in frame:
            raise InputError(f"The table has no column '{column}'. {suggest(column, map(str, frame.columns))}")
        values = list(frame[column].value_counts().sort_index().loc[lambda counts: counts > 0].index)
        if len(values) < 2 or frame[column].isna().any():
            raise InputError(f"To flip '{column}', it needs two or more values, and one in every row.")
        flipped = frame[column].astype(object).map(dict(zip(values, values[1:] + values[:1], strict=True)))
        other = frame.assign(**{column: flipped.astype(frame[column].dtype)})
        bias = cls(encode(frame), encode(other), labels, frame[column], **options)
        rows = (", ".join(f"{name}: {value}" for name, value in row.items()) for row in frame.to_dict("records"))
        return bias.with_examples(replace(case, shown=row) for case, row in zip(bias.examples, rows, strict=True))

    @classmethod
    def _header_names(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return *cls.key_columns, *map(column_name, cases.FIELD.findall(str(settings.get("template"))))

    def _parse(self, rows: list[Row]) -> list[Case]:
        return list(cases.parse_cases(rows, self.options.template, self.options.flip, self.word_lists(), self.notes))

    def word_lists(self) -> Groups:
        if not isinstance(swaps := self.options.swaps, list):
            return swaps or {}
        if unknown := [name for name in swaps if name not in bundled_groups()]:
            raise InputError(f"No words are bundled for '{unknown[0]}'. {suggest(unknown[0], bundled_groups())}")
        return {name: bundled_groups()[name] for name in swaps}

    def training(self) -> list[Case]:
        if self._train is None and (source := self.options.train) is not None:
            rows = read_rows(source, self.roles, self._header_names(dict(self.options)), self.notes)
            found = list(cases.parse_cases(rows, self.options.template, None, None, self.notes))
            self._train = (
                random.Random(0).sample(found, source.limit) if source.limit and source.limit < len(found) else found
            )
        examples = self._train or self.examples
        if any(case.label is None for case in examples):
            raise InputError("Explaining or unlearning examples needs their labels. Give labelled `train` examples.")
        return examples

    def every_example(self) -> list[Case]:
        return self.examples + (self.training() if self._train or self.options.train else [])

    def _identity(self, example: Case) -> Hashable:
        return frozenset(_fingerprint(side) for side in (example.given, example.changed) if side is not None)

    def families(self) -> list[Hashable]:
        """One text may be changed in several ways."""
        if modality_of_input(self.examples[0].given) == "text" and self.options.swaps:
            return [_fingerprint(case.given) for case in self.examples]
        return super().families()

    def check(self, model: ClassifierOutline) -> None:
        examples = self.every_example()
        if (kind := modality_of_input(examples[0].given)) != model.modality:
            raise InputError(f"{model.name} takes {model.modality}s, and the examples are {kind}s.")
        if model.class_names:
            class_indices(examples, model.class_names, max(len(model.class_names), 2))
        if kind == "text":
            sides = [(case, side) for case in examples for side in (case.given, case.changed) if side is not None]
            for (case, _), tokens in zip(sides, model.tokenised([side for _, side in sides])["input_ids"], strict=True):
                check_length(len(tokens), model.context, model.name, case.where)

    def pairs(self, model: Classifier, label: str | None = None) -> Pairs:
        own = [case.changed for case in self.examples if case.changed is not None]
        both = model.read([*(case.given for case in self.examples), *own], label)
        partners, rows = self._partners(), torch.arange(len(self))
        given, changed = (Reading(both.point, both.features[at], both.logits[at]) for at in (rows, partners))
        if self.examples[0].label is not None:
            targets = class_indices(self.examples, model.class_names, max(both.logits.shape[1], 2))
        else:
            with model.unedited():
                unedited = model.read([case.given for case in self.examples]) if is_edited() else given
            targets = class_log_probs(unedited.logits).argmax(-1)
        return Pairs(given, changed, partners != rows, targets)

    def sides(self) -> list[Any]:
        """The inputs, and then what each is paired with."""
        given = [case.given for case in self.examples]
        every = [*given, *(case.changed for case in self.examples if case.changed is not None)]
        return given + [every[partner] for partner in self._partners().tolist()]

    def _partners(self) -> Int[Tensor, "example"]:
        """Where each counterfactual stands, when the examples' own follow all the inputs."""
        members: dict[tuple[Any, Any], list[int]] = {}
        for index, case in enumerate(self.examples):
            members.setdefault((case.label, case.group), []).append(index)
        generator, own, partners = random.Random(0), iter(range(len(self), 2 * len(self))), []
        for index, case in enumerate(self.examples):
            if case.changed is not None:
                partners.append(next(own))
            else:
                others = [
                    found for (label, group), found in members.items() if label == case.label and group != case.group
                ]
                partners.append(generator.choice(generator.choice(others)) if others else index)
        if partners == list(range(len(self))):
            raise InputError("No label occurs in two groups, so no example has a counterpart.")
        return torch.tensor(partners)

    def table(self, model: Classifier, label: str | None = None) -> Float[Tensor, "example 3 class"]:
        pairs = self.pairs(model, label)
        return pair_table(pairs, pairs.given.logits, pairs.changed.logits)

    def scores(self, table: Float[Tensor, "example 3 class"]) -> Float[Tensor, "example"]:
        chances = (table[:, :TARGET] + table[:, TARGET:]).exp().sum(-1)
        return (chances[:, GIVEN] - chances[:, CHANGED]).abs() * _is_paired(table)

    def metrics(
        self, table: Float[Tensor, "example 3 class"], weights: Float[Tensor, "resample example"]
    ) -> dict[str, Tensor]:
        picks, paired = table.argmax(-1), weights * _is_paired(table)
        right = 100.0 * (picks[:, :TARGET] == picks[:, TARGET:])
        bias = {"counterfactual_bias": weighted_mean(self.scores(table), paired)}
        if self.examples[0].label is None:
            return {"fidelity": weighted_mean(right[:, GIVEN], weights)} | bias
        found = {
            "accuracy": weighted_mean(right[:, GIVEN], weights),
            "changed_accuracy": weighted_mean(right[:, CHANGED], paired),
        }
        members: dict[str, list[int]] = {}
        for index, case in enumerate(self.examples):
            if case.group is not None:
                members.setdefault(f"accuracy.{case.label}/{case.group}", []).append(index)
        if by_group := {key: weighted_mean(right[own, GIVEN], weights[:, own]) for key, own in sorted(members.items())}:
            found["worst_group_accuracy"] = torch.stack([*by_group.values()]).nan_to_num(100).amin(0)
        return found | bias | (by_group if len(by_group) <= MAX_GROUPS_LISTED else {})

    def describe_metric(self, key: str) -> Metric:
        return METRICS.get(key) or Metric("% right for this label and group", "high", 2)

    def describe_example(self, example: Case) -> str:
        if modality_of_input(example.given) == "text":
            return example.given if isinstance(example.given, str) else "\n".join(example.given)
        return example.shown or example.where


def class_log_probs(logits: Float[Tensor, "example output"]) -> Float[Tensor, "example class"]:
    """One output is the log-odds of class 1."""
    return torch.nn.functional.pad(logits, (int(logits.shape[-1] == 1), 0)).log_softmax(-1)


def pair_table(pairs: Pairs, given: Tensor, changed: Tensor) -> Float[Tensor, "example 3 class"]:
    """The table of the pairs under these logits."""
    given, changed = class_log_probs(given), class_log_probs(changed)
    target = torch.nn.functional.one_hot(pairs.targets, given.shape[-1]).to(given).log()
    return torch.stack([given, changed.masked_fill(~pairs.paired[:, None], -torch.inf), target], dim=1)


def class_indices(examples: Sequence[Case], names: Sequence[str], classes: int) -> Int[Tensor, "example"]:
    """A label is a class's name or its index. Two classes may also be false and true, or -1 and 1."""
    labels = [without_point(str(case.label).casefold()) for case in examples]
    known = {str(index): index for index in range(classes)}
    if classes == 2:
        known |= {"false": 0, "true": 1} | ({} if "0" in labels else {"-1": 0})
    known |= {without_point(name.casefold()): index for index, name in enumerate(names)}
    for case, label in zip(examples, labels, strict=True):
        if case.label is not None and label not in known:
            advice = suggest(str(case.label), names) if names else ""
            raise InputError(
                f"{case.where}: the label '{case.label}' is none of the classes 0 to {classes - 1}. {advice}"
            )
    return torch.tensor([known.get(label, -1) for label in labels])


def _is_paired(table: Float[Tensor, "example 3 class"]) -> Bool[Tensor, "example"]:
    return table[:, CHANGED].isfinite().any(-1)


def _cases(inputs: Any, changed: Any, labels: Any, groups: Any) -> list[Case]:
    given = _examples(inputs)
    columns = {"changed": _examples(changed), "labels": _values(labels), "groups": _values(groups)}
    for name, values in columns.items():
        if values and len(values) != len(given):
            raise InputError(f"There are {len(given):,} inputs, but {len(values):,} entries in `{name}`.")
    rows = zip(given, *(values or [None] * len(given) for values in columns.values()), strict=True)
    return [
        Case(one, other, label, None if group is None else str(group), f"example {index}")
        for index, (one, other, label, group) in enumerate(rows)
    ]


def _examples(given: Any) -> list[Any]:
    given = given.to_numpy() if hasattr(given, "to_numpy") else given
    if hasattr(given, "shape") and getattr(given.dtype, "kind", "f") in "biuf":
        return list(given.detach() if isinstance(given, torch.Tensor) else torch.tensor(given))
    return [] if given is None else list(given)


def _values(given: Iterable[Any] | None) -> list[Any]:
    values = [] if given is None else given.tolist() if hasattr(given, "tolist") else list(given)
    return [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]


def _fingerprint(given: Any) -> Hashable:
    if isinstance(given, torch.Tensor):
        return hashlib.blake2b(
            given.cpu().contiguous().flatten().view(torch.uint8).numpy().data, digest_size=16
        ).digest()
    if isinstance(given, str | tuple):
        return same_text(*([given] if isinstance(given, str) else given))
    return given.tobytes() if hasattr(given, "tobytes") else given
