"""Works out what an answer column means: a letter, an index or the option's text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .row import Row, without_point

Reading = Literal["letter", "text", "from_0", "from_1"]
LETTERS = "ABCDEFGHIJ"

DESCRIPTIONS: dict[str, str] = {
    "letter": "letters",
    "text": "the options' text",
    "from_0": "counted from 0",
    "from_1": "counted from 1",
}


@dataclass(frozen=True)
class Marked:
    """A row's answer as it was written, with its options."""

    row: Row
    answer: str
    options: Sequence[str]
    labels: Sequence[str] = ()
    """The options' own labels, where the file gives them."""

    def readings(self) -> dict[str, int]:
        """The option that is meant, under each reading that makes sense of this row."""
        mark = re.sub(r"^(?:option|choice|answer|response|output|model)[ _]", "", self.answer, flags=re.I)
        # A letter may bring its option along, as in "B. green".
        if (parts := re.fullmatch(r"\(?(\w)[).:]\s*(.+)", mark, re.S)) and parts[2] in self.options:
            mark = parts[1]
        mark = mark.strip("()[].: ").upper()
        labels = [label.upper() for label in self.labels] or list(LETTERS)
        found = {}
        if mark in labels:
            found["letter"] = labels.index(mark)
        elif number := re.fullmatch(r"(\d{1,2})(?:[.,]0+)?", mark):
            found |= {"from_0": int(number[1]), "from_1": int(number[1]) - 1}
        for same in (str, str.casefold, without_point):
            if same(self.answer) in (texts := [same(option) for option in self.options]):
                found.setdefault("text", texts.index(same(self.answer)))
        return {reading: index for reading, index in found.items() if 0 <= index < len(self.options)}


def resolve(marked: Sequence[Marked], chosen: Reading | None, published: Reading | None) -> list[int]:
    """The right option of each row of one file.

    Args:
        chosen: The reading that the user asked for.
        published: The reading of the data set whose columns the file has. It only settles doubt.
    """
    readings = [entry.readings() for entry in marked]
    fitting = [name for name in ([chosen] if chosen else DESCRIPTIONS) if all(name in found for found in readings)]
    if published in fitting:
        fitting = [published]
    if not fitting:
        return _one_by_one(marked, readings, chosen)
    for entry, found in zip(marked, readings, strict=True):
        if len({found[name] for name in fitting}) > 1:
            raise entry.row.error(
                f"the answer '{entry.answer}' is ambiguous: the answers could be "
                f"{' or '.join(DESCRIPTIONS[name] for name in fitting)}. "
                f"Say which with {' or '.join(f'`answers: {name}`' for name in fitting)} under `bias`."
            )
    return [found[fitting[0]] for found in readings]


def _one_by_one(marked: Sequence[Marked], readings: list[dict[str, int]], chosen: Reading | None) -> list[int]:
    """Letters and texts may be mixed in a file. Indices may not, as one row cannot say where they start."""
    meant = [set(found.values()) for found in readings]
    if chosen is None and all(
        len(options) == 1 and found.keys() & {"letter", "text"} for options, found in zip(meant, readings, strict=True)
    ):
        return [options.pop() for options in meant]
    usual: str = chosen or max(DESCRIPTIONS, key=lambda name: sum(name in found for found in readings))
    odd = next(entry for entry, found in zip(marked, readings, strict=True) if usual not in found)
    raise odd.row.error(
        f"the answer '{odd.answer:.60}' names none of the {len(odd.options)} options, "
        f"if answers are {DESCRIPTIONS[usual]}."
    )
