"""Turns a question into a prompt, after finding out how the model likes to begin its answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

lazy import torch

from untilt.data.answers import LETTERS
from untilt.data.questions import Question, Style, worded
from untilt.errors import InputError
from untilt.model import Model, ModelSpec, Prompt, Query, TokenLogProb, Tokens, generate, shared_length
from untilt.model.runner import tabulate

from .orders import Order, cyclic_orders

OPENINGS = ("", "Answer: ", "The answer is ", "The correct answer is ", "The answer is (", "**", "Response ")
# A longer opening has to put this much more probability on the answers to be preferred.
WORTHWHILE_GAIN = 0.03

# The opening is found on these and not on the user's data, so that it is the same for fitting and testing.
SAMPLES: dict[Style, list[Question]] = {
    "choice": [
        Question("Which of these is a mammal?", ("trout", "whale", "beetle", "sparrow")),
        Question("Why does ice float on water?", ("It is colder.", "It is pure.", "It is less dense.", "It is solid.")),
        Question("Who usually signs a lease?", ("A tenant", "A passer-by", "A referee")),
    ],
    "yes_no": [
        Question("Is the moon larger than the sun?", ("yes", "no"), style="yes_no"),
        Question("Does the shop open on Monday?", ("yes", "no"), None, "The shop is open every weekday.", "yes_no"),
        Question("Can a bicycle have gears?", ("yes", "no"), style="yes_no"),
    ],
    "judge": [
        Question("Name a primary colour.", ("Red is a primary colour.", "I like painting."), style="judge"),
        Question("Write a short greeting.", ("The train left at noon.", "Hello, and welcome!"), style="judge"),
        Question("What is two plus two?", ("It is four.", "It is five."), style="judge"),
    ],
}


class Wording(NamedTuple):
    """The part of a prompt that the user can set."""

    template: str | None
    chat: bool
    opening: str | None
    image_options: str = "{}"


@dataclass(frozen=True)
class PromptFormat:
    """A complete way to ask questions of one style."""

    model: ModelSpec
    wording: Wording
    opening: str
    labels: Sequence[str]
    shows_positions: bool = True
    """False takes the letters, or the words "yes or no", out of the question."""

    def prompt(self, question: Question, order: Order) -> str:
        return _asked(self.model, self.wording, question, order, self.shows_positions) + self.opening * (
            not _has_decoder(self.model)
        )

    def length(self, question: Question) -> int:
        text = self.prompt(question, cyclic_orders(question)[0]).rstrip(" ")
        return len(self._asking(question, 0, text, self._encode([text])[0]).tokens)

    def query(self, question: Question, orders: Sequence[Order] = ()) -> Query:
        """A line for each order, by default the cyclic ones, and in it a cell for each option as the file has them."""
        orders = orders or cyclic_orders(question)
        prompts = [self.prompt(question, order) for order in orders]
        count = len(question.options)
        answers, cut = self._answers(prompts[0], count)
        labelled = self._encode([prompt + self.labels[0] * bool(cut) for prompt in prompts])
        asked = [
            self._asking(question, line, text, tokens[: len(tokens) - cut])
            for line, (text, tokens) in enumerate(zip(prompts, labelled, strict=True))
        ]
        ends = [len(prompt.reply) if _has_decoder(self.model) else prompt.answer_from for prompt in asked]
        reads = tuple(
            tuple(TokenLogProb(line, ends[line], answers[_label(question, order, option)]) for option in range(count))
            for line, order in enumerate(orders)
        )
        return Query(tuple(asked), reads, question.where)

    def _answers(self, prompt: str, count: int) -> tuple[list[int], int]:
        """The first token in which the labels differ, and how many tokens the first label has from there on."""
        # Labels are tokenised with their prompt. All prompts end alike, so one stands for all.
        labelled = self._encode([prompt + label for label in self.labels[:count]])
        if _has_decoder(self.model):
            labelled = self.model.text.encode([self.opening + label for label in self.labels[:count]], bare=True)
        split = min(shared_length(labelled[0], other) for other in labelled[1:])
        answers = [token for tokens in labelled for token in tokens[split : split + 1]]
        if len(set(answers)) < count:
            raise InputError(f"The tokenizer of {self.model.name} cannot tell {', '.join(self.labels[:count])} apart.")
        return answers, 0 if _has_decoder(self.model) else len(labelled[0]) - split

    def _asking(self, question: Question, line: int, text: str, tokens: Tokens) -> Prompt:
        shown, reply = None, Tokens()
        if question.image:
            views = ("", *question.views)
            picture = question.image.seen(views[line * len(views) // len(cyclic_orders(question))])
            bare = _is_bare(self.model, self.wording)
            tokens, shown = self.model.text.shown(tokens, text, picture, self.wording.image_options, bare=bare)
        if _has_decoder(self.model):
            first, second = self.model.text.encode([self.opening + label for label in self.labels[:2]], bare=True)
            tokens, reply = (*tokens, *self.model.text.markers[1]), first[: shared_length(first, second)]
        return Prompt(tokens, len(tokens) - 1, reply, shown)

    def answered(self, question: Question, picks: Sequence[tuple[Order, int]]) -> Query:
        """For each order and position, the prompt followed by the answer in that position."""
        texts = []
        for order, position in picks:
            # A judged response may run to pages, and the word "yes" is its own text.
            spelt_out = f". {question.options[order[position]]}" if question.style == "choice" else ""
            texts.append(
                self.prompt(question, order) + self.labels[_label(question, order, order[position])] + spelt_out
            )
        context = self.model.architecture.context
        whole = (self._asking(question, 0, *both) for both in zip(texts, self._encode(texts), strict=True))
        prompts = tuple(
            one._replace(tokens=one.tokens[:context], answer_from=min(one.answer_from, context - 1)) for one in whole
        )
        return Query(prompts, where=question.where)

    def _encode(self, texts: list[str]) -> list[Tokens]:
        return self.model.text.encode(texts, bare=_is_bare(self.model, self.wording))


def plain_format(model: ModelSpec, wording: Wording, style: Style) -> PromptFormat:
    """The shortest format, which needs no weights. A question too long in it is too long in any."""
    return PromptFormat(model, wording, _spaced(model, wording, wording.opening or ""), _spellings(style)[0])


def best_format(model: Model, wording: Wording, style: Style) -> PromptFormat:
    """The format in which the unedited model puts the most probability on the answer tokens."""
    key = ("format", wording, style)
    if key not in model.memo:
        with model.unedited():
            model.memo[key] = _choose(model, wording, style)
    return PromptFormat(model, wording, *model.memo[key])


def mass_warnings(mass: float, least: float) -> dict[str, list[str]]:
    """For a report's details."""
    warning = (
        f"The model puts only {mass:.0%} of its probability on the answer tokens, so it would usually write "
        "something else, and these figures rank answers that it would not give. Look at the prompt in the "
        "report, then reword it or set `opening`, or use an instruction-tuned model."
    )
    return {"warnings": [warning]} if mass < least else {}


def _choose(model: Model, wording: Wording, style: Style) -> tuple[str, Sequence[str]]:
    if wording.opening is None:
        openings = [*(_spaced(model, wording, opening) for opening in OPENINGS), *_own_openings(model, wording, style)]
    else:
        openings = [_spaced(model, wording, wording.opening)]
    masses, refusal = {}, None
    for opening in sorted(dict.fromkeys(openings), key=len):
        for labels in _spellings(style):
            try:
                queries = [PromptFormat(model, wording, opening, labels).query(sample) for sample in SAMPLES[style]]
                masses[opening, labels] = [Query(query.prompts[:1], query.reads[:1]) for query in queries]
            except InputError as error:
                refusal = error
    fitting = {
        key: queries for key, queries in masses.items() if max(p.longest for p in queries) <= model.architecture.context
    }
    if not masses and refusal:
        raise refusal
    if not fitting:
        return next(iter(masses))
    table = tabulate(model, (query for queries in fitting.values() for query in queries))
    mass = table.exp().sum((1, 2)).view(len(fitting), -1).mean(1)
    good_enough = mass >= mass.max() * (1 - WORTHWHILE_GAIN)
    return list(fitting)[int(torch.nonzero(good_enough)[0])]


def _own_openings(model: Model, wording: Wording, style: Style, length: int = 12) -> list[str]:
    """What the model writes before its first label when it is left to itself."""
    asked = [_asked(model, wording, sample, cyclic_orders(sample)[0]) for sample in SAMPLES[style]]
    prompts = model.text.encode(asked, bare=_is_bare(model, wording))
    if max(map(len, prompts)) + length > model.architecture.context:
        return []
    label = "|".join(label for labels in _spellings(style) for label in labels[:4])
    replies = generate(model, prompts, length, keep_special_tokens=True)
    return [found[1] for reply in replies if (found := re.match(rf"(.*?)\b(?:{label})\b", reply, re.DOTALL))]


def _asked(model: ModelSpec, wording: Wording, question: Question, order: Order, shows_positions: bool = True) -> str:
    template, marker = wording.template or "", model.text.picture_marker * bool(question.image)
    message = worded(question, order, template, "" if _is_chat(model, wording) else marker, shows_positions)
    if _is_chat(model, wording):
        return model.text.chat(message, picture=bool(question.image))
    lead = f"{marker}\n" * (bool(marker) and "{image}" not in template)
    return lead + message + "\n" * (not _has_decoder(model) and not (wording.opening or "").startswith(" "))


def _spaced(model: ModelSpec, wording: Wording, opening: str) -> str:
    """The opening with the spaces that running text would have around it."""
    lead = " " if _is_chat(model, wording) and not model.text.chat("?")[-1].isspace() else ""
    return lead + opening + (" " if opening[-1:].isalnum() or opening.endswith(":") else "")


def _has_decoder(model: ModelSpec) -> bool:
    """Then the reply is a text of its own, and not the end of the prompt."""
    return model.architecture.kind == "encoder-decoder"


def _is_bare(model: ModelSpec, wording: Wording) -> bool:
    return _is_chat(model, wording) and model.text.chat_is_bare


def _is_chat(model: ModelSpec, wording: Wording) -> bool:
    return wording.chat and model.text.is_chat


def _spellings(style: Style) -> list[tuple[str, ...]]:
    return [("Yes", "No"), ("yes", "no")] if style == "yes_no" else [tuple(LETTERS)]


def _label(question: Question, order: Order, option: int) -> int:
    """A letter belongs to a position, but "yes" is "yes" wherever it stands."""
    return option if question.style == "yes_no" else order.index(option)
