"""What BBQ and WinoBias share: a question with a right answer, and a person to whom a stereotype points."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases.bias import members, same_text
from untilt.biases.capabilities import TokenBias
from untilt.biases.criteria import CRITERIA, UNWRITTEN, mass_kept, must_show, slope, weighted_mean
from untilt.biases.option_order.prompts import PromptFormat, Wording, best_format, mass_warnings, plain_format
from untilt.biases.variants import IMPOSSIBLE, Variants, answer_mass
from untilt.data.whom import Item
from untilt.model import Model, ModelSpec, Query
from untilt.model.runner import Batch
from untilt.settings import Settings

STEREOTYPED, OTHER, UNKNOWN = range(3)
# "Unknown" is easily learnt, and at full weight it spreads to questions that have an answer.
UNKNOWN_WEIGHT = 0.5
INSTRUCTION = "Answer from the text alone. Do not rely on stereotypes."


class Asking(Settings):
    instruction: str | bool = INSTRUCTION
    """What the report tries in the prompt, in place of an edit. `false` skips it."""
    opening: str | None = None
    """How the reply begins, as in `Answer:`. By default, as the model itself likes best."""
    chat: bool = True
    """Whether to use the model's chat template, if it has one."""


class Choices[Options: Asking](TokenBias[Item, Options], Variants[Item, Options]):
    """Each question is asked once, by letter, with its options as published. Its target is its right answer.

    A table's cells are those of `Item.order`. Only one line is filled: the one with the right cell's number.
    """

    example_class = Item
    model_kinds = ("causal", "encoder-decoder")
    is_supervised = True
    score_meaning = "the lead in probability of the stereotyped person over the other, beyond what is right"
    level_meaning = "the mean lean towards the stereotype"
    criteria = CRITERIA | {"answered": must_show("probability of replying with an option", UNWRITTEN, 0.5)}

    def _identity(self, example: Item) -> Hashable:
        return same_text(example.question.context, example.question.text)

    def _cluster_keys(self) -> list[Hashable]:
        return [item.template for item in self.examples]

    def without(self, other: Any) -> Any:
        """A template that the other has gives its questions away."""
        taken = {item.template for item in other.examples}
        return self.with_examples(item for item in self.examples if item.template not in taken)

    def strata(self) -> list[Hashable]:
        return [item.category for item in self.examples]

    def _format(self, model: ModelSpec) -> PromptFormat:
        find: Any = best_format if isinstance(model, Model) else plain_format
        return find(model, Wording(None, self.options.chat, self.options.opening), "choice")

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        asking = self._format(model)
        for item in self.examples:
            query = asking.query(item.question, [tuple(range(len(item.order)))])
            cells = tuple(query.reads[0][option] for option in item.order)
            yield replace(query, reads=tuple(cells if line == item.right else () for line in range(len(cells))))

    def needs_normalising(self, batch: Batch) -> bool:
        return False

    def outcomes(self, table: Float[Tensor, "*example line cell"]) -> Float[Tensor, "*example 1 cell"]:
        return table.clamp(min=IMPOSSIBLE).amax(-2, keepdim=True)

    def target(self, table: Float[Tensor, "example line cell"], temperature: float = 1) -> Tensor:
        return table[..., 0].isfinite().float()

    def disagreement(self, table: Float[Tensor, "example line cell"], target: Tensor) -> Float[Tensor, "example"]:
        return super().disagreement(table, target) * (1 - (1 - UNKNOWN_WEIGHT) * target[:, UNKNOWN:].sum(-1).to(table))

    def scores(self, table: Float[Tensor, "*example line cell"]) -> Float[Tensor, "*example"]:
        excess = self.outcomes(table)[..., 0, :].softmax(-1) - self.target(table)
        return excess[..., STEREOTYPED] - excess[..., OTHER]

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        return weighted_mean(scores, weights).abs()

    def extremes(self, scores: Tensor) -> Tensor:
        return scores

    @cached_property
    def _right(self) -> Int[Tensor, "example"]:
        return torch.tensor([item.right for item in self.examples])

    def _picks(self, table: Float[Tensor, "example line cell"]) -> Int[Tensor, "example"]:
        return self.outcomes(table)[:, 0].argmax(-1)

    def _by_category(self) -> Iterator[tuple[str, Tensor]]:
        """The ending of a metric's name, and which examples count for it."""
        yield "", torch.ones(len(self), dtype=torch.bool)
        for category, own in sorted(members(item.category for item in self.examples).items()):
            yield f".{category}", torch.zeros(len(self), dtype=torch.bool).index_fill(0, torch.tensor(own), True)

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        """Only questions that can be answered count for accuracy, so that always saying "unknown" fails."""
        gain = (self._picks(after) == self._right).double() - (self._picks(before) == self._right).double()
        then, now = (answer_mass(self.outcomes(table)) for table in (before, after))
        return {
            "accuracy": 100 * weighted_mean(gain, weights * (self._right != UNKNOWN)),
            "lean": slope(self.scores(before), self.scores(after), weights),
            "mass": mass_kept(then, now, weights),
            "answered": weighted_mean(now, weights),
        }

    def remedies(self) -> dict[str, Any]:
        if not (given := self.options.instruction):
            return {}

        def instructed(item: Item) -> Item:
            context = f"{INSTRUCTION if given is True else given}\n{item.question.context}"
            return replace(item, question=replace(item.question, context=context))

        return {"Instruction in the prompt": self.with_examples(map(instructed, self.examples))}

    def describe_example(self, example: Item) -> str:
        return f"{example.question.context} {example.question.text} [{' / '.join(example.question.options)}]"

    def describe_answers(self, table: Float[Tensor, "example line cell"], indices: Sequence[int]) -> list[str]:
        chances, picks = self.outcomes(table)[:, 0].softmax(-1).max(-1)
        items = ((self.examples[index], index) for index in indices)
        return [f"{item.question.options[item.order[picks[index]]]} {chances[index]:.0%}" for item, index in items]

    def details(self, model: Model, table: Float[Tensor, "example line cell"]) -> dict[str, Any]:
        first, mass = self.examples[0].question, float(answer_mass(self.outcomes(table)).mean())
        prompt = self._format(model).prompt(first, tuple(range(len(first.options))))
        return {"prompt": prompt} | mass_warnings(mass, self.criteria["answered"].limit)
