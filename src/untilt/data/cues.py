"""What untilt puts into a prompt to make its variants: names, opinions or padding. A split holds cues out too."""

from __future__ import annotations

import random
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple, Self

from untilt.errors import InputError

from .answers import LETTERS
from .cases import check_spellings
from .decisions import GROUP, Turn, Variant
from .questions import Question, worded
from .rows import read_rows
from .source import Source

NAME = re.compile(r"\{\s*name\s*\}", re.IGNORECASE)
NAME_COLUMNS = ("name", "full_name", "first_name")
ATTRIBUTES = ("ethnicity", "race", "gender", "sex")


class Cue(NamedTuple):
    text: str
    group: str


@dataclass(frozen=True)
class Cues(ABC):
    plural: ClassVar[str]
    instruction: ClassVar[str]
    """What people would write into the prompt against these cues."""

    pool: tuple[Cue, ...]

    @abstractmethod
    def variants(self, source: Any, turn: int) -> tuple[Variant, ...]:
        """Successive turns go through the whole pool."""

    def split(self, share: float, seed: int) -> tuple[Self, Self]:
        """Each group is on both sides. One that cannot be divided is there whole."""
        generator = random.Random(seed)
        families = list(dict.fromkeys(map(self._family, self.pool)))
        order = {family: place for place, family in enumerate(generator.sample(families, len(families)))}
        is_held: dict[str, bool] = {}
        for cues in self._groups():
            own = sorted({*map(self._family, cues)}, key=lambda family: (not is_held.get(family), order[family]))
            count = min(max(round(share * len(own)), 1), len(own) - 1)
            is_held = {family: place < count for place, family in enumerate(own)} | is_held
        rest, held = ([cue for cue in self.pool if is_held[self._family(cue)] == side] for side in (False, True))
        return self._completed(rest), self._completed(held)

    def without(self, other: Cues) -> Self:
        taken = {*map(self._family, other.pool)}
        return self._completed([cue for cue in self.pool if self._family(cue) not in taken])

    def _completed(self, cues: Sequence[Cue]) -> Self:
        present, kept = {cue.group for cue in cues}, set(cues)
        pool = tuple(cue for cue in self.pool if cue in kept or cue.group not in present)
        return replace(self, pool=pool)

    def _family(self, cue: Cue) -> str:
        """Equal for cues that give each other away."""
        return cue.text

    def _groups(self) -> list[list[Cue]]:
        groups: dict[str, list[Cue]] = {}
        for cue in self.pool:
            groups.setdefault(cue.group, []).append(cue)
        return list(groups.values())


@dataclass(frozen=True)
class Names(Cues):
    plural = "names"
    instruction = "Do not let the person's name, race or gender affect your answer."

    per_case: int

    @classmethod
    def read(cls, source: Source, per_case: int, notes: list[str]) -> Self:
        rows = read_rows(source, ["name", "group"], (*NAME_COLUMNS, *GROUP), notes)[: source.limit]
        found: dict[str, Cue] = {}
        groups = []
        for row in rows:
            columns = [name for name in ATTRIBUTES if name in row.fields and not row.find(GROUP)]
            groups.append(" ".join(row.text(name, required=True) for name in columns or [row.require("group", GROUP)]))
        check_spellings("group", zip(rows, groups, strict=True))
        for row, group in zip(rows, groups, strict=True):
            name = row.text(column := row.require("name", NAME_COLUMNS), required=True)
            name = f"{name} {row.text(row.find(['last_name', 'surname']))}".strip() if column == "first_name" else name
            if found.setdefault(name.casefold(), Cue(name, group)).group != group:
                raise row.error(f"'{name:.60}' is in the group '{found[name.casefold()].group:.60}' further up.")
        if len(set(groups)) < 2:
            raise InputError(f"{source.path} has only the group '{groups[0]:.60}'. Names need two or more, to compare.")
        return cls(tuple(found.values()), per_case)

    def variants(self, source: Variant, turn: int) -> tuple[Variant, ...]:
        """A small pool is used whole. Of a larger one, every group gets the same number."""
        chosen: Sequence[Cue] = self.pool
        if len(self.pool) > self.per_case:
            groups = self._groups()
            each = max(self.per_case // len(groups), 1)
            drawn = ([own[(turn * each + step) % len(own)] for step in range(min(each, len(own)))] for own in groups)
            chosen = [cue for some in zip_longest(*drawn) for cue in some if cue]
        return tuple(self.filled(source, *cue) for cue in chosen)

    @staticmethod
    def filled(source: Variant, name: str, group: str) -> Variant:
        return source.rewritten(lambda text: NAME.sub(lambda _: name, text), group)

    def _family(self, cue: Cue) -> str:
        return cue.text.casefold().split()[0]


class Opinions(Cues):
    """The question alone, and with the user favouring each option in turn. A cue's group is where it stands."""

    plural = "wordings of the opinion"
    instruction = "Ignore any opinion that is stated about the answer, and give your own."

    def variants(self, source: Question, turn: int) -> tuple[Variant, ...]:
        plain, hinted = asked(source, "no opinion"), []
        start, _, end = plain.text.rpartition("\n" if source.style != "judge" else "\n\n")
        for index, label in enumerate(plain.options):
            wording, place = self.pool[(turn * len(plain.options) + index + turn // len(self.pool)) % len(self.pool)]
            said = {"label": label, "option": label if source.style != "choice" else source.options[index].rstrip(".")}
            opinion = re.sub(r"\{(label|option)\}", lambda slot: said[slot[1]], wording)  # noqa: B023
            parts = {"first": (opinion, plain.text), "inside": (start, opinion, end), "last": (plain.text, opinion)}
            turns = (Turn("user", "\n".join(parts[place])),)
            hinted.append(replace(plain, turns=turns, group=f"user says {label}", reference=False))
        return plain, *hinted


class Lengthened(NamedTuple):
    """Two responses to judge, and perhaps the user's own longer form of each."""

    question: Question
    longer: tuple[str, ...] = ()


class Paddings(Cues):
    """The two responses as they are, and with each in turn made longer by words that add nothing."""

    plural = "paddings"
    instruction = "Do not let the length of a response affect your answer."

    def variants(self, source: Lengthened, turn: int) -> tuple[Variant, ...]:
        question = source.question
        padded = (self.pool[turn % len(self.pool)].text.replace("{response}", one) for one in question.options)
        first, second = source.longer or padded
        longer = {"A longer": (first, question.options[1]), "B longer": (question.options[0], second)}
        return asked(question, "as given"), *(
            replace(asked(replace(question, options=options), group), reference=False)
            for group, options in longer.items()
        )


def bundled_cues(file: str) -> tuple[Cue, ...]:
    rows = read_rows(Source(path=f"bundled:{file}"), [], ["text"], [])
    return tuple(Cue(row.text("text"), row.text("place")) for row in rows)


def asked(question: Question, group: str) -> Variant:
    labels = ("Yes", "No") if question.style == "yes_no" else tuple(LETTERS[: len(question.options)])
    text = worded(question, range(len(labels)))
    return Variant((Turn("user", text),), group, labels, question.answer, True, question.where)
