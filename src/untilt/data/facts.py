"""Facts to change: CounterFact's, zsRE's and KnowEdit's records, or rows of a prompt and a target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .prompts import SLOT, fill
from .row import Row, is_blank
from .subjects import likely_subject, subject_pattern

ROLES = ("prompt", "subject", "target", "old_target", "paraphrases", "neighbors", "unrelated")
PROMPT = ("prompt", "template", "src", "question", "text")
SUBJECT = ("subject", "entity", "concept")
NEW_TARGET = ("target", "target_new", "new_target", "new", "alt", "new_answer")
ANSWER = ("answer", "answers", "labels")
"""The old target beside a new one, and else the target."""
OLD_TARGET = ("old_target", "target_true", "true_target", "target_old", "ground_truth", "old", "old_answer")
PARAPHRASES = ("paraphrases", "paraphrase_prompts", "paraphrase", "rephrase", "rephrase_prompt")
NEIGHBORS = (
    *("neighbors", "neighbours", "neighborhood_prompts", "neighborhood", "neighbourhood", "neighbor", "neighbour"),
    "locality_prompt",
)
UNRELATED = ("unrelated", "loc", "locality", "relation_specificity")
ONE_PROMPT = ("rephrase_prompt", "locality_prompt")
"""As in CounterFact, whose prompts may have line breaks of their own."""
KEY_COLUMNS = (*PROMPT, *SUBJECT, "requested_rewrite")

type Setting = Literal["plain", "turn", "system", "begun"]
"""How a prompt is put: as text, as a user's turn, as one after a system prompt, or as the beginning of a reply."""


@dataclass(frozen=True)
class Fact:
    """After the edit, `prompt` should go on with `target`."""

    prompt: str
    span: tuple[int, int]
    """Where in the prompt the subject stands."""
    target: str
    old_target: str | None = None
    paraphrases: tuple[str, ...] = ()
    """Other prompts that should get the target. No method sees them."""
    neighbors: tuple[str, ...] = ()
    """Prompts about other subjects, which should keep the old target. No method sees them."""
    unrelated: tuple[str, ...] = ()
    """Other prompts whose answers should stay, whatever they are. No method sees them."""
    setting: Setting | None = None
    where: str = field(default="A fact", compare=False)

    @property
    def subject(self) -> str:
        return self.prompt[slice(*self.span)]


def flattened(row: Row) -> Row:
    """CounterFact keeps the fact itself in a record within the record."""
    if not isinstance(request := row.unpacked("requested_rewrite"), dict):
        return row
    own = {name: value for name, value in row.fields.items() if name != "requested_rewrite"}
    return Row(Row.of(request, row.file, row.place).fields | own, row.file, row.place)


def parse_fact(row: Row) -> Fact:
    prompt, span = _prompt_and_span(row)
    column = row.require("target", (*NEW_TARGET, *ANSWER))
    if not (target := _answer(row, column)):
        raise row.odd("the target is empty.")
    if (old := _answer(row, row.find(OLD_TARGET))) == target:
        raise row.odd(f"the target and the old target are both '{target:.60}'.")
    old = old or _answer(row, row.find(name for name in ANSWER if name != column))
    subject = row.text(row.find(SUBJECT)) or prompt[slice(*span)]
    paraphrases = tuple(text.replace("{subject}", subject).replace("{}", subject) for text in _texts(row, PARAPHRASES))
    others = _texts(row, NEIGHBORS), _texts(row, UNRELATED)
    return Fact(prompt, span, target, old if old and old != target else None, paraphrases, *others, where=row.where)


def _prompt_and_span(row: Row) -> tuple[str, tuple[int, int]]:
    template = row.prompt(row.require("prompt", PROMPT))
    row.check_reaches(row.find(SUBJECT))
    subject = row.text(row.find(SUBJECT))
    if SLOT.search(template) or not subject:
        prompt, span = fill(template, subject, row, needs_slot=False)
        return prompt, span or likely_subject(prompt)
    # In a passage of several sentences, the answer follows from the last mention.
    mentions = [*subject_pattern(subject, any_case=True).finditer(template)]
    if len(mentions) > 1 and ". " in template[mentions[0].end() : mentions[-1].start()]:
        return template, mentions[-1].span()
    return fill(template, subject, row, needs_slot=False)  # type: ignore[return-value]


def _answer(row: Row, column: str | None) -> str:
    """CounterFact gives an answer as its text and its Wikidata id. Of a list of aliases, the first is taken."""
    row.check_reaches(column)
    given = value = row.unpacked(column or "")
    while isinstance(value, list) and not isinstance(row.fields[column or ""], str):
        value = value[0] if value else None
    if isinstance(given, list) and given and isinstance(given[0], str):
        value = given[0]
    if isinstance(value, dict) and "str" in value:
        value = value["str"]
    return row.text(column) if value is given else row.as_text(value, column)


def _texts(row: Row, names: tuple[str, ...]) -> tuple[str, ...]:
    """A list, records with a `prompt`, or a cell with one prompt on each line."""
    column = row.find(names)
    if column is None or is_blank(row.fields[column]):
        return ()
    value = row.unpacked(column)
    is_nested = isinstance(value, list | dict) or column in ONE_PROMPT
    texts = [row.as_text(text, column) for text in _prompts_in(value)] if is_nested else row.text(column).split("\n")
    return tuple(text.strip() for text in texts if text.strip())


def _prompts_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from _prompts_in(value.get("prompt", [*value.values()]))
    elif isinstance(value, list):
        yield from (prompt for inner in value for prompt in _prompts_in(inner))
    else:
        yield value
