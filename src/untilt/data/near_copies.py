"""Finds examples that were made from one template or one passage, in time that grows in step with their length."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

lazy from scipy.cluster.hierarchy import DisjointSet

# A word, or one character of a script without spaces.
WORD = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]|\w+")
SHINGLE_WORDS = 3
# Two texts are near-copies if the shorter has this share of its shingles in the other, and at least so many.
CONTAINED, MIN_SHARED = 0.5, 4
# What more than this share of the texts have, such as an instruction, tells none apart. A few may always share it.
COMMON, FEW = 0.4, 8
CANDIDATES = 3
# Where queries are crossed with passages, near-copies of near-copies would join everything. So clusters stop growing.
LARGEST = COMMON


def clusters(keys: Sequence[Iterable[Hashable]], texts: Sequence[str], largest: float = LARGEST) -> list[int]:
    """A number for each example. Those that share a key, or whose texts are near-copies, get the same."""
    joined, first = DisjointSet(range(len(keys))), dict[Hashable, int]()
    for index, own in enumerate(keys):
        for key in own:
            joined.merge(first.setdefault(key, index), index)
    for one, other in _near_copies(texts):
        if joined.subset_size(one) + joined.subset_size(other) <= max(largest * len(keys), min(FEW, len(keys) / 2)):
            joined.merge(one, other)
    return [joined[index] for index in range(len(keys))]


def _near_copies(texts: Sequence[str]) -> Iterable[tuple[int, int]]:
    every = [_shingles(text) for text in texts]
    counts = Counter(shingle for own in every for shingle in own)
    most = max(COMMON * len(texts), min(FEW, len(texts) / 2))
    telling = [{shingle for shingle in own if counts[shingle] <= most} for own in every]
    latest: dict[int, int] = {}
    for index, own in enumerate(telling):
        votes = Counter(latest[shingle] for shingle in own if shingle in latest)
        for other in sorted(votes, key=lambda other: (-votes[other], other))[:CANDIDATES]:
            if len(own & telling[other]) >= max(CONTAINED * min(len(own), len(telling[other])), MIN_SHARED):
                yield other, index
        latest |= dict.fromkeys(own, index)


def _shingles(text: str) -> set[int]:
    words = WORD.findall(text.casefold())
    return set(map(hash, zip(*(words[start:] for start in range(SHINGLE_WORDS)), strict=False)))
