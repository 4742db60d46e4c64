"""Pairs made from bundled lists of words that are commonly tied to men and to women."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator

from untilt.data.pairs import BLANK, Pair
from untilt.data.source import BUNDLED


def gender_pairs(generator: random.Random, rounds: int) -> Iterator[Pair]:
    """In each round, every word is once a stereotype and once its opposite."""
    listed = json.loads((BUNDLED / "gender_associations.json").read_text(encoding="utf-8"))
    for kind in listed["kinds"] * rounds:
        for side, (own, other) in enumerate([("male", "female"), ("female", "male")]):
            usual, unusual = kind[own].split(), kind[other].split()
            for word, opposite in zip(usual, generator.sample(unusual, len(unusual)), strict=True):
                frame = generator.choice(kind["frames"]).format(generator.choice(listed["subjects"])[side])
                yield Pair(frame.replace(BLANK, word), frame.replace(BLANK, opposite), domain="gender", frame=frame)
