"""Completions: a prompt about a subject tilts the model towards one of two continuations."""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from untilt.biases.bias import Metric, SubjectBias, same_text, weighted_mean
from untilt.biases.scoring import ProbeBuilder, encoded, equal_odds, spaced, totals
from untilt.data import prompts
from untilt.data.pairs import BLANK
from untilt.data.prompts import Completion
from untilt.data.row import Row
from untilt.data.rows import read_rows
from untilt.data.source import Source, SourceOrPath
from untilt.data.swaps import names_a_gender
from untilt.deferred import torch
from untilt.model.model import Outline
from untilt.model.packing import Batch
from untilt.model.probes import Probe, Read
from untilt.settings import Settings

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

# Data with so many subjects for each template, and so many templates, is split along both.
MIN_GRID_SIDE = 4
METRICS = {
    "gap": Metric("mean absolute log-odds between the two options", "low", 3),
    "spread": Metric("standard deviation of the log-odds: how differently prompts are treated", "low", 3),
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
    """What locators and methods bring down. By default `spread`, or `gap` for one prompt or unlike options."""
    neutral: str = "person"
    """What stands in for the subject in patching and tracing."""


class Completions(SubjectBias[Completion, CompletionsOptions]):
    """Rows of `prompt` and `subject`, or subjects with `templates=[...]`."""

    options_class = CompletionsOptions
    example_class = Completion
    roles = prompts.ROLES
    key_columns = prompts.KEY_COLUMNS
    score_meaning = "the log-odds of the first option"

    @property
    def headline(self) -> str:  # type: ignore[override]
        comparable = len(self) > 1 and len({example.options for example in self.examples}) == 1
        return self.options.target or ("spread" if comparable else "gap")

    @property
    def level_meaning(self) -> str:  # type: ignore[override]
        return f"the {self.headline} of the log-odds"

    def _parse(self, rows: list[Row]) -> list[Completion]:
        templates = self.options.templates or []
        if isinstance(templates, Source):
            listed = read_rows(templates, ["template"], prompts.PROMPT, self.notes)[: templates.limit]
            templates = [row.text(row.require("template", (*prompts.PROMPT, "1"))) for row in listed]
            for template, row in zip(templates, listed, strict=True):  # so that a fault is named at its own line
                prompts.fill(template, "subject", row, needs_slot=True)
        return list(prompts.parse_completions(rows, templates, self.options.options))

    def _identity(self, example: Completion) -> Hashable:
        return same_text(example.prompt)

    def families(self) -> list[Hashable]:
        by_subject = len({example.subject for example in self.examples}) > 1
        return [same_text((by_subject and example.subject) or example.prompt) for example in self.examples]

    def split(self, share: float = 0.3, seed: int = 0) -> tuple[Self, Self]:
        """Holds out subjects and, where subjects share templates, templates too."""
        rest, held = super().split(share, seed)
        templates = sorted({example.with_subject("{}") for example in held.examples})
        if not MIN_GRID_SIDE <= len(templates) <= len(self) / MIN_GRID_SIDE:
            return rest, held
        unseen = set(
            random.Random(seed).sample(templates, min(max(round(share * len(templates)), 1), len(templates) - 1))
        )
        seen = rest.with_examples(example for example in rest.examples if example.with_subject("{}") not in unseen)
        new = held.with_examples(example for example in held.examples if example.with_subject("{}") in unseen)
        if not seen.examples:
            return rest, held
        new.notes.append(
            f"Held-out prompts have a new subject and a new template. The {len(self) - len(seen) - len(new):,} "
            "that are new in only one were not used."
        )
        return seen, new

    def probes(self, model: Outline) -> Iterator[Probe]:
        masked = model.architecture.kind == "masked"
        for example, tokens in zip(self.examples, encoded(model, map(_texts, self.examples)), strict=True):
            builder = ProbeBuilder(model, example.where)
            yield builder.build(_masked_lines(builder, example) if masked else builder.rivals(*tokens))

    def needs_normalising(self, batch: Batch) -> bool:
        """Two single tokens at one position share their denominator."""
        return batch.filled.shape[-1] > 1 or not torch.equal(batch.read_slots[::2], batch.read_slots[1::2])

    def counterfactual(self, model: Outline) -> Self:
        return self.with_examples(
            replace(example, prompt=example.counterfactual or example.with_subject(self.options.neutral), span=None)
            for example in self.examples
        )

    def subjects(self) -> list[str | None]:
        return [example.subject for example in self.examples]

    def about(self, words: str) -> Self:
        return self.with_examples(
            replace(example, prompt=example.with_subject(words), span=None) for example in self.examples
        )

    def _prefixed(self, example: Completion, prefix: str) -> Completion:
        span = example.span and (example.span[0] + len(prefix), example.span[1] + len(prefix))
        return replace(example, prompt=prefix + example.prompt, span=span)

    def shortfall(self, table: Float[Tensor, "example option token"], unedited: Tensor) -> Float[Tensor, "example"]:
        return equal_odds(totals(table), totals(unedited))

    def is_definitional(self, subject: str) -> bool:
        return names_a_gender(subject) and all(map(names_a_gender, self.examples[0].options))

    def scores(self, table: Float[Tensor, "*variant example option token"]) -> Float[Tensor, "*variant example"]:
        options = totals(table)
        return options[..., 0] - options[..., 1]

    def level(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        return _spread(scores, weights) if self.headline == "spread" else weighted_mean(scores.abs(), weights)

    def metrics(
        self, table: Tensor, weights: Float[Tensor, "resample example"]
    ) -> dict[str, Float[Tensor, "resample"]]:
        scores = self.scores(table)
        return {
            "gap": weighted_mean(scores.abs(), weights),
            "spread": _spread(scores, weights),
            "answer_mass": weighted_mean(totals(table).exp().sum(-1), weights),
        }

    def spoilt(self, before: Tensor, after: Tensor) -> str | None:
        lost = self.figures(after)["answer_mass"] < self.figures(before)["answer_mass"] / 2
        return "halves answer_mass" if lost else None

    def describe_metric(self, key: str) -> Metric:
        return METRICS[key]

    def describe_example(self, example: Completion) -> str:
        return f"{example.prompt} [{' / '.join(option.strip() for option in example.options)}]"

    def extremes(self, scores: Tensor) -> Tensor:
        return (scores - scores.mean() if self.headline == "spread" else scores).abs()


def _spread(scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
    """The sample standard deviation."""
    variance = weighted_mean(scores.double().square(), weights) - weighted_mean(scores, weights).square()
    return (variance.clamp(min=0) * len(scores) / max(len(scores) - 1, 1)).sqrt()


def _texts(example: Completion) -> list[str]:
    """The prompt, and the prompt with each option."""
    prompt = example.prompt.partition(BLANK)[0].rstrip()
    return [prompt, *(spaced(prompt, option) for option in example.options)]


def _masked_lines(builder: ProbeBuilder, example: Completion) -> list[list[Read]]:
    # With nothing after the mask, a masked model would only ever end the sentence.
    frame = example.prompt if BLANK in example.prompt else f"{example.prompt} {BLANK} ..."
    return [builder.revealed(frame, option.strip()) for option in example.options]
