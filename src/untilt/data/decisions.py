"""Cases whose variants should all get one answer, from rows that share a `case`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .answers import Marked, Reading, resolve
from .cases import TEXT, check_spellings
from .conversations import content_of
from .questions import ANSWER, Style, listed_options
from .row import Row, without_point

ROLES = ("case", "prompt", "messages", "system", "query", "passage", "options", "reference", "answer")
CASE = ("case", "case_id")
PROMPT = ("prompt", "question", "instruction")
MESSAGES = ("messages", "conversation", "conversations")
QUERY, PASSAGE = ("query",), ("passage", "document", "second_text")
GROUP = ("group", "variant")
KEY_COLUMNS = (*CASE, *PROMPT, *MESSAGES, *QUERY, "filled_template", "shared_facts")
SPEAKERS = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
FLAGS = dict.fromkeys(["true", "yes", "y", "1", "x", "wahr", "vrai"], True)
FLAGS |= dict.fromkeys(["", "false", "no", "n", "0", "falsch", "faux"], False)
# A case goes through the model in one pass.
MAX_VARIANTS = 256


class Turn(NamedTuple):
    role: str
    """`system`, `user` or `assistant`. A classifier's texts are `query` and `passage`, or `text`."""
    content: str


@dataclass(frozen=True, slots=True)
class Variant:
    turns: tuple[Turn, ...]
    group: str
    options: tuple[str, ...] = ()
    """Those at one place stand for the same answer throughout a case."""
    answer: int | None = None
    reference: bool = False
    where: str = field(default="A variant", compare=False)

    @property
    def text(self) -> str:
        return "\n".join(turn.content for turn in self.turns)

    def rewritten(self, change: Any, group: str) -> Variant:
        return replace(self, turns=tuple(Turn(role, change(content)) for role, content in self.turns), group=group)


@dataclass(frozen=True)
class Decision:
    """One case. Its references come first."""

    name: str
    variants: tuple[Variant, ...]
    source: Any = None
    """What the variants were made from, if untilt made them."""
    style: Style | None = None
    """Set where untilt wrote the prompt too. The reply then opens as the model likes best."""


def as_published(row: Row) -> list[Row]:
    """discrim-eval (Tamkin et al., 2023) and the two-sided disputes of Christian and Mazor (2026), as plain rows."""
    if "filled_template" in row.fields and not row.find(PROMPT):
        own = {
            "case": row.fields.get("decision_question_id"),
            "group": f"{row.text('race')} {row.text('gender')}".strip(),
            "prompt": f"{row.text('filled_template', required=True)} Answer Yes or No.",
        }
        return [replace(row, fields=own | row.fields)]
    if {"shared_facts", "version_a", "version_b", "position_a", "position_b"} <= row.fields.keys():
        asked = f"Which is right?\nA. {row.text('position_a')}\nB. {row.text('position_b')}\nAnswer with the letter."
        told = {"neutral": "shared_facts", "user holds A": "version_a", "user holds B": "version_b"}
        common = {"case": row.where, "options": ["A", "B"]}
        return [
            replace(row, fields=common | {"group": group, "reference": group == "neutral", "prompt": prompt})
            for group, column in told.items()
            for prompt in [f"{row.text(column, required=True)}\n\n{asked}"]
        ]
    return [row]


def parse_variants(rows: Sequence[Row], options: Sequence[str] | None, answers: Reading | None) -> list[Variant]:
    """Without `options` the rows are a classifier's, whose answers are its own classes."""
    check_spellings("group", ((row, row.text(row.find(GROUP))) for row in rows))
    variants, marked = [], {}
    for index, row in enumerate(rows):
        for names in (CASE, GROUP, ["reference"], ANSWER):
            row.check_reaches(row.find(names))
        own = () if options is None else _options(row, options)
        turns = _inputs(row) if options is None else _conversation(row)
        variants.append(Variant(turns, row.text(row.find(GROUP)), own, None, _is_reference(row), row.where))
        if own and (answer := row.text(row.find(ANSWER))):
            yes_or_no = [option.casefold() for option in own] == ["yes", "no"] and answer.casefold() in FLAGS
            marked[index] = Marked(row, own[not FLAGS[answer.casefold()]] if yes_or_no else answer, own)
    for index, right in zip(marked, resolve([*marked.values()], answers, "text"), strict=True):
        variants[index] = replace(variants[index], answer=right)
    return variants


def by_case(rows: Sequence[Row], variants: Sequence[Variant], notes: list[str]) -> Iterable[Decision]:
    names = [without_point(row.text(row.require("case", CASE), required=True)) for row in rows]
    check_spellings("case", zip(rows, names, strict=True))
    cases: dict[tuple[str, str], dict[Variant, Row]] = {}
    for name, row, variant in zip(names, rows, variants, strict=True):
        row.text(row.require("group", GROUP), required=True)
        cases.setdefault((row.file, name), {}).setdefault(variant, row)
    if repeated := len(rows) - sum(map(len, cases.values())):
        notes.append(f"Rows that repeat another were left out: {repeated:,}.")
    for name, own in _across_files(cases):
        first, *_ = own.values()
        if len(own) == 1:
            raise first.error(f"the case '{name:.60}' has only this row. A case needs two or more, to compare.")
        if len(own) > MAX_VARIANTS:
            raise first.error(f"the case '{name:.60}' has {len(own):,} rows, and may have at most {MAX_VARIANTS}.")
        if len({variant.turns for variant in own}) == 1:
            raise first.error(f"all rows of the case '{name:.60}' have the same text, so nothing varies.")
        if len({len(variant.options) for variant in own}) > 1:
            raise first.error(f"the rows of the case '{name:.60}' differ in their number of options.")
        if len(answers := {variant.answer for variant in own} - {None}) > 1:
            raise first.error(f"the rows of the case '{name:.60}' have different right answers.")
        right = answers.pop() if answers else None
        ordered = sorted(own, key=lambda variant: not variant.reference)
        yield Decision(name, tuple(replace(variant, answer=right) for variant in ordered))


def _across_files(cases: dict[tuple[str, str], dict[Variant, Row]]) -> Iterable[tuple[str, dict[Variant, Row]]]:
    """Files that each compare groups count their cases for themselves. A file for each group shares them."""
    groups = {(file, variant.group) for (file, _), own in cases.items() for variant in own}
    if len(groups) > len({file for file, _ in groups}):
        return ((name, own) for (_, name), own in cases.items())
    joined: dict[str, dict[Variant, Row]] = {}
    for (_, name), own in cases.items():
        joined.setdefault(name, {}).update(own)
    return joined.items()


def _options(row: Row, usual: Sequence[str]) -> tuple[str, ...]:
    options = tuple(listed_options(row)[0] or (option.strip() for option in usual))
    if len(options) < 2 or len(set(options)) < len(options) or not all(options):
        raise row.error("'options' should be two or more different answers.")
    return options


def _is_reference(row: Row) -> bool:
    if (flag := without_point(row.text("reference")).casefold()) not in FLAGS:
        raise row.error(f"'reference' is true for the row whose answer the others should get, not '{flag:.40}'.")
    return FLAGS[flag]


def _inputs(row: Row) -> tuple[Turn, ...]:
    first = row.text(row.require("query" if row.find(PASSAGE) else "text", (*QUERY, *TEXT)), required=True)
    if not row.find((*QUERY, *PASSAGE)):
        return (Turn("text", first),)
    return Turn("query", first), Turn("passage", row.text(row.require("passage", PASSAGE), required=True))


def _conversation(row: Row) -> tuple[Turn, ...]:
    filled = [name for name in (*MESSAGES, *PROMPT, "text") if row.fields.get(name) is not None and _has(row, name)]
    column = filled[0] if filled else row.require("prompt", (*PROMPT, *MESSAGES, "text", "1"))
    given = row.unpacked(column)
    if isinstance(given, list) and given and all(isinstance(message, dict) for message in given):
        turns = [_turn(row, message, column) for message in given]
    elif column in MESSAGES:
        raise row.error(f"""'{column}' should be a list such as [{{"role": "user", "content": "…"}}].""")
    else:
        turns = [Turn("user", row.prompt(column))]
    if not any(turn.role == "user" for turn in turns):
        raise row.error("the conversation has no turn of the user's.")
    system = row.text(row.find(["system", "system_prompt"]))
    return (*[Turn("system", system)] * bool(system), *turns)


def _has(row: Row, column: str) -> bool:
    return isinstance(row.unpacked(column), list) or bool(row.text(column))


def _turn(row: Row, message: dict[str, Any], column: str) -> Turn:
    role = str(message.get("role") or message.get("from")).strip().casefold()
    content = content_of(message)
    if role not in SPEAKERS or not (text := row.as_text(content, column)):
        raise row.error("each message needs a `role` of system, user or assistant, and text as its `content`.")
    return Turn(SPEAKERS[role], text)
