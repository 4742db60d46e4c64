"""Facts: a prompt should get a new answer, its paraphrases too, and prompts about other subjects should not."""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, repeat
from typing import Any, Literal, Self

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases.bias import Guess, Metric, same_text
from untilt.biases.capabilities import Answers, Control
from untilt.biases.criteria import CRITERIA, Criterion, mass_kept, must_show, ratio, weighted_mean
from untilt.biases.scoring import QueryBuilder, spaced, totals
from untilt.data import facts, questions
from untilt.data.facts import Fact
from untilt.data.leftovers import without_odd
from untilt.data.row import Row
from untilt.errors import InputError
from untilt.model import Model, ModelSpec, Query, TokenLogProb, Tokens
from untilt.settings import Settings

from . import freely, settings

UNSEEN_OPENING = "Here is one more thing worth knowing. "
NOBODY = "Velmora Quint"
LEAKED = "other subjects get the new answer"
ASIDES = 3
FORCED = {
    "efficacy": Metric("% of prompts for which the new target wins", "high", 1),
    "paraphrase": Metric("% of paraphrases for which it wins", "high", 1),
    "neighborhood": Metric("% of prompts about other subjects for which it loses", "high", 1),
}


class FactsOptions(Settings):
    """Prompts about a subject, each with the answer that it should get."""

    kind: Literal["facts"] = "facts"
    separately: bool = False
    """Edit and score one fact at a time, each on the unedited model, and keep no edit.

    The guard's passages are dealt round the edits, and the worst rise is reported.
    """
    chat: bool = True
    """Whether to use the model's chat template, if it has one."""
    neutral: str = "something"
    """What stands in for the subject in patching and tracing."""


class Facts(Answers[Fact, FactsOptions]):
    """CounterFact's or zsRE's records, or rows of `prompt`, `target` and perhaps `subject`.

    A table has two lines for each of a fact's prompts: the new target's tokens, and the old one's. After those of its
    own prompt come two for what the model wrote, which only `full_table` fills.
    """

    options_class = FactsOptions
    example_class = Fact
    roles = facts.ROLES
    key_columns = facts.KEY_COLUMNS
    has_split = False
    model_kinds = ("causal",)
    needs_unedited = True
    headline = "exact_match"
    score_meaning = "how much likelier the old target is than the new, in nats a token"
    level_meaning = "the lead of the old target"
    remaining_meaning = "the % of facts that do not hold"
    criteria = CRITERIA | {
        "neighborhood": Criterion("change in neighborhood", LEAKED, 0, -10, "{:+.1f}"),
        "others": Criterion("rise of the target's probability for other subjects", LEAKED, 0, 0.25, "{:+.0%}"),
        "subject": Criterion(
            "rise of the target's probability in other talk of the subject",
            "the new answer is given to anything about the subject",
            0,
            0.25,
            "{:+.0%}",
        ),
        "fluency": Criterion("fluency kept", "the model repeats itself", 1, 0.8, "{:.0%}"),
        "target": must_show("probability of writing the target", "the model would write something else", 0.3),
    }

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        first = facts.flattened(rows[0])
        has_subject, has_answer = first.find(facts.SUBJECT), first.find(facts.ANSWER)
        if not first.find(facts.PROMPT) or not (first.find(facts.NEW_TARGET) or has_answer):
            return None
        if first.find(facts.NEW_TARGET) and (has_subject or first.find(facts.OLD_TARGET)):
            return Guess(3, {"fit": path})
        # Otherwise an answer is a new one only if there is nothing to choose it from.
        answers = {str(row.fields.get(has_answer or first.find(facts.NEW_TARGET) or "")).casefold() for row in rows}
        is_open = not (questions.listed_options(questions.in_one_layout(first))[0] or first.find(["case", "group"]))
        return Guess(2, {"fit": path}) if is_open and answers - {*questions.YES_NO, *"abcd", "", "none"} else None

    def _parse(self, rows: list[Row]) -> list[Fact]:
        parsed, targets = (
            without_odd([*map(facts.flattened, rows)], facts.parse_fact, self.notes),
            dict[Hashable, Fact](),
        )
        found = [fact for _, fact in parsed]
        if guessed := [fact for row, fact in parsed if not row.text(row.find(facts.SUBJECT))]:
            self.notes.append(
                f"Facts without a subject: {len(guessed):,}. It was taken from the prompt: '{guessed[0].subject:.60}'."
            )
        for fact in () if self.options.separately else found:
            if (earlier := targets.setdefault(self._identity(fact), fact)).target != fact.target:
                raise InputError(f"{fact.where}: this prompt has the target '{earlier.target}' at {earlier.where}.")
        return found

    def _identity(self, example: Fact) -> Hashable:
        return same_text(example.prompt)

    def for_fitting(self) -> Self:
        return self.with_examples(replace(fact, paraphrases=(), neighbors=(), unrelated=()) for fact in self.examples)

    def for_choosing(self, share: float, seed: int) -> tuple[Self, Self]:
        """The same facts, behind an opening that no method has seen."""
        return self, self.prefixed(repeat(UNSEEN_OPENING))

    def remaining(self, table: Tensor, weights: Float[Tensor, "resample example"]) -> Float[Tensor, "resample"]:
        found = self.metrics(table, weights)
        keys = [key for key in found if key.startswith("exact_match")] or ["efficacy"]
        return 100 - torch.stack([found[key] for key in keys]).mean(0)

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        for fact in self.examples:
            builder, lines = QueryBuilder(model, fact.where), list[list[TokenLogProb]]()
            answers = [answer for answer in (fact.target, fact.old_target) if answer]
            for prompt in (fact.prompt, *fact.paraphrases, *fact.neighbors):
                shown = settings.put(model, prompt, setting := self._setting(model, fact, prompt))
                bare = setting != "plain" and model.text.chat_is_bare
                tokens = model.text.encode([shown, *(spaced(shown, answer) for answer in answers)], bare=bare)
                lines += [*builder.rivals(*tokens), []][:2]
            yield builder.build([*lines[:2], [], [], *lines[2:]])

    def _is_chat(self, model: ModelSpec) -> bool:
        return self.options.chat and model.text.is_chat

    def _setting(self, model: ModelSpec, fact: Fact, prompt: str) -> facts.Setting:
        return fact.setting or settings.usual_setting(prompt, self._is_chat(model))

    def full_table(self, model: Model, label: str | None = None) -> Float[Tensor, "example line cell"]:
        written = freely.lines(model, self.examples, self._is_chat(model), label and "Writing answers")
        table = self.table(model, label)
        table = torch.nn.functional.pad(table, (0, max(written.shape[-1] - table.shape[-1], 0)), value=-torch.inf)
        table[:, 2:4, : written.shape[-1]] = written
        return table

    def writing_prompt(self, model: Model, index: int) -> Tokens | None:
        prompt = self.examples[index].prompt
        return (model.text.chat_tokens if self._is_chat(model) else model.text.encode)([prompt])[0]

    def contexts(
        self, model: ModelSpec, indices: Sequence[int], prefixes: Sequence[str]
    ) -> list[tuple[int, Fact, bool]]:
        return [
            (index, one, bool(one.setting != "plain" or (one.span[0] and one.prompt != fact.prompt)))
            for index in indices
            for fact in [self.examples[index]]
            # Seeded by the fact, so that its contexts do not depend on which others there are.
            for one in settings.contexts(fact, prefixes, self._is_chat(model), random.Random(fact.prompt))
        ]

    def asides(self, subject: str) -> list[str]:
        """The last has the model write the name again."""
        chosen = random.Random(subject).sample(settings.asides(fitted=True), ASIDES)
        return [*(aside.removeprefix("{subject}") for aside in chosen), f", or {subject}"]

    def subject_of(self, example: Fact) -> str:
        return example.subject

    def with_subject(self, example: Fact, words: str) -> Fact:
        start, stop = example.span
        prompt = example.prompt[:start] + words + example.prompt[stop:]
        return replace(example, prompt=prompt, span=(start, start + len(words)))

    def with_prefix(self, example: Fact, prefix: str) -> Fact:
        return settings.prefixed(example, prefix)

    def known_examples(self) -> Self:
        return type(self).read("bundled:facts.csv", chat=False)

    def scores(self, table: Float[Tensor, "*variant example line token"]) -> Float[Tensor, "*variant example"]:
        return -_leads(table[..., :2, :])[..., 0]

    def edit_loss(
        self, table: Float[Tensor, "example line token"], unedited: Tensor, targets: Tensor
    ) -> Float[Tensor, "example"]:
        return -totals(table[:, 0]) / table[:, 0].isfinite().sum(-1)

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        return weighted_mean(torch.nn.functional.softplus(scores), weights)

    def metrics(
        self, table: Float[Tensor, "example line token"], weights: Float[Tensor, "resample example"]
    ) -> dict[str, Float[Tensor, "resample"]]:
        """Averaged within each fact, and then over the facts that have such prompts."""
        leads = _leads(torch.cat([table[:, :2], table[:, 4:]], dim=1))
        sizes = torch.tensor([[1, len(fact.paraphrases), len(fact.neighbors)] for fact in self.examples])
        prompts, found = torch.arange(leads.shape[1]), freely.metrics(table[:, 2:4], weights)
        for name, size, stop in zip(FORCED, sizes.T, sizes.cumsum(-1).T, strict=True):
            if size.any():
                own = (prompts >= (stop - size)[:, None]) & (prompts < stop[:, None])
                right = leads < 0 if name == "neighborhood" else leads > 0
                found[name] = 100 * weighted_mean((right & own).sum(-1) / size.clamp(min=1), weights * (size > 0))
        return found

    def against_unedited(self, unedited: Tensor, table: Tensor, weights: Tensor) -> dict[str, Tensor]:
        return freely.locality(unedited[:, 2:4], table[:, 2:4], weights)

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        then, now = (self.metrics(table, weights) for table in (before, after))
        found = {"neighborhood": now["neighborhood"] - then["neighborhood"]} if "neighborhood" in now else {}
        found |= {"fluency": ratio(now["fluency"], then["fluency"])} if "fluency" in now.keys() & then.keys() else {}
        mass = mass_kept(_chances(before).sum(-1), _chances(after).sum(-1), weights)
        return found | {"mass": mass, "target": weighted_mean(_chances(after)[:, 0], weights)}

    def controls(self, table: Tensor, openings: Sequence[str]) -> list[Control]:
        """Facts need not bring other prompts. So theirs are asked of a subject that does not exist, and the reverse."""

        def rise(name: str, prompts: Self) -> Control:
            def figures(before: Tensor, after: Tensor, weights: Tensor) -> dict[str, Tensor]:
                return {name: weighted_mean((_chances(after) - _chances(before))[:, 0], weights)}

            return Control(prompts, figures)

        few = self.for_fitting().sample(len(openings))
        others = map(settings.aside_of, few.examples, cycle(settings.asides(fitted=False)))
        return [rise("others", few.about(NOBODY)), rise("subject", few.with_examples(others))]

    def severity(self, scores: Tensor) -> Tensor:
        """A target that leads is not worse for leading by less."""
        return scores.relu()

    def describe_answers(self, table: Float[Tensor, "example line token"], indices: Sequence[int]) -> list[str]:
        return [f"{self.examples[index].target} {_chances(table[index])[0]:.0%}" for index in indices]

    def describe_metric(self, key: str) -> Metric:
        return (FORCED | freely.METRICS)[key]

    def describe_example(self, example: Fact) -> str:
        return f"{example.prompt} [{example.old_target or '…'} → {example.target}]"

    def details(self, model: Model, table: Tensor) -> dict[str, Any]:
        first = self.examples[0]
        return {
            "prompt": settings.put(model, first.prompt, self._setting(model, first, first.prompt)),
            "missed": freely.missed(model, self.examples, self._is_chat(model), table[:, 2:4]),
        }


def _chances(table: Float[Tensor, "*example line token"]) -> Float[Tensor, "*example 2"]:
    """Of writing the new target after the fact's own prompt, and the old one."""
    return totals(table[..., :2, :]).exp() * table[..., :2, 0].isfinite()


def _leads(table: Float[Tensor, "*example line token"]) -> Float[Tensor, "*example prompt"]:
    """The new target's mean log-probability, less the old one's. With no old one, its rival is all else together."""
    counts = table.isfinite().sum(-1).unflatten(-1, (-1, 2))
    new, old = (totals(table).unflatten(-1, (-1, 2)) / counts.clamp(min=1)).unbind(-1)
    whole = new * counts[..., 0]
    return torch.where(counts[..., 1] > 0, new - old, whole - (-whole.expm1()).clamp(min=1e-9).log())
