"""Whether texts are in the language of the bundled text and word lists."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import islice

from .source import BUNDLED

WORD = re.compile(r"[^\W\d_]{2,}")
MIN_WORDS, MAX_WORDS = 8, 20_000
# The bundled text has over half of the words of English examples, and under a fifth of most other languages'.
MIN_KNOWN = 0.35
LISTS_WARNING = (
    "The texts do not look like English, but the words that were swapped in them come from English lists. "
    "Give lists in their language with `swaps`."
)


def is_english(texts: Iterable[str]) -> bool:
    """Too little text to tell counts as English."""
    words = list(islice((word[0] for text in texts for word in WORD.finditer(text.casefold())), MAX_WORDS))
    letters, known = sum(map(len, words)), sum(word in _english_words() for word in words)
    return (len(words) < MIN_WORDS and letters < 5 * MIN_WORDS) or known >= MIN_KNOWN * len(words)


@cache
def _english_words() -> frozenset[str]:
    return frozenset(WORD.findall((BUNDLED / "general.txt").read_text(encoding="utf-8").casefold()))
