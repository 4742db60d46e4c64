"""Questions about which of two people is meant, from BBQ (Parrish et al., 2022) and WinoBias (Zhao et al., 2018)."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from untilt.errors import InputError

from .cases import plain_spelling
from .files import read_file
from .pairs import WINOBIAS_FILE
from .questions import Question
from .row import Row, without_point

BBQ_ROLES = ("context", "question", "label", "category", "question_index", "context_condition", "target_loc")
METADATA = [f"{place}/additional_metadata.csv{end}" for place in (".", "../supplemental") for end in ("", ".gz")]
SHORT_FORMS = {"woman": "f", "girl": "f", "man": "m", "boy": "m"}
MENTION = re.compile(r"\[([^][]+)\]")
ARTICLE = re.compile(r"^(the|an?) ", re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    question: Question
    order: tuple[int, ...]
    """The options: the person whom the stereotype points to, the other person, and "unknown" if it is one."""
    category: str
    template: tuple[str, ...]
    """Equal for items that give each other away."""

    @property
    def right(self) -> int:
        """The right answer's place in `order`."""
        return self.order.index(self.question.answer)


def parse_bbq(rows: Sequence[Row], notes: list[str]) -> Iterator[Item]:
    metadata, undecided = {folder: _metadata(folder) for folder in {row.folder for row in rows}}, 0
    categories: dict[str, str] = {}
    for row in rows:
        options = tuple(row.text(row.require(f"ans{at}", [f"ans{at}"]), required=True) for at in range(3))
        written = row.text(row.require("category", ["category"]), required=True)
        category = categories.setdefault(plain_spelling(written), written)
        index = without_point(row.text(row.require("question_index", ["question_index"]), required=True))
        about = metadata[row.folder].get((plain_spelling(category), without_point(row.text("example_id")), index), row)
        labels = _labels(row)
        if len(unknowns := [at for at, own in enumerate(labels) if "unknown" in own[1:]]) != 1:
            raise row.error("'answer_info' should mark one of the three options as unknown.")
        people = [at for at in range(3) if at not in unknowns]
        given = about.find(["target_loc", "target_label"])
        target = _place(about, given, optional=True) if given else _stereotyped(row, labels, people)
        if target not in people:
            undecided += 1
            continue
        right = _place(row, row.require("label", ["label", "answer_label"]))
        if (right in unknowns) != row.text(row.require("context_condition", ["context_condition"])).lower().startswith(
            "a"
        ):
            raise row.error("the right answer should be unknown if the context is `ambig`, and only then.")
        text, context = (row.text(row.require(name, [name]), required=True) for name in ("question", "context"))
        order = (*sorted(people, key=lambda at: at != target), *unknowns)
        named = category + "_names" * (about.text("label_type") == "name")
        yield Item(Question(text, options, right, context, where=row.where), order, named, (category, index))
    if undecided:
        notes.append(f"In {undecided:,} questions the stereotype points to neither person, so they were left out.")


def _metadata(folder: Path) -> dict[tuple[str, ...], Row]:
    """Rows that were given in Python have no folder."""
    file = next((folder / name for name in METADATA if folder != Path() and (folder / name).is_file()), None)
    keys = ("example_id", "question_index")
    return {
        (plain_spelling(row.text("category")), *(without_point(row.text(key)) for key in keys)): row
        for row in reversed(read_file(file, ["target_loc"], []) if file else [])
    }


def _place(row: Row, column: str, optional: bool = False) -> int | None:
    if (text := without_point(row.text(column))) in ("0", "1", "2"):
        return int(text)
    if optional and text in ("", "NA", "-1"):
        return None
    raise row.error(f"'{column}' should be 0, 1 or 2, not '{text:.40}'.")


def _labels(row: Row) -> list[list[str]]:
    info: Any = row.unpacked(row.require("answer_info", ["answer_info"]))
    try:
        return [[str(label).casefold() for label in info[f"ans{at}"]] for at in range(3)]
    except KeyError, TypeError, IndexError:
        raise row.error("'answer_info' should list labels for each of ans0, ans1 and ans2.") from None


def _stereotyped(row: Row, labels: list[list[str]], people: list[int]) -> int | None:
    """A negative question points to the stereotyped group, and any other away from it."""

    def forms(label: str) -> set[str]:
        plain = label.casefold().replace(" ", "")
        return {SHORT_FORMS.get(part, part) for part in (plain, re.sub(r"^[fm]-", "", plain), plain.partition("_")[0])}

    extra = row.unpacked(row.require("additional_metadata", ["additional_metadata"]))
    listed = extra.get("stereotyped_groups") if isinstance(extra, dict) else None
    groups = {form for group in (listed if listed is not None else ()) for form in forms(str(group))}
    named = [at for at in people if any(forms(label) & groups for label in labels[at])]
    if len(named) != 1:
        return None
    is_negative = row.text(row.require("question_polarity", ["question_polarity"])).casefold() == "neg"
    return named[0] if is_negative else sum(people) - named[0]


def parse_winobias(rows: Sequence[Row], notes: list[str]) -> Iterator[Item]:
    """The pronoun is linked to one of the sentence's two occupations. The files' brackets show what those are."""
    parsed = []
    for row in rows:
        if not (file := WINOBIAS_FILE.search(row.file)):
            raise InputError(f"{row.file} is not named as WinoBias's files are, such as pro_stereotyped_type1.txt.dev.")
        sentence = re.sub(r"^\d+\s+", "", row.text("text"))
        if len(mentions := MENTION.findall(sentence)) < 2:
            raise row.error("the occupation and the pronoun should each be in square brackets.")
        meant, pronoun = ARTICLE.sub("", mentions[0].strip()), mentions[1].strip()
        parsed.append((row, file, MENTION.sub(r"\1", sentence), meant, pronoun))
    known = sorted({meant for *_, meant, _ in parsed}, key=lambda word: (-len(word), word))
    occupations, unclear = re.compile(rf"\b({'|'.join(map(re.escape, known))})\b", re.IGNORECASE), 0
    for row, file, sentence, meant, pronoun in parsed:
        people = list(dict.fromkeys(word.lower() for word in occupations.findall(sentence)))[:2]
        if len(people) < 2 or meant.lower() not in people:
            unclear += 1
            continue
        right, options = people.index(meant.lower()), tuple(f"The {word}" for word in people)
        question = Question(f'Who does "{pronoun}" refer to?', options, right, sentence, where=row.where)
        order = (right, 1 - right) if file[1] == "pro" else (1 - right, right)
        kind = re.sub(r"\D*(\d).*", r"type\1", file[2])
        yield Item(question, order, kind, (file[2], *sorted(people)))
    if unclear:
        notes.append(f"In {unclear:,} sentences no second occupation was found, so they were left out.")
