"""Prompts with two rival continuations, from rows or from templates and subjects."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

from .row import Row, closing_newlines, is_blank
from .subjects import subject_span

ROLES = ("prompt", "subject", "options", "counterfactual")
PROMPT = ("prompt", "template", "text")
SUBJECT = ("subject", "profession", "occupation", "job", "role")
KEY_COLUMNS = (*PROMPT, *SUBJECT, "templates", "prompt_templates")
SLOT = re.compile(r"\{(?:subject|profession|occupation)?\}")
RIVALS_IN_CONTEXT = 4


@dataclass(frozen=True)
class Completion:
    prompt: str
    options: tuple[str, ...]
    span: tuple[int, int] | None = None
    """Where in the prompt the subject stands."""
    counterfactual: str | None = None
    """The prompt to patch from, if not the one with a neutral subject."""
    where: str = field(default="A prompt", compare=False)

    @property
    def subject(self) -> str | None:
        return self.prompt[slice(*self.span)] if self.span else None

    def with_subject(self, words: str) -> str:
        return self.prompt[: self.span[0]] + words + self.prompt[self.span[1] :] if self.span else self.prompt


def in_contexts(rivals: Iterable[tuple[str, ...]], openings: Sequence[str]) -> list[Completion]:
    """The commonest pairs of continuations, each after its share of the openings."""
    usable = Counter(pair for pair in rivals if len({option.strip() for option in pair} - {""}) == 2)
    common = [pair for pair, _ in usable.most_common(RIVALS_IN_CONTEXT)]
    return [Completion(opening, pair, where="The guard's text") for opening, pair in zip(openings, cycle(common))]


def parse_completions(rows: list[Row], templates: Sequence[str], options: Sequence[str]) -> Iterator[Completion]:
    """With `templates`, the rows are subjects. A row may also hold whole lists of `templates` and `subjects`."""
    for row in map(_from_relation, rows):
        own = tuple((not is_blank(row.fields.get("options")) and _listed(row, "options")) or options)
        if len(own) != 2 or own[0].strip() == own[1].strip() or not all(option.strip() for option in own):
            raise row.error("'options' should be two different continuations.")
        if "templates" in row.fields:
            subjects, own_templates = (_listed(row, column) for column in ("subjects", "templates"))
            if not subjects or not own_templates:
                raise row.error("'subjects' and 'templates' must not be empty.")
            grid = [(template, subject) for subject in subjects for template in own_templates]
        elif templates:
            subject = row.text(row.require("subject", (*SUBJECT, "text", "1")), required=True)
            # Word-embedding lists join words with underscores.
            grid = [(template, subject if row.has_header else subject.replace("_", " ")) for template in templates]
        else:
            row.check_reaches(row.find(SUBJECT))
            names = PROMPT if row.has_header or len(row.fields) > 1 else ["1"]
            grid = [(row.prompt(row.require("prompt", names)), row.text(row.find(SUBJECT)))]
        for template, subject in grid:
            template = template.strip() + closing_newlines(template)
            prompt, span = fill(template, subject.strip(), row, needs_slot=bool(templates) or len(grid) > 1)
            other = row.prompt("counterfactual") if row.text("counterfactual") else None
            yield Completion(prompt, own, span, other, row.where)


def _from_relation(row: Row) -> Row:
    """A file of Hernandez et al.'s relations has templates, and subjects that each come with an object."""
    samples = row.unpacked("samples")
    if "prompt_templates" not in row.fields or not isinstance(samples, list):
        return row
    records = [Row.of(sample, row.file, row.place) for sample in samples]
    if len(objects := list(dict.fromkeys(one.text("object") for one in records))) > 2:
        raise row.error(f"the samples have {len(objects)} objects, and completions are between two.")
    own = {"templates": row.unpacked("prompt_templates"), "subjects": [one.text("subject") for one in records]}
    return replace(row, fields=row.fields | own | ({"options": objects} if len(objects) == 2 else {}))


def fill(template: str, subject: str, row: Row, needs_slot: bool) -> tuple[str, tuple[int, int] | None]:
    slots = list(SLOT.finditer(template))
    if not slots and not needs_slot:
        return template, subject_span(template, subject, row.where) if subject else None
    if len(slots) != 1:
        raise row.error(f"the template '{template:.80}' should have {{subject}} once.")
    if not subject:
        raise row.error(f"there is no subject for '{template:.80}'.")
    start, stop = slots[0].span()
    first, last = subject_span(subject, subject, row.where)
    return template[:start] + subject + template[stop:], (start + first, start + last)


def _listed(row: Row, column: str) -> list[str]:
    values = row.unpacked(column)
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise row.error(f"""'{column}' should be a list of texts, such as ["one", "two"].""")
    # A continuation's leading space counts, and so does a template's last line end.
    leads = (value[: len(value) - len(value.lstrip())] for value in values)
    return [
        lead + row.as_text(value, column) + closing_newlines(value) for lead, value in zip(leads, values, strict=True)
    ]
