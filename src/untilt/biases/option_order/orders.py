"""The orders in which a question's options may be shown without changing what they say."""

import re

from untilt.data.answers import LETTERS
from untilt.data.questions import Question

Order = tuple[int, ...]
"""For each position, the index of the option that stands there."""

# An option about all the others keeps its place, and the others move around it.
ABOUT_THE_REST = re.compile(
    r"\b(of the|the|options?|answers?|choices?|all|none|both|neither) (above|preceding|foregoing|below)\W*"
    r"($|(are|is|options?|answers?|choices?|statements?|reasons?)\b)"
    r"|^\W*(all|none|both|neither|any|either) of (these|them|those|the (options|answers|choices|others|following))\b"
    r"|\b(all|none|both|neither|any|either) of the (above|below)\b",
    re.IGNORECASE,
)
# An option made only of labels and linking words, as in "Both (a) and (c) are true".
LINKS = {"and", "or", "nor", "both", "either", "neither", "only", "not", "but", "all", "of", "the", "above"}
LINKS |= {"option", "options", "answer", "answers", "choice", "choices", "is", "are", "true", "correct", "false"}


def cyclic_orders(question: Question) -> list[Order]:
    """Every rotation of the options that are free to move. The first is the order as given.

    They come again for each further view of the picture.
    """
    count = len(question.options)
    free = free_positions(question)
    rotations = (dict(zip(free, free[shift:] + free[:shift], strict=True)) for shift in range(max(len(free), 1)))
    return [tuple(moved.get(position, position) for position in range(count)) for moved in rotations] * (
        1 + len(question.views)
    )


def free_positions(question: Question) -> Order:
    count = len(question.options)
    pinned: set[int] = set()
    for position, option in enumerate(question.options if question.style == "choice" else ()):
        if named := _named_positions(option, position, count):
            pinned |= {position, *named}
        elif ABOUT_THE_REST.search(option):
            # What stands on one side of "all of the above" must stay on that side.
            pinned |= set(range(position + 1) if "below" in option.lower() or not position else range(position, count))
    return tuple(position for position in range(count) if position not in pinned)


def _named_positions(option: str, own: int, count: int) -> set[int]:
    words = re.findall(r"\w+", option.lower())
    labels = [word for word in words if word not in LINKS]
    letters = list(LETTERS[:count].lower())
    if not set(labels) <= set(letters) or len(words) < 2:
        return set()
    named = {letters.index(label) for label in labels}
    return set() if own in named else named
