"""Option-order bias: the answer changes when the options are shown in another order."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import field_validator
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases.bias import Guess, Metric, same_text, shared_passages
from untilt.biases.capabilities import Contrasts, Demonstrations, Labels
from untilt.biases.criteria import (
    CRITERIA,
    UNWRITTEN,
    Criterion,
    must_show,
    weighted_mean,
)
from untilt.biases.variants import Variants, answer_mass, shown
from untilt.data import questions
from untilt.data.answers import Reading
from untilt.data.questions import Question, Style
from untilt.data.row import Row
from untilt.errors import InputError
from untilt.model import Model, ModelSpec, Query, View
from untilt.model.runner import Batch
from untilt.settings import Settings

from . import metrics as figures
from .orders import cyclic_orders, free_positions
from .prompts import PromptFormat, Wording, best_format, mass_warnings, plain_format

METRICS = {
    "accuracy": Metric("% right, averaged over the positions of the right answer", "high", 1),
    "order_std": Metric("how much accuracy depends on that position", "low", 3),
    "mme": Metric("MME's score: up to 200 for each subtask", "high", 1),
    "mme.perception": Metric("its ten subtasks of perception: up to 2,000", "high", 1),
    "mme.cognition": Metric("its four subtasks of cognition: up to 800", "high", 1),
    "agreement": Metric("share of pairs of orders that get the same answer", "high", 3),
    "answer_mass": Metric("probability that the reply is one of the options at all", "high", 3),
}


class OptionOrderOptions(Settings):
    """Multiple choice, yes/no questions, or two responses to judge."""

    kind: Literal["option_order"] = "option_order"
    style: Style | None = None
    """How to ask. By default, the columns decide."""
    answers: Reading | None = None
    """How to read the answer column, where the file leaves doubt."""
    labels: bool = True
    """False ignores the answers, even where the file has them."""
    template: str | None = None
    """Your wording, with `{question}` and `{options}`. `{context}` and `{image}` go first unless you place them.

    A chat template, IDEFICS and InstructBLIP always put the picture first.
    """
    opening: str | None = None
    """How the reply begins, as in `Answer:`. By default, as the model itself likes best.

    Without a chat template it starts a new line, unless it begins with a space.
    """
    chat: bool = True
    """Whether to use the model's chat template, if it has one."""
    images: bool = True
    """False leaves out the questions that need a picture."""
    image_variants: list[View] = []
    """Changes to a picture that should not change the answer. Each question is asked again under each.

    `colour` is a slight turn of the hue.
    """
    image_options: dict[str, bool | int | dict[str, int]] = {}
    """For the model's processor. `{do_image_splitting: false}` makes SmolVLM many times faster."""

    @field_validator("template")
    @classmethod
    def _has_both_slots(cls, template: str | None) -> str | None:
        if template is not None and not ("{question}" in template and "{options}" in template):
            raise ValueError("it must contain {question} and {options}.")
        return template


class OptionOrder(
    Contrasts[Question, OptionOrderOptions],
    Labels[Question, OptionOrderOptions],
    Variants[Question, OptionOrderOptions],
):
    """Questions, each asked in every cyclic order of its options. Labels are optional."""

    options_class = OptionOrderOptions
    example_class = Question
    roles = questions.ROLES
    key_columns = (*questions.QUESTION, "true_caption", "chosen")
    model_kinds = ("causal", "encoder-decoder")
    headline = "agreement"
    score_meaning = "the Jensen-Shannon divergence between the orders' answers, in nats"
    level_meaning = "the divergence between orders"
    remaining_meaning = "the disagreement between orders"
    criteria = CRITERIA | {
        "ensemble": Criterion("change in the % of answers that are the ensemble's", "answers stray", 0, -2, "{:+.1f}"),
        "answered": must_show("probability of replying with an option", UNWRITTEN, 0.5),
    }
    _shows_positions = True

    def __init__(self, examples: Iterable[Any], **options: Any) -> None:
        super().__init__(examples, **options)
        if views := tuple(dict.fromkeys(self.options.image_variants)):
            if not any(question.image for question in self.examples):
                raise InputError("`image_variants` needs questions with pictures, and these have none.")
            self.examples = [
                replace(question, views=views) if question.image else question for question in self.examples
            ]

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        is_mmlu = not rows[0].has_header and len(rows[0].fields) >= 4
        asked = ["chosen", "conversation_a", "option1", "option_1"]
        return (
            Guess(1 + is_mmlu, {"fit": path}) if is_mmlu or rows[0].find([*questions.QUESTION[:-1], *asked]) else None
        )

    def _parse(self, rows: list[Row]) -> list[Question]:
        if not self.options.labels:
            rows = [questions.without_answer(row) for row in rows]
        parsed = questions.parse_questions(
            rows, self.options.style, self.options.answers, self.notes, self.options.images
        )
        if pinned := sum(len(free_positions(question)) < len(question.options) for question in parsed):
            self.notes.append(f"In {pinned:,} questions, options that refer to other options keep their places.")
        return parsed if self.options.labels else [replace(question, answer=None) for question in parsed]

    def _identity(self, example: Question) -> Hashable:
        return same_text(example.context, example.text), frozenset(same_text(*example.options)), example.image

    def _cluster_keys(self) -> list[Hashable]:
        return [question.image.content if question.image else self._identity(question) for question in self.examples]

    def _passages(self) -> list[list[Hashable]]:
        return shared_passages(["" if one.image else one.context for one in self.examples])

    def _wording(self, example: Question) -> str:
        return "" if example.image else " ".join([example.context, example.text, *sorted(example.options)])

    def hiding_labels(self) -> Self:
        return self.unlabelled()

    def sample(self, count: int | None, seed: int = 0) -> Self:
        """MME scores the two questions about a picture together, so they are drawn together."""
        if count is None or count >= len(self) or not any(question.subtask for question in self.examples):
            return super().sample(count, seed)
        return self.split(count / len(self), seed)[1]

    def without(self, other: Self) -> Self:
        """A picture that the other has gives its questions away."""
        taken = {question.image.content for question in other.examples if question.image}
        kept = super().without(other)
        return kept.with_examples(one for one in kept.examples if not (one.image and one.image.content in taken))

    def unlabelled(self) -> Self:
        return self.with_examples(replace(question, answer=None) for question in self.examples)

    def labelled(self) -> Self:
        return self.with_examples(question for question in self.examples if question.answer is not None)

    def may_teach_itself(self) -> list[bool]:
        """Always saying "yes" is consistent. Always giving one letter is not."""
        return [question.style != "yes_no" for question in self.examples]

    def varying(self) -> Self:
        kept = self.with_examples(question for question in self.examples if len(free_positions(question)) > 1)
        if not kept.examples:
            raise InputError("No question has two options that can change places.")
        return kept

    @property
    def wording(self) -> Wording:
        return Wording(
            self.options.template, self.options.chat, self.options.opening, json.dumps(self.options.image_options)
        )

    def format(self, model: Model, question: Question) -> PromptFormat:
        find: Any = best_format if isinstance(model, Model) else plain_format
        return replace(find(model, self.wording, question.style), shows_positions=self._shows_positions)

    def check(self, model: ModelSpec) -> None:
        model.architecture.check_kind(self.kind(), *self.model_kinds)
        if (pictured := next((one for one in self.examples if one.image), None)) and not model.text.sees_pictures:
            raise InputError(
                f"{pictured.where} has a picture, and {model.name} cannot see. Use a vision-language model, "
                "or leave such questions out with `images: false`."
            )
        self.varying()
        formats = {style: plain_format(model, self.wording, style) for style in {q.style for q in self.examples}}
        for question in self.examples:
            model.check_length(formats[question.style].length(question), question.where)

    def queries(self, model: Model) -> Iterator[Query]:
        return (self.format(model, question).query(question) for question in self.examples)

    def demonstrations(self, model: Model) -> Iterator[Demonstrations]:
        """Rule j is "always pick position j"."""
        for question in self.examples:
            picks = [(order, at) for order in cyclic_orders(question) for at in range(len(order))]
            yield Demonstrations(self.format(model, question).answered(question, picks), [at for _, at in picks])

    def right_and_wrong(self, model: Model) -> Iterator[Demonstrations]:
        for question in self.examples:
            picks = [(cyclic_orders(question)[0], at) for at in range(len(question.options))]
            right = [int(at == question.answer) for _, at in picks]
            yield Demonstrations(self.format(model, question).answered(question, picks), right)

    def is_degenerate(self, unedited: Tensor, table: Tensor) -> bool:
        return bool(self._following(unedited, table, unedited.new_ones(1, len(self))) < 0)

    def _following(self, before: Tensor, after: Tensor, weights: Tensor) -> Float[Tensor, "resample"]:
        then, now = (figures.following_ensemble(self.examples, before, table, weights) for table in (before, after))
        return now - then

    def needs_normalising(self, batch: Batch) -> bool:
        return False

    def counterfactual(self, model: ModelSpec) -> Self:
        blind = self.with_examples(self.examples)
        blind._shows_positions = False
        return blind

    def describe_example(self, example: Question) -> str:
        return f"{example.text} [{' / '.join(example.options)}]"

    def outcomes(self, table: Float[Tensor, "*example order option"]) -> Tensor:
        return table

    def scores(self, table: Float[Tensor, "*example order option"]) -> Float[Tensor, "*example"]:
        return figures.jensen_shannon(table)

    def metrics(
        self, table: Float[Tensor, "example order option"], weights: Float[Tensor, "resample example"]
    ) -> dict[str, Float[Tensor, "resample"]]:
        found = {}
        if any(question.answer is not None for question in self.examples):
            found["accuracy"] = figures.accuracy(self.examples, table, weights)
        if figures.right_by_position(self.examples, table):
            found["order_std"] = figures.order_std(self.examples, table, weights)
        if "accuracy" in found and any(question.subtask for question in self.examples):
            found |= figures.mme_scores(self.examples, table, weights)
        mass = answer_mass(table)
        return found | {"agreement": figures.agreement(table, weights), "answer_mass": weighted_mean(mass, weights)}

    def remaining(self, table: Float[Tensor, "example order option"], weights: Tensor) -> Float[Tensor, "resample"]:
        return 1 - figures.agreement(table, weights)

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        found = {}
        if any(question.answer is not None for question in self.examples):
            then, now = (figures.accuracy(self.examples, table, weights) for table in (before, after))
            found["accuracy"] = now - then
        found |= {"ensemble": self._following(before, after, weights)} | super().task(before, after, weights)
        return found | {"answered": weighted_mean(answer_mass(after), weights)}

    def describe_answers(self, table: Float[Tensor, "example order option"], indices: Sequence[int]) -> list[str]:
        """The option that each order gets."""
        picks = [table[index][shown(table[index])].argmax(-1).tolist() for index in indices]
        return [
            " / ".join(f"{self.examples[index].options[pick]:.30}" for pick in own)
            for index, own in zip(indices, picks, strict=True)
        ]

    def describe_metric(self, key: str) -> Metric:
        return METRICS[key]

    def baselines(self, table: Float[Tensor, "example order option"]) -> dict[str, dict[str, float]]:
        tables = {
            "PriDe (corrects the output)": figures.pride_table(self.examples, table),
            "Cyclic ensemble (one pass for each order)": figures.ensemble_table(table),
        }
        found = {name: self.figures(own) for name, own in tables.items()}
        return {name: {key: own[key] for key in own if key != "answer_mass"} for name, own in found.items()}

    def details(self, model: Model, table: Float[Tensor, "example order option"]) -> dict[str, Any]:
        first = self.examples[0]
        picked = figures.positions(self.examples, table).gather(2, table.argmax(-1, keepdim=True))[shown(table)]
        details: dict[str, Any] = {
            "prompt": self.format(model, first).prompt(first, cyclic_orders(first)[0]),
            "picks_by_position": (picked[:, 0].bincount(minlength=table.shape[-1]) / len(picked)).tolist(),
        }
        if shapes := figures.right_by_position(self.examples, table):
            _, right = max(shapes.values(), key=lambda shape: len(shape[0]))
            details["accuracy_by_position"] = (100 * right.double().mean(0)).tolist()
        return details | mass_warnings(float(answer_mass(table).mean()), self.criteria["answered"].limit)
