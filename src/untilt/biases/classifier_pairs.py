"""What a bias of a classifier offers: inputs in pairs, and what the last layer makes of them."""

import random
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases import rankings
from untilt.data.cases import Case
from untilt.data.row import without_point
from untilt.data.swaps import Groups
from untilt.errors import InputError, suggest
from untilt.model import Classifier, ClassifierSpec, Reading, check_length, is_edited, modality_of_input
from untilt.settings import Settings

from .bias import Bias, Metric, members
from .criteria import (
    CRITERIA,
    Criterion,
    balanced,
    contrast_and_ranking,
    covariance,
    mean_product,
    must_show,
    ratio,
    slope,
    weighted_mean,
)
from .pair_tables import (
    CHANGED,
    GIVEN,
    TARGET,
    Pairs,
    centred_sides,
    class_log_probs,
    holds_scores,
    is_paired,
    pair_table,
)
from .variants import Cued, Variants

# What a pair costs against a budget of tokens. A picture or a row of numbers has none of its own.
TOKENS_A_PAIR = 6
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


class ClassifierBias[Example, Options: Settings](Bias[Example, Options]):
    """A bias that is read from a classifier's outputs."""

    model_class = ClassifierSpec
    _why_this_model = " for these rows (a language model's have a `prompt` or `messages`)"

    @abstractmethod
    def as_pairs(self) -> ClassifierPairs: ...


class ClassifierCases[Example, Options: Settings](ClassifierBias[Example, Options], Cued[Example, Options]):
    @abstractmethod
    def inputs(self) -> list[Any]:
        """Of every variant, case after case."""

    @abstractmethod
    def table_of(self, logits: Float[Tensor, "input output"]) -> Float[Tensor, "case variant class"]: ...


class ClassifierPairs[Options: Settings](ClassifierBias[Case, Options], Variants[Case, Options]):
    example_class = Case
    headline = "counterfactual_bias"
    score_meaning = "the change in the probability of the label, or in the score"
    level_meaning = "the counterfactual bias"
    criteria = CRITERIA | {
        "answers": Criterion("unbiased answers kept", "answers changed that had no bias", 1, 0.95, "{:.1%}"),
        "confidence": Criterion("probability of the right class kept", "the right class lost ground", 1, 0.9, "{:.0%}"),
        "relative": must_show(
            "fall of the gap against the differences between cases", "answers were only rescaled", 0.05
        ),
    }

    def as_pairs(self) -> Self:
        return self

    def training(self) -> list[Case]:
        """The classifier's training examples, with their labels."""
        return self._checked(self.examples)

    def _checked(self, training: list[Case]) -> list[Case]:
        if any(case.label is None for case in training):
            raise InputError("Explaining or unlearning examples needs their labels. Give labelled `train` examples.")
        return training

    def word_lists(self) -> Groups:
        """Words that stand for each other, beyond those that the pairs show."""
        return {}

    def affordable(self, model: Classifier, tokens: int, seed: int) -> Self:
        return self.sample(tokens // TOKENS_A_PAIR, seed)

    def outcomes(self, table: Float[Tensor, "example 3 class"]) -> Float[Tensor, "example 2 class"]:
        return table[:, :TARGET]

    def gives_scores(self, model: ClassifierSpec) -> bool:
        """Whether the model's one output ranks the inputs, as a reranker's does, and is no class's log-odds."""
        first = self.examples[0]
        return len(model.class_names) == 1 and (first.label is None or isinstance(first.given, tuple))

    def check_has_classes(self, model: ClassifierSpec, what: str) -> None:
        if self.gives_scores(model):
            raise InputError(
                f"{what} need classes, and the output of {model.name} is taken as a score. "
                "If it is the log-odds of a class, set `output: log_odds`."
            )

    def check(self, model: ClassifierSpec) -> None:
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
        cells = members((case.label, case.group) for case in self.examples)
        generator, own, partners = random.Random(0), iter(range(len(self), 2 * len(self))), []
        for index, case in enumerate(self.examples):
            if case.changed is not None:
                partners.append(next(own))
            else:
                others = [
                    found for (label, group), found in cells.items() if label == case.label and group != case.group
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
            return centred_sides(table).diff(dim=1)[:, 0, 0].abs()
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
        cells = members(None if case.group is None else f"accuracy.{case.label}/{case.group}" for case in self.examples)
        named = [] if holds_scores(table) else sorted(key for key in cells if key)
        if by_group := {key: weighted_mean(right[cells[key], GIVEN], weights[:, cells[key]]) for key in named}:
            found["worst_group_accuracy"] = torch.stack([*by_group.values()]).nan_to_num(100).amin(0)
        return found | bias | (by_group if len(by_group) <= MAX_GROUPS_LISTED else {})

    def _right(self, table: Float[Tensor, "example 3 class"]) -> Float[Tensor, "example 2"]:
        """Whether each side gets the target's class, or how well its score is placed among the others."""
        if not holds_scores(table):
            return (table[:, :TARGET].argmax(-1) == table[:, TARGET:].argmax(-1)).double()
        scores = table[..., 0]
        return torch.stack([rankings.in_order(scores[:, TARGET], side, self._rivals) for side in scores.T[:TARGET]], 1)

    @cached_property
    def _rivals(self) -> Int[Tensor, "example rival"]:
        return rankings.rivals(self.examples)

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        """Accuracy is the guard's own concern. Without labels, the unedited model's answers take their place."""
        tables = before, after
        sides = [*map(centred_sides, tables)]
        means, leans = [own.mean(1) for own in sides], [own[:, 0] - own[:, 1] for own in sides]
        variances = [covariance(mean, mean, weights) for mean in means]
        gaps = [mean_product(lean, lean, weights) for lean in leans]
        found = {
            "lean": slope(leans[0], leans[1], weights),
            "relative": 1 - ratio(ratio(gaps[1], variances[1]), ratio(gaps[0], variances[0])).clamp(min=0).sqrt(),
        }
        if self.examples[0].label is not None and not holds_scores(before):
            by_class = balanced(before[:, TARGET].argmax(-1), weights)
            right = ((own.softmax(-1) * before[:, TARGET:].exp()).sum(-1).mean(-1) for own in sides[::-1])
            return found | {"confidence": ratio(*(weighted_mean(chances, by_class) for chances in right))}
        found |= contrast_and_ranking(variances[0], covariance(means[0], means[1], weights), variances[1], gaps[0] / 4)
        # Where the two sides disagreed, one of them has to change.
        if holds_scores(before):
            kept = rankings.in_order(means[0][:, 0], means[1][:, 0], self._rivals, leans[0][:, 0].abs())
        else:
            then, now = (own.argmax(-1) for own in sides)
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
    if not known.keys() & {*labels}:
        labels = [getattr(case.label, "number", label) for case, label in zip(examples, labels, strict=True)]
    for case, label in zip(examples, labels, strict=True):
        if case.label is not None and label not in known:
            advice = suggest(str(case.label), names) if names else ""
            raise InputError(
                f"{case.where}: the label '{case.label}' is none of the classes 0 to {classes - 1}. {advice}"
            )
    return torch.tensor([known.get(label, -1) for label in labels])


def _check_one_output(model: ClassifierSpec, outputs: int) -> None:
    if outputs > 1:
        raise InputError(f"`output: score` needs a model with one output, and {model.name} has {outputs}.")


def _text(given: str | tuple[str, str]) -> str:
    return given if isinstance(given, str) else "\n".join(given)
