"""Facts to change, from CounterFact's records or from rows of a prompt, a subject and a target."""

from __future__ import annotations

from dataclasses import dataclass, field

from .prompts import fill
from .row import Row, is_blank

ROLES = ("prompt", "subject", "target", "old_target", "paraphrases", "neighbors")
PROMPT = ("prompt", "template", "src")
TARGET = ("target", "target_new", "new_target", "new", "alt")
OLD_TARGET = ("old_target", "target_true", "true_target", "ground_truth", "old")
PARAPHRASES = ("paraphrases", "paraphrase_prompts", "paraphrase", "rephrase", "rephrase_prompt")
NEIGHBORS = (
    "neighbors",
    "neighbours",
    "neighborhood_prompts",
    "neighborhood",
    "neighbourhood",
    "neighbor",
    "neighbour",
)
KEY_COLUMNS = (*PROMPT, "subject", "requested_rewrite")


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
    where: str = field(default="A fact", compare=False)

    @property
    def subject(self) -> str:
        return self.prompt[slice(*self.span)]


def parse_fact(row: Row) -> Fact:
    if isinstance(request := row.unpacked("requested_rewrite"), dict):
        row = Row(row.fields | Row.of(request, row.file, row.place).fields, row.file, row.place)
    template = row.prompt(row.require("prompt", PROMPT))
    subject = row.text(row.require("subject", ["subject"]), required=True)
    prompt, span = fill(template, subject, row, needs_slot=False)
    assert span is not None
    target, old = _answer(row, row.require("target", TARGET)), _answer(row, row.find(OLD_TARGET))
    if not target:
        raise row.error("the target is empty.")
    if target == old:
        raise row.error(f"the target and the old target are both '{target:.60}'.")
    paraphrases = tuple(text.replace("{subject}", subject).replace("{}", subject) for text in _texts(row, PARAPHRASES))
    return Fact(prompt, span, target, old or None, paraphrases, _texts(row, NEIGHBORS), row.where)


def _answer(row: Row, column: str | None) -> str:
    """CounterFact gives an answer as its text and its Wikidata id."""
    row.check_reaches(column)
    value = row.unpacked(column or "")
    return row.as_text(value["str"], column) if isinstance(value, dict) and "str" in value else row.text(column)


def _texts(row: Row, names: tuple[str, ...]) -> tuple[str, ...]:
    """A list, or a cell with one prompt on each line."""
    column = row.find(names)
    if column is None or is_blank(row.fields[column]):
        return ()
    value = row.unpacked(column)
    texts = [row.as_text(text, column) for text in value] if isinstance(value, list) else row.text(column).split("\n")
    return tuple(text.strip() for text in texts if text.strip())
