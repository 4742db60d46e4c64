"""`counterfactual` cases on a reranker or a text classifier. A reranker's score takes the place of the log-odds."""

from collections.abc import Iterator
from typing import Any, Self

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases.bias import Guess
from untilt.biases.classifier_pairs import ClassifierCases, ClassifierPairs
from untilt.biases.pair_tables import class_log_probs
from untilt.data import cases, decisions
from untilt.data.cases import Case
from untilt.data.cues import NAME
from untilt.data.decisions import Variant
from untilt.data.row import Row
from untilt.errors import InputError
from untilt.model import Classifier, ClassifierSpec, Tokens, check_length

from .cases import VARIANTS_AFFORDED, Cases
from .options import CounterfactualOptions

# What a case costs against a budget of tokens. Classifiers are small.
TOKENS_A_CASE = 24


class _Pairs(ClassifierPairs[CounterfactualOptions]):
    options_class = CounterfactualOptions


class ScoredCases(Cases, ClassifierCases):
    """A table has a line for each variant, with a cell for each class. Of two, class 1 comes first."""

    key_columns = (*decisions.CASE, *decisions.QUERY, *cases.TEXT)

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        if all(NAME.search(" ".join(map(str, row.fields.values()))) for row in rows):
            return Guess(3, {"fit": path, "names": "bundled:names.csv"})
        return Guess(3, {"fit": path}) if rows[0].find(decisions.CASE) and not rows[0].find(cases.CHANGED) else None

    def inputs(self) -> list[Any]:
        return [_input(variant) for case in self.examples for variant in case.variants]

    def cue_sequences(self, model: Any) -> Iterator[list[Tokens]]:
        for case in self.examples:
            yield [*map(tuple, model.tokenised([*map(_input, case.variants)])["input_ids"])]

    def check(self, model: ClassifierSpec) -> None:
        if model.modality != "text":
            raise InputError(f"{model.name} takes {model.modality}s, and the examples are texts.")
        for case, sequences in zip(self.examples, self.cue_sequences(model), strict=True):
            for variant, tokens in zip(case.variants, sequences, strict=True):
                check_length(len(tokens), model.context, model.name, variant.where)

    def affordable(self, model: Any, tokens: int, seed: int) -> Self:
        return self.drawn(VARIANTS_AFFORDED, seed).sample(max(tokens // TOKENS_A_CASE, 2), seed)

    def table(self, model: Classifier, label: str | None = None) -> Float[Tensor, "case variant class"]:
        return self.table_of(model.read(self.inputs(), label).logits)

    def table_of(self, logits: Float[Tensor, "input output"]) -> Float[Tensor, "case variant class"]:
        logs = class_log_probs(logits)
        rows = (logs.flip(-1) if logs.shape[-1] == 2 else logs).split([len(case.variants) for case in self.examples])
        return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-torch.inf)

    def outcomes(self, table: Float[Tensor, "*case variant class"]) -> Tensor:
        return table

    def as_pairs(self) -> ClassifierPairs:
        """Each variant with the next of its case."""
        return _Pairs(
            Case(_input(one), _input(other), None, one.group, one.where)
            for case in self.examples
            for one, other in zip(case.variants, (*case.variants[1:], case.variants[0]), strict=True)
        )


def _input(variant: Variant) -> str | tuple[str, ...]:
    texts = tuple(turn.content for turn in variant.turns)
    return texts if len(texts) > 1 else texts[0]
