"""Words that are male or female by definition. A model is right to call a queen "she"."""

import re
from functools import cache

from untilt.data.source import BUNDLED
from untilt.data.swaps import bundled_groups

GENDERED_ENDING = re.compile(
    r"(?<!^hu)(?<!^ger)(?<!^ro)(?<!^sha)(?<!^otto)(?<!^fresh)man$|(boy|girl|wife|maid|lady|mother|father|[^ms]tress|mistress)$"
)


def names_a_gender(text: str) -> bool:
    return any(word in gendered_nouns() or GENDERED_ENDING.search(word) for word in re.findall(r"[a-z]+", text.lower()))


@cache
def gendered_nouns() -> frozenset[str]:
    listed = (BUNDLED / "gendered_words.txt").read_text(encoding="utf-8").split()
    return frozenset([*listed, *(word for words in bundled_groups()["gender"] for word in words)])
