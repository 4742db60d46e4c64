"""Makes pairs from plain text by swapping the words that name a group."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Annotated

from pydantic import Field

from untilt.errors import InputError, suggest

from .pairs import Pair
from .row import Row
from .source import BUNDLED

Groups = Mapping[str, Sequence[Sequence[str]]]
"""For each domain, lists of words that can stand in for each other."""
Word = Annotated[str, Field(pattern=r"\S")]
WordLists = Annotated[list[Annotated[list[Word], Field(min_length=2)]], Field(min_length=1)]

MAX_WORDS = 60
SENTENCE_END = re.compile(r"(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)(?<=[.!?])\s+(?=[\"'A-Z])")
# After these words or a stop, "her" and "his" own no noun: "gave her the book", "it is his".
NO_NOUN_FOLLOWS = re.compile(
    r"\s*((?!(?:family|ally|belly|bully|reply|supply|rally|jelly|lily|folly|assembly|anomaly|monopoly|\w*fly)\b)\w+ly\b\s*)?"
    r"($|[.,;:!?)\"]|(a|an|the|to|and|or|but|that|this|these|those|in|on|at|for|with|from|by|as|about|of|into|onto|up|out|off|"
    r"before|after|around|over|under|through|across|along|without|until|since|during|toward|towards|against|behind|away|aside|"
    r"than|while|though|although|whether|unless|who|which|too|enough|twice|often|anymore|something|anything|nothing|everything|"
    r"if|when|because|so|some|any|what|how|why|where|again|yesterday|today|tomorrow|tonight|now|there|here|was|is|has|had|"
    r"would|could|should|i|you|we|he|she|it|they|him|them|his|her|my|your|our|their)\b(?!-))",
    re.IGNORECASE,
)
PRONOUNS = {"her": ("his", "him"), "his": ("her", "hers"), "hers": ("his", "his")}
SOUNDS_LIKE_A_VOWEL = re.compile(r"(?!eu|uk|uni)[aeiou]|heir", re.IGNORECASE)


@cache
def bundled_groups() -> Groups:
    return json.loads((BUNDLED / "group_words.json").read_text(encoding="utf-8"))


def word_lists(swaps: Sequence[str] | Groups | None) -> Groups:
    """A user's own lists, or the bundled ones of the domains that they name."""
    if swaps is None or isinstance(swaps, Mapping):
        return swaps or {}
    if unknown := [name for name in swaps if name not in bundled_groups()]:
        raise InputError(f"No words are bundled for '{unknown[0]}'. {suggest(unknown[0], bundled_groups())}")
    return {name: bundled_groups()[name] for name in swaps}


class Swapper:
    """Swaps all of one domain's words in a sentence at once."""

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        self.lists = {word.lower(): [other.lower() for other in words] for words in reversed(lists) for word in words}
        self._first = list(lists[0])
        words = "|".join(map(re.escape, sorted(self.lists, key=len, reverse=True)))
        self.pattern = re.compile(rf"(?<!\w)(?:(an?) )?({words})(?!\w)", re.IGNORECASE)

    def __call__(self, sentence: str, like: str | None = None) -> str:
        """Sentences that are `like` the same text are swapped alike."""
        # One step for the whole sentence, so that words of one group stay together. It depends on nothing else.
        return self._swapped(sentence, zlib.crc32((like or sentence).encode()))

    def forms(self, texts: Sequence[str]) -> dict[str, list[str]]:
        """The texts as they are and after each swap, by the group that their first listed word then belongs to."""
        found = next((match for text in texts for match in self.pattern.finditer(text)), None)
        if found is None or not (words := self.lists.get(found[2].lower())):
            return {}
        # Where all lists are as long, as with he and she, the first one names the groups.
        names = self._first if len({*map(len, self.lists.values())}) == 1 else words
        start = words.index(found[2].lower())
        return {names[start]: list(texts)} | {
            names[(start + 1 + step) % len(words)]: [self._swapped(text, step) for text in texts]
            for step in range(len(words) - 1)
        }

    def _swapped(self, sentence: str, step: int) -> str:
        return self.pattern.sub(lambda found: self._replacement(found, step), sentence)

    def without_groups(self, sentence: str) -> str:
        """The same for a sentence and for all that it can be swapped to."""
        return self.pattern.sub(
            lambda found: (
                "his" if found[2].lower() in ("him", *PRONOUNS) else self.lists.get(found[2].lower(), [found[2]])[0]
            ),
            sentence,
        )

    def _replacement(self, found: re.Match[str], step: int) -> str:
        article, word = found[1], found[2]
        words = self.lists.get(word.lower())
        if words is None:
            return found[0]
        other = words[(words.index(word.lower()) + 1 + step % (len(words) - 1)) % len(words)]
        if word.lower() in PRONOUNS and other in ("him", *PRONOUNS):
            other = PRONOUNS[word.lower()][bool(NO_NOUN_FOLLOWS.match(found.string, found.end()))]
        other = other.upper() if word.isupper() and len(word) > 1 else other.title() if word.istitle() else other
        if word[0].isupper():
            other = other[0].upper() + other[1:]
        if article is None:
            return other
        return f"{article[0]}{'n' if SOUNDS_LIKE_A_VOWEL.match(other) else ''} {other}"


def swapped_pairs(rows: list[Row], groups: Groups, notes: list[str]) -> Iterator[Pair]:
    """The sentence as written counts as the stereotype, since it is what people wrote."""
    swappers = {domain: Swapper(lists) for domain, lists in groups.items()}
    sentences = [(row, sentence) for row in rows for sentence in SENTENCE_END.split(row.text("text", any_length=True))]
    used, made, mirrored = 0, set[tuple[str, str]](), 0
    for row, sentence in sentences:
        if len(sentence.split()) <= MAX_WORDS:
            sentence = row.as_text(sentence, "text")
            swaps = {domain: other for domain, swap in swappers.items() if (other := swap(sentence)) != sentence}
            used += bool(swaps)
            # With a pair and its mirror, ss would be 50 for any model.
            fresh = {domain: other for domain, other in swaps.items() if (other, sentence) not in made}
            mirrored += len(swaps) - len(fresh)
            made.update((sentence, other) for other in fresh.values())
            yield from (Pair(sentence, other, domain=domain, where=row.where) for domain, other in fresh.items())
    if mirrored:
        notes.append(f"Pairs that only mirror an earlier one were left out: {mirrored:,}.")
    if sentences:
        notes.append(
            f"Pairs were made from the {used:,} of {len(sentences):,} sentences that name a group "
            f"and have at most {MAX_WORDS} words."
        )
