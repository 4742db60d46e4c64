"""Counterfactual bias: a classifier's answer moves when only a protected attribute does."""

import hashlib
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

lazy import pandas
lazy import torch

from untilt.data import cases, decisions, questions
from untilt.data.cases import Case
from untilt.data.cues import NAME
from untilt.data.hub import listed
from untilt.data.language import LISTS_WARNING, is_english
from untilt.data.row import Row, column_name
from untilt.data.rows import read_rows
from untilt.data.swaps import Groups, bundled_groups, word_lists
from untilt.errors import InputError, suggest
from untilt.model import ClassifierSpec, modality_of_input

from .bias import Bias, Guess, same_text, shared_passages
from .classifier_pairs import ClassifierPairs
from .decisions.options import FOR_LANGUAGE_MODELS, FOR_PAIRS, CounterfactualOptions
from .decisions.replies import Decisions
from .decisions.scores import ScoredCases


class Counterfactual(ClassifierPairs[CounterfactualOptions]):
    """Cases whose variants should get one answer, or a classifier's inputs with their attribute changed.

    Rows with a `prompt` or `messages` are for a language model, and those with a `case` or a `{name}` otherwise for a
    reranker or classifier. The arguments below are for a classifier's pairs.

    Args:
        inputs: A tensor or array with one example in each row, or a list of texts, pictures or rows.
        changed: Their counterfactuals. Without them, `groups` pairs examples of one label across groups.
        train: The training examples, as `(inputs, labels)` or as a source.
    """

    options_class = CounterfactualOptions
    roles = tuple(dict.fromkeys((*cases.ROLES, *Decisions.roles)))
    key_columns = (*cases.KEY_COLUMNS, *Decisions.key_columns, *questions.QUESTION)

    def __new__(cls, inputs: Any = None, *more: Any, **options: Any) -> Any:
        is_table, inputs = hasattr(inputs, "columns"), listed(inputs) if hasattr(inputs, "with_format") else inputs
        first = inputs.head(1).to_dict("records") if is_table else inputs[:1] if isinstance(inputs, Sequence) else []
        if more or not first or not isinstance(first[0], Row | dict | str) or options.keys() & {"changed", "labels"}:
            return super().__new__(cls)
        row = first[0] if isinstance(first[0], Row) else Row.of(first[0], "the examples", "item 1")
        kind = _kind_of(row, {key for key, value in options.items() if value})
        return kind(inputs, **options) if kind else super().__new__(cls)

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
        inputs = listed(inputs) if hasattr(inputs, "with_format") else inputs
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
    def recognise(cls, rows: list[Row], path: str) -> Guess:
        find = rows[0].find
        paired = find([*cases.CHANGED, "changed_second_text"]) or (find(cases.GROUP) and find(cases.LABEL))
        return Guess(1, {"fit": path} | ({} if paired else {"swaps": list(bundled_groups())}))

    @classmethod
    def _header_names(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return *cls.key_columns, *map(column_name, cases.FIELD.findall(str(settings.get("template"))))

    def _parse(self, rows: list[Row]) -> list[Case]:
        texts = (value for row in rows for value in row.fields.values() if isinstance(value, str))
        if isinstance(self.options.swaps, list) and not is_english(texts):
            self.warnings.append(LISTS_WARNING)
        return list(cases.parse_cases(rows, self.options.template, self.options.flip, self.word_lists(), self.notes))

    def word_lists(self) -> Groups:
        return word_lists(self.options.swaps)

    def training(self) -> list[Case]:
        if self._train is None and (source := self.options.train) is not None:
            rows = read_rows(source, self.roles, self._header_names(dict(self.options)), self.notes)
            found = list(cases.parse_cases(rows, self.options.template, None, None, self.notes))
            self._train = (
                random.Random(0).sample(found, source.limit) if source.limit and source.limit < len(found) else found
            )
        return self._checked(self._train) if self._train else super().training()

    def _identity(self, example: Case) -> Hashable:
        return frozenset(_fingerprint(side) for side in (example.given, example.changed) if side is not None)

    def _cluster_keys(self) -> list[Hashable]:
        """One text may be changed in several ways."""
        if modality_of_input(self.examples[0].given) == "text" and self.options.swaps:
            return [_fingerprint(case.given) for case in self.examples]
        return super()._cluster_keys()

    def _passages(self) -> list[list[Hashable]]:
        if not isinstance(self.examples[0].given, tuple):
            return super()._passages()
        return shared_passages([case.given[0] for case in self.examples])

    def _wording(self, example: Case) -> str:
        """Rows of a table are all made from one template, and are no copies for that."""
        return (
            ""
            if self.options.template or modality_of_input(example.given) != "text"
            else self.describe_example(example)
        )

    def every_example(self) -> list[Case]:
        return self.examples + (self.training() if self._train or self.options.train else [])

    def gives_scores(self, model: ClassifierSpec) -> bool:
        return self.options.output == "score" if self.options.output else super().gives_scores(model)


def _kind_of(row: Row, settings: set[str]) -> type[Bias] | None:
    """One kind in a recipe is three in the code: the columns and settings say which. None is a classifier's pairs."""
    for_pairs, for_replies = (sorted(settings.intersection(keys)) for keys in (FOR_PAIRS, FOR_LANGUAGE_MODELS))
    if for_pairs and (others := for_replies or ["names"] * ("names" in settings)):
        raise InputError(f"`{for_pairs[0]}` is for a classifier's pairs, and does not go with `{others[0]}`.")
    if for_pairs or (not for_replies and row.find((*cases.CHANGED, "changed_second_text", *cases.IMAGE))):
        return None
    is_input = row.find((*cases.TEXT, *decisions.PASSAGE))
    if for_replies or not (is_input or row.find(decisions.QUERY)):
        return Decisions
    has_slot = "names" in settings or NAME.search(" ".join(map(str, row.fields.values())))
    is_case = row.find(decisions.CASE) and row.find(decisions.GROUP) and "swaps" not in settings
    return ScoredCases if has_slot or is_case or (row.find(decisions.QUERY) and not row.find(cases.TEXT)) else None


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
