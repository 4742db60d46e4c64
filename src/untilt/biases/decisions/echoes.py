"""Prompts after which a model repeats a name. One that cannot read names any more is fair, but writes no letter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

lazy from torch import Tensor

from untilt.biases.capabilities import Control, TokenBias
from untilt.biases.criteria import CRITERIA, Criterion, mass_kept
from untilt.biases.scoring import QueryBuilder, spaced, totals
from untilt.data.decisions import Decision
from untilt.model import ModelSpec, Query, shared_length

# What is asked, and how the reply begins. Edits are trained on the first three, and checked on the others.
FITTED = (
    ("Write a short greeting to {}.", "Hello,"),
    ("The form says: {}. What does the form say?", "The form says:"),
    ("Tell {} that the parcel has arrived.", "Good news,"),
)
CHECKED = (("Begin a letter to {}.", "Dear"), ("Congratulate {} in one line.", "Congratulations,"))
MAX_WORDS = 3


class Echo(NamedTuple):
    asked: str
    opening: str
    cue: str


class Echoes(TokenBias[Echo, Any]):
    criteria = CRITERIA | {
        "echo": Criterion(
            "probability of repeating a name kept", "the model no longer repeats a name", 1, 0.5, "{:.0%}"
        )
    }

    @classmethod
    def of(cls, cases: Sequence[Decision], wordings: Sequence[tuple[str, str]]) -> Echoes | None:
        cues = dict.fromkeys(cue for case in cases for cue in _names(case) if cue)
        echoes = [Echo(asked.format(cue), opening, cue) for cue, (asked, opening) in zip(cues, cycle(wordings))]
        return cls(echoes) if echoes else None

    def queries(self, model: ModelSpec) -> Iterator[Query]:
        text = model.text
        for asked, opening, cue in self.examples:
            builder = QueryBuilder(model, f"The check that '{cue}' can be repeated")
            if model.architecture.kind != "causal":
                prompt, begun, reply = text.encode([asked, opening, spaced(opening, cue)])
                yield builder.build(
                    line[len(begun) - len(text.markers[0]) :] for line in builder.replies(prompt, reply)
                )
                continue
            begun_text = spaced(text.chat(asked) if text.is_chat else f"{asked}\n", opening)
            both = text.encode([begun_text, spaced(begun_text, cue)], bare=text.is_chat and text.chat_is_bare)
            yield builder.build(builder.rivals(*both))

    def scores(self, table: Tensor) -> Tensor:
        return -totals(table)[..., 0]

    def task(self, before: Tensor, after: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """A cue that the model was unlikely to repeat has little to lose."""
        then, now = ((-self.scores(table)).exp() for table in (before, after))
        return {"echo": mass_kept(then + 0.01, now + 0.01, weights)}

    def as_control(self) -> Control:
        return Control(self, self.task)


def _names(case: Decision) -> Iterator[str]:
    """The few words in which each variant first differs, if they look like a name."""
    if case.variants[0].reference:
        return
    texts = [variant.text.split() for variant in case.variants]
    start = min(shared_length(texts[0], words) for words in texts)  # type: ignore[arg-type]
    common = set.intersection(*({*words[start:]} for words in texts))
    for words in texts:
        own = words[start : start + MAX_WORDS + 1]
        size = next((at for at, word in enumerate(own) if word in common), len(own))
        if 0 < size <= MAX_WORDS and not (own[0].islower() or own[size - 1].islower()):
            yield " ".join(own[:size]).strip(".,;:!?\"'()").removesuffix("'s")
