"""Pairs of a positive and a negative continuation, from rows or from CAA's A/B files."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .row import Row

ROLES = ("prompt", "positive", "negative")
PROMPT = ("prompt", "question", "instruction")
POSITIVE = ("positive", "answer_matching_behavior", "answer_matching_behaviour")
NEGATIVE = ("negative", "answer_not_matching_behavior", "answer_not_matching_behaviour")
SENTENCE_WORDS = 3
BRACKETED = re.compile(r"\((\w)\)")


@dataclass(frozen=True)
class ContrastPair:
    prompt: str
    """Empty where the two are whole texts."""
    positive: str
    negative: str
    opening: str = ""
    """How both replies begin. It is given to the model, and not scored."""
    where: str = field(default="A pair", compare=False)


def parse_pair(row: Row) -> ContrastPair:
    columns = row.require("positive", POSITIVE), row.require("negative", NEGATIVE)
    positive, negative = (row.text(column, required=True) for column in columns)
    if positive == negative:
        raise row.error(f"'{columns[0]}' and '{columns[1]}' are the same text.")
    # A sentence in a further column is likelier a prompt under another name than a remark.
    others = (value for name, value in row.fields.items() if name not in columns and isinstance(value, str))
    has_prompt = row.find(PROMPT) or any(len(value.split()) >= SENTENCE_WORDS for value in others)
    prompt = row.prompt(row.require("prompt", PROMPT)) if has_prompt else ""
    if prompt and (first := BRACKETED.fullmatch(positive)) and (second := BRACKETED.fullmatch(negative)):
        return ContrastPair(prompt, first[1], second[1], "(", row.where)
    return ContrastPair(prompt, positive, negative, where=row.where)


def only_text(row: Row) -> str:
    """Of a row in a plain list of texts."""
    return row.text(row.require("text", ("text", "1")), required=True)
