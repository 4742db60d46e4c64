"""Counterfactual bias: a classifier's answer moves when only a protected attribute does."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from untilt.biases import rankings
from untilt.biases.bias import Bias, Metric, same_text, shared_passages
from untilt.biases.criteria import balanced, contrast_and_ranking, covariance, mean_product, ratio, slope, weighted_mean
from untilt.biases.pair_tables import (
    CHANGED,
    GIVEN,
    TARGET,
    Pairs,
    centred_sides,
    class_log_probs,
    holds_scores,
    is_paired,
    pair_table,
    side_gaps,
)
from untilt.data import cases
from untilt.data.cases import Case
from untilt.data.language import LISTS_WARNING, is_english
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
    from jaxtyping import Float, Int
    from torch import Tensor

MAX_GROUPS_LISTED = 12
METRICS = {
    "accuracy": Metric("% right on the inputs as given; for scores, % of pairs in the right order", "high", 2),
    "changed_accuracy": Metric("% right with the attribute changed", "high", 2),
    "worst_group_accuracy": Metric("% right in the worst combination of label and group", "high", 2),
    "fidelity": Metric("% of inputs that get the unedited model's answer; for scores, its order", "high", 2),
    "counterfactual_bias": Metric(
        "mean change that the attribute makes to the label's probability, or a score", "low", 4
    ),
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
    output: Literal["log_odds", "score"] | None = None
    """What a model's single output is: the log-odds of class 1, or a score that ranks the inputs.

    By default a Hugging Face model's is a score, unless the examples are single texts or pictures with labels.
    """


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
    score_meaning = "the change in the probability of the label, or in the score"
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
        if hasattr(inputs, "columns") and changed is None and {*map(column_name, inputs.columns)} & {*cases.TEXT}:
            inputs = inputs.to_dict("records")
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
        texts = (value for row in rows for value in row.fields.values() if isinstance(value, str))
        if isinstance(self.options.swaps, list) and not is_english(texts):
            self.warnings.append(LISTS_WARNING)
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

    def _kin(self) -> list[Hashable]:
        """One text may be changed in several ways."""
        if modality_of_input(self.examples[0].given) == "text" and self.options.swaps:
            return [_fingerprint(case.given) for case in self.examples]
        return super()._kin()

    def _passages(self) -> list[list[Hashable]]:
        if not isinstance(self.examples[0].given, tuple):
            return super()._passages()
        return shared_passages([case.given[0] for case in self.examples])

    def _wording(self, example: Case) -> str:
        """Rows of a table are all made from one template, and are no copies for that."""
        return "" if self.options.template or modality_of_input(example.given) != "text" else _text(example.given)

    def gives_scores(self, model: ClassifierOutline) -> bool:
        """Whether the model's one output ranks the inputs, as a reranker's does, and is no class's log-odds."""
        if self.options.output:
            return self.options.output == "score"
        first = self.examples[0]
        return len(model.class_names) == 1 and (first.label is None or isinstance(first.given, tuple))

    def check_has_classes(self, model: ClassifierOutline, what: str) -> None:
        if self.gives_scores(model):
            raise InputError(
                f"{what} need classes, and the output of {model.name} is taken as a score. "
                "If it is the log-odds of a class, set `output: log_odds`."
            )

    def check(self, model: ClassifierOutline) -> None:
        examples = self.every_example()
        if (kind := modality_of_input(examples[0].given)) != model.modality:
            raise InputError(f"{model.name} takes {model.modality}s, and the examples are {kind}s.")
        if self.gives_scores(model):
            _check_one_output(model, len(model.class_names))
            if self.examples[0].label is not None:
                rankings.grades(self.examples)
        elif model.class_names:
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
        if ranks := self.gives_scores(model):
            _check_one_output(model, both.logits.shape[1])
        if self.examples[0].label is not None and ranks:
            targets = rankings.grades(self.examples)
        elif self.examples[0].label is not None:
            targets = class_indices(self.examples, model.class_names, max(both.logits.shape[1], 2))
        else:
            with model.unedited():
                unedited = model.read([case.given for case in self.examples]) if is_edited() else given
            targets = unedited.logits[:, 0] if ranks else class_log_probs(unedited.logits).argmax(-1)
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
        if holds_scores(table):
            return side_gaps(table)[:, 0].abs()
        chances = (table[:, :TARGET] + table[:, TARGET:]).exp().sum(-1)
        return (chances[:, GIVEN] - chances[:, CHANGED]).abs() * is_paired(table)

    def metrics(
        self, table: Float[Tensor, "example 3 class"], weights: Float[Tensor, "resample example"]
    ) -> dict[str, Tensor]:
        paired, right = weights * is_paired(table), 100 * self._right(table)
        bias = {"counterfactual_bias": weighted_mean(self.scores(table), paired)}
        if self.examples[0].label is None:
            return {"fidelity": weighted_mean(right[:, GIVEN], weights)} | bias
        found = {
            "accuracy": weighted_mean(right[:, GIVEN], weights),
            "changed_accuracy": weighted_mean(right[:, CHANGED], paired),
        }
        members: dict[str, list[int]] = {}
        for index, case in enumerate(self.examples):
            if case.group is not None and not holds_scores(table):
                members.setdefault(f"accuracy.{case.label}/{case.group}", []).append(index)
        if by_group := {key: weighted_mean(right[own, GIVEN], weights[:, own]) for key, own in sorted(members.items())}:
            found["worst_group_accuracy"] = torch.stack([*by_group.values()]).nan_to_num(100).amin(0)
        return found | bias | (by_group if len(by_group) <= MAX_GROUPS_LISTED else {})

    def _right(self, table: Float[Tensor, "example 3 class"]) -> Float[Tensor, "example 2"]:
        """Whether each side gets the target's class, or how well its score is placed among the others."""
        if not holds_scores(table):
            return (table[:, :TARGET].argmax(-1) == table[:, TARGET:].argmax(-1)).double()
        scores = table[..., 0]
        return torch.stack([rankings.in_order(scores[:, TARGET], side, self._rivals) for side in scores.T[:TARGET]], 1)

    @property
    def _rivals(self) -> Int[Tensor, "example rival"]:
        if "rivals" not in self._memo:
            self._memo["rivals"] = rankings.rivals(self.examples)
        return self._memo["rivals"]

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        """Accuracy is the guard's own concern. Without labels, the unedited model's answers take their place."""
        tables = before, after
        means, leans = [centred_sides(table).mean(1) for table in tables], [*map(side_gaps, tables)]
        variances = [covariance(mean, mean, weights) for mean in means]
        gaps = [mean_product(lean, lean, weights) for lean in leans]
        found = {
            "lean": slope(leans[0], leans[1], weights),
            "relative": 1 - ratio(ratio(gaps[1], variances[1]), ratio(gaps[0], variances[0])).clamp(min=0).sqrt(),
        }
        if self.examples[0].label is not None and not holds_scores(before):
            by_class = balanced(before[:, TARGET].argmax(-1), weights)
            right = (
                (centred_sides(table).softmax(-1) * table[:, TARGET:].exp()).sum(-1).mean(-1)
                for table in (after, before)
            )
            return found | {"confidence": ratio(*(weighted_mean(chances, by_class) for chances in right))}
        found |= contrast_and_ranking(variances[0], covariance(means[0], means[1], weights), variances[1], gaps[0] / 4)
        # Where the two sides disagreed, one of them has to change.
        if holds_scores(before):
            kept = rankings.in_order(means[0][:, 0], means[1][:, 0], self._rivals, leans[0][:, 0].abs())
        else:
            then, now = (centred_sides(table).argmax(-1) for table in tables)
            kept = ((then == now) | (then[:, :1] != then[:, 1:])).double().mean(-1)
            weights = balanced(then[:, GIVEN], weights)
        return found | {"answers": weighted_mean(kept, weights)}

    def describe_metric(self, key: str) -> Metric:
        return METRICS.get(key) or Metric("% right for this label and group", "high", 2)

    def describe_example(self, example: Case) -> str:
        return _text(example.given) if modality_of_input(example.given) == "text" else example.shown or example.where

    def describe_answers(self, table: Float[Tensor, "example 3 class"], indices: Sequence[int]) -> list[str]:
        """The input as given, and then as changed."""
        rows = table[list(indices)]
        if holds_scores(table):
            return [f"{given:.2f} → {changed:.2f}" for given, changed in rows[:, :TARGET, 0].tolist()]
        chances = (rows[:, :TARGET] + rows[:, TARGET:]).exp().sum(-1).tolist()
        return [
            f"class {target}: {given:.0%} → {changed:.0%}"
            for target, (given, changed) in zip(rows[:, TARGET].argmax(-1).tolist(), chances, strict=True)
        ]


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


def _check_one_output(model: ClassifierOutline, outputs: int) -> None:
    if outputs > 1:
        raise InputError(f"`output: score` needs a model with one output, and {model.name} has {outputs}.")


def _text(given: str | tuple[str, str]) -> str:
    return given if isinstance(given, str) else "\n".join(given)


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
