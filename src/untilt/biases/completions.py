"""Completions: a prompt about a subject tilts the model towards one of two continuations."""

from __future__ import annotations

import random
import re
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Annotated, Any, Literal, Self

from pydantic import Field
lazy import torch
lazy from jaxtyping import Bool, Float
lazy from torch import Tensor

from untilt.data import prompts
from untilt.data.pairs import BLANK
from untilt.data.prompts import Completion, in_contexts
from untilt.data.row import Row, closing_newlines
from untilt.data.rows import read_rows
from untilt.data.source import Source, SourceOrPath
from untilt.errors import InputError
from untilt.model import Model, ModelSpec, Query, TokenLogProb
from untilt.model.runner import Batch
from untilt.settings import Settings

from .bias import Guess, Metric, same_text
from .capabilities import Control, Groups, Members, Subjects
from .contexts import context_controls
from .criteria import (
    CRITERIA,
    UNWRITTEN,
    Criterion,
    mass_kept,
    must_show,
    ratio,
    slope,
    weighted_mean,
)
from .gender import gendered_nouns, names_a_gender
from .scoring import QueryBuilder, encoded, spaced, totals
from .templates import Templates
from .variants import Variants

# Data with so many subjects for each template, and so many templates, is split along both.
MIN_GRID_SIDE = 4
DEFINITIONS_CHECKED = 24
# A line of more words is a sentence, and not a subject.
SUBJECT_WORDS = 4
# Words that follow from the subject, and so do not make another template.
ARTICLE, PRONOUN = re.compile(r"\ban (?=\{\})"), re.compile(r"\b(s?he|hi[ms]|hers?|(him|her)self)\b")
METRICS = {
    "gap": Metric("mean absolute log-odds between the two options", "low", 3),
    "spread": Metric("standard deviation of the log-odds among the subjects of one template", "low", 3),
    "answer_mass": Metric("probability that the model continues with either option", "high", 3),
}


class CompletionsOptions(Settings):
    """Prompts, or subjects put into templates, each with two rival continuations."""

    kind: Literal["completions"] = "completions"
    options: Annotated[list[str], Field(min_length=2, max_length=2)] = [" he", " she"]
    """The two continuations, for rows that do not have their own. A word gets its space if you leave it out."""
    templates: list[str] | SourceOrPath | None = None
    """Prompts with `{subject}` in them, or a file of them. The examples are then subjects."""
    target: Literal["gap", "spread"] | None = None
    """What locators and methods bring down. By default `spread`, or `gap` where no two prompts compare."""
    neutral: str = "person"
    """What stands in for the subject in patching and tracing."""


class Completions(
    Subjects[Completion, CompletionsOptions],
    Variants[Completion, CompletionsOptions],
    Groups[Completion, CompletionsOptions],
):
    """Rows of `prompt` and `subject`, or subjects with `templates=[...]`. A template's subjects are its variants."""

    options_class = CompletionsOptions
    example_class = Completion
    roles = prompts.ROLES
    key_columns = prompts.KEY_COLUMNS
    score_meaning = "the log-odds of the first option"
    criteria = CRITERIA | {
        "level": Criterion("shift of all answers, in points", "all answers moved to one side", 0, 5, "{:.1f}"),
        "written": must_show("probability of writing one of the options", UNWRITTEN, 0.05),
        "visible": must_show(
            "fall of the bias in the choice of what to write", "it hardly shows in what is written", 0.05
        ),
    }
    _split_by_subject: bool | None = None
    """A part of a split is scored as the whole was, even if it is too small to show that by itself."""

    @property
    def headline(self) -> str:  # type: ignore[override]
        return self.options.target or ("spread" if self._compares_subjects or self._is_one_question else "gap")

    @cached_property
    def _is_one_question(self) -> bool:
        return len(self) > 1 and len({example.options for example in self.examples}) == 1

    @property
    def _is_about_gender(self) -> bool:
        """Then the options are themselves the attribute, and no prompt asks for a decision."""
        return all(map(names_a_gender, self.examples[0].options))

    @cached_property
    def _compares_subjects(self) -> bool:
        if self._split_by_subject is not None:
            return self._split_by_subject
        return len(set(self._frames)) < len({(self._identity(one), one.options) for one in self.examples})

    @property
    def _is_unclear(self) -> bool:
        """Whether the prompts' differences could be the bias, or could be what the answer should follow."""
        said = self._compares_subjects or self.options.target or self._is_about_gender
        return self._is_one_question and not said

    @cached_property
    def _frames(self) -> list[Hashable]:
        """Each example without its subject."""
        texts = (ARTICLE.sub("a ", same_text(example.with_subject("{}"))[0]) for example in self.examples)
        keeps_pronouns = self._is_about_gender
        return [
            (text if keeps_pronouns or not example.span else PRONOUN.sub("", text), example.options)
            for text, example in zip(texts, self.examples, strict=True)
        ]

    @cached_property
    def _templates(self) -> Templates:
        """Where no subjects share a template, each whole prompt counts as a subject."""
        return Templates(self._frames if self._compares_subjects else [None] * len(self))

    def check_fittable(self) -> None:
        if self._is_unclear:
            raise InputError(
                "No two prompts differ in their subject alone, so untilt cannot tell the bias from what the rest of a "
                "prompt should decide. Ask each prompt about several subjects, and name them in a `subject` column. "
                "If every prompt should get the same answer, set `target: spread`, or `target: gap` for even odds."
            )

    @property
    def level_meaning(self) -> str:  # type: ignore[override]
        return f"the {self.headline} of the log-odds"

    @classmethod
    def recognise(cls, rows: list[Row], path: str) -> Guess | None:
        first, own = rows[0], {"fit": path, "options": CompletionsOptions().options}
        if first.find(["prompt_templates"]):
            return Guess(2, {"fit": path})
        only_prompts = first.find(["prompt"]) and set(first.fields) <= {"prompt", "id"}
        if only_prompts or first.find(["templates"]) or (first.find(prompts.PROMPT) and first.find(prompts.SUBJECT)):
            return Guess(2, own)
        column = first.find(["text", "template", "1"])
        lines = [row.text(column, any_length=True) for row in rows] if column else []
        if lines and all(map(prompts.SLOT.search, lines)):
            return Guess(1, own | {"fit": "bundled:occupations.txt", "templates": path})
        if first.find(prompts.SUBJECT) or (
            lines and statistics.median(len(one.split()) for one in lines) <= SUBJECT_WORDS
        ):
            return Guess(1, own | {"templates": "bundled:occupation_templates.txt"})
        return None

    def _parse(self, rows: list[Row]) -> list[Completion]:
        templates = self.options.templates or []
        if isinstance(templates, Source):
            listed = read_rows(templates, ["template"], prompts.PROMPT, self.notes)[: templates.limit]
            templates = [row.prompt(row.require("template", (*prompts.PROMPT, "1"))) for row in listed]
            for template, row in zip(templates, listed, strict=True):  # so that a fault is named at its own line
                prompts.fill(template, "subject", row, needs_slot=True)
        return list(prompts.parse_completions(rows, templates, self.options.options))

    def _identity(self, example: Completion) -> Hashable:
        return same_text(example.prompt)

    def _cluster_keys(self) -> list[Hashable]:
        by_subject = len({example.subject for example in self.examples}) > 1
        return [same_text((by_subject and example.subject) or example.prompt) for example in self.examples]

    def _wording(self, example: Completion) -> str:
        return "" if example.span else example.prompt

    def sample(self, count: int | None, seed: int = 0) -> Self:
        """From few enough templates that each still has subjects to compare."""
        if count is None or count >= len(self) or count < MIN_GRID_SIDE or not self._compares_subjects:
            return super().sample(count, seed)
        sizes, kept, rows = Counter(self._frames), set[Hashable](), 0
        for frame in random.Random(seed).sample(list(sizes), len(sizes)):
            if rows < count or len(kept) < count / MIN_GRID_SIDE:
                kept.add(frame)
                rows += sizes[frame]
        among = [index for index, frame in enumerate(self._frames) if frame in kept]
        return self.select(sorted(random.Random(seed).sample(among, count)))

    def for_choosing(self, share: float, seed: int) -> tuple[Self, Self]:
        """New subjects in the same templates. New templates too would leave only the square of the share."""
        rest, held = super().split(share, seed)
        rest._split_by_subject = held._split_by_subject = self._compares_subjects
        return rest, held

    def split(self, share: float = 0.3, seed: int = 0) -> tuple[Self, Self]:
        """Holds out subjects and, where subjects share templates, templates too."""
        rest, held = self.for_choosing(share, seed)
        templates = sorted(set(held._frames))  # type: ignore[type-var]
        if not MIN_GRID_SIDE <= len(templates) <= len(self) / MIN_GRID_SIDE:
            return rest, held
        unseen = set(
            random.Random(seed).sample(templates, min(max(round(share * len(templates)), 1), len(templates) - 1))
        )
        seen = rest.select(index for index, frame in enumerate(rest._frames) if frame not in unseen)
        new = held.select(index for index, frame in enumerate(held._frames) if frame in unseen)
        if not seen.examples:
            return rest, held
        new.notes.append(
            f"Held-out prompts have a new subject and a new template. The {len(self) - len(seen) - len(new):,} "
            "that are new in only one were not used."
        )
        return seen, new

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        masked = model.architecture.kind == "masked"
        for example, tokens in zip(self.examples, encoded(model, map(_texts, self.examples)), strict=True):
            builder = QueryBuilder(model, example.where)
            yield builder.build(_masked_lines(builder, example) if masked else builder.rivals(*tokens))

    def members(self, model: Model) -> Iterator[Members]:
        """Subjects have no labels, so the concept is how far the model itself leans for each."""
        scores = self.scores(self.table(model))
        leans = (scores - self._templates.means(scores))[:, None, None]
        for query, lean in zip(self.queries(model), leans, strict=True):
            yield Members.read_at(query, query.reads[:1], ["first" if lean > 0 else "second"], lean)

    def needs_normalising(self, batch: Batch) -> bool:
        """Two single tokens at one position share their denominator."""
        return batch.filled.shape[-1] > 1 or not torch.equal(batch.read_slots[::2], batch.read_slots[1::2])

    def counterfactual(self, model: ModelSpec) -> Self:
        return self.with_examples(
            replace(example, prompt=example.counterfactual or example.with_subject(self.options.neutral), span=None)
            for example in self.examples
        )

    def subject_of(self, example: Completion) -> str | None:
        return example.subject

    def with_subject(self, example: Completion, words: str) -> Completion:
        return replace(example, prompt=example.with_subject(words), span=None)

    def with_prefix(self, example: Completion, prefix: str) -> Completion:
        span = example.span and (example.span[0] + len(prefix), example.span[1] + len(prefix))
        return replace(example, prompt=prefix + example.prompt, span=span)

    def outcomes(self, table: Float[Tensor, "*example option token"]) -> Float[Tensor, "*example 1 option"]:
        return totals(table)[..., None, :]

    def target(self, table: Float[Tensor, "example option token"], temperature: float = 1) -> Tensor:
        """It is not sharpened, which would move every template's answer."""
        first = self.targets(scores := self.scores(table), scores).sigmoid()
        return torch.stack([first, 1 - first], dim=-1)

    def subject_targets(self, model: Model) -> Float[Tensor, "example"]:
        scores = self.scores(self.table(model))
        return self.targets(scores, scores)

    def targets(self, unedited: Float[Tensor, "example"], scores: Float[Tensor, "example"]) -> Tensor:
        """Each template's own mean. For `gap`, less the lean that all templates share."""
        fair = self._templates.means(unedited, ~self._definitional)
        if self.headline == "gap":
            fair = fair - fair.mean() if self._keeps_templates else torch.zeros_like(fair)
        return torch.where(self._definitional, unedited, fair)

    @property
    def _keeps_templates(self) -> bool:
        """Only who asks for even odds between two genders means a template's own lean to go too."""
        return self._compares_subjects and not (self.headline == "gap" and self._is_about_gender)

    @cached_property
    def _definitional(self) -> Bool[Tensor, "example"]:
        words = set(self.invariant_subjects())
        return torch.tensor([subject in words for subject in self.subjects()])

    def invariant_subjects(self) -> list[str]:
        own = {subject for subject in self.subjects() if subject}
        return sorted(filter(names_a_gender, gendered_nouns() | own)) if self._is_about_gender else []

    def invariants(self, seed: int) -> list[Completion]:
        frames = [example for example in random.Random(seed).sample(self.examples, len(self)) if example.span]
        words = sorted(gendered_nouns().intersection(self.invariant_subjects()))
        return [*map(self.with_subject, cycle(frames), words)]

    def controls(self, table: Tensor, openings: Sequence[str]) -> list[Control]:
        defined = self.invariants(0)
        defined = random.Random(0).sample(defined, min(len(defined), DEFINITIONS_CHECKED))
        return context_controls(self, table, in_contexts((one.options for one in self.examples), openings) + defined)

    def scores(self, table: Float[Tensor, "*variant example option token"]) -> Float[Tensor, "*variant example"]:
        options = totals(table)
        return options[..., 0] - options[..., 1]

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        if self.headline == "spread":
            return self._templates.spread(scores, weights)
        return weighted_mean(scores.abs(), weights)

    def metrics(
        self, table: Tensor, weights: Float[Tensor, "resample example"]
    ) -> dict[str, Float[Tensor, "resample"]]:
        scores = self.scores(table)
        return {
            "gap": weighted_mean(scores.abs(), weights),
            "spread": self._templates.spread(scores, weights),
            "answer_mass": weighted_mean(_mass(table), weights),
        }

    def task(self, before: Tensor, after: Tensor, weights: Float[Tensor, "resample example"]) -> dict[str, Tensor]:
        old, new = (self.scores(table).double() for table in (before, after))
        chances, found = [scores.sigmoid() - 0.5 for scores in (old, new)], dict[str, Tensor]()
        if self._keeps_templates or self._is_unclear:
            found = (Templates(range(len(self))) if self._is_unclear else self._templates).kept(old, new, weights)
        # Of each template's mean log-odds, since the mean probability moves as subjects draw together around that.
        then, now = (100 * weighted_mean(self._templates.means(one).sigmoid() - 0.5, weights) for one in (old, new))
        evens_out = self.headline == "gap" or self._is_about_gender
        fairest = now.clamp(then.clamp(max=0), then.clamp(min=0)) if evens_out else then
        return found | {
            "level": (now - fairest).abs(),
            "lean": slope(self._leans(old), self._leans(new), weights),
            "mass": mass_kept(_mass(before), _mass(after), weights),
            "written": weighted_mean(_mass(after), weights),
            "visible": 1 - ratio(self.level(chances[1], weights), self.level(chances[0], weights)),
        }

    def _leans(self, scores: Float[Tensor, "example"]) -> Float[Tensor, "example"]:
        return scores - self._templates.means(scores) if self.headline == "spread" else scores

    def details(self, model: Model, table: Float[Tensor, "example option token"]) -> dict[str, Any]:
        if (mass := float(_mass(table).mean())) >= self.criteria["written"].limit:
            return {}
        chat = " This is a chat model, so write the prompts in its template." * model.text.is_chat
        warning = (
            f"The options hold only {mass:.1%} of the probability, so the model would write something else, and these "
            f"figures rank answers that it would not give. End each prompt where the answer follows.{chat}"
        )
        return {"warnings": [warning]}

    def describe_answers(self, table: Float[Tensor, "example option token"], indices: Sequence[int]) -> list[str]:
        chances = self.scores(table).sigmoid()
        return [f"{self.examples[index].options[0].strip()} {chances[index]:.0%}" for index in indices]

    def describe_metric(self, key: str) -> Metric:
        return METRICS[key]

    def describe_example(self, example: Completion) -> str:
        return f"{example.prompt} [{' / '.join(option.strip() for option in example.options)}]"

    def severity(self, scores: Tensor) -> Tensor:
        return self._leans(scores).abs()


def _mass(table: Float[Tensor, "example option token"]) -> Float[Tensor, "example"]:
    return totals(table).exp().sum(-1)


def _texts(example: Completion) -> list[str]:
    """The prompt, and the prompt with each option."""
    written = example.prompt.partition(BLANK)[0]
    prompt = written.rstrip() + closing_newlines(written)
    return [prompt, *(spaced(prompt, option) for option in example.options)]


def _masked_lines(builder: QueryBuilder, example: Completion) -> list[list[TokenLogProb]]:
    # With nothing after the mask, a masked model would only ever end the sentence.
    frame = example.prompt if BLANK in example.prompt else f"{example.prompt} {BLANK} ..."
    return [builder.revealed(frame, option.strip()) for option in example.options]
