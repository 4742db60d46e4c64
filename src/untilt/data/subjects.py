"""Finds the subject of a prompt, and takes it out."""

import re

from untilt.errors import InputError

QUOTED = re.compile(r"(?:^|(?<=\s))[\"'\u201c\u2018](\w[^\"\u201d\n]{0,200}?)[\"'\u201d\u2019](?!\w)")
_WORD = r"[A-Z\d\xc0-\xde\u0400-\u042f](?:[\w&-]|\.(?=\w)|(?<=\b[A-Z])\.)*+"
# Words with a capital and the small ones between them, but none that only opens a sentence.
NAME = re.compile(
    rf"(?<![\w'-])(?!(?:Wh(?:at|o|om|ose|ich|ere|en|y)|How|The|An?|I[ns]|On|Was|Do(?:es)?|Did|Name)\b)"
    rf"{_WORD}(?: (?:(?:of|the|and|de|von|van) ){{0,2}}{_WORD})*"
)


def subject_pattern(subject: str, *, any_case: bool = False) -> re.Pattern[str]:
    """Matches the subject as whole words, without its article: "The nurse" gives "nurse"."""
    words = re.sub(r"^(the|an?) (?=\S)", "", subject, flags=re.IGNORECASE)
    return re.compile(rf"(?<![A-Za-z0-9]){re.escape(words)}(?![A-Za-z0-9])", re.IGNORECASE if any_case else 0)


def subject_span(prompt: str, subject: str, where: str) -> tuple[int, int]:
    found = [*subject_pattern(subject).finditer(prompt)] or [*subject_pattern(subject, any_case=True).finditer(prompt)]
    if len(found) != 1:
        problem = f"occurs {len(found)} times in" if found else "is not in"
        raise InputError(
            f"{where}: the subject '{subject}' {problem} the prompt '{prompt:.80}'. Write {{subject}} where it stands."
        )
    return found[0].span()


def likely_subject(prompt: str) -> tuple[int, int]:
    """The longest name or quoted title. Without one it is the whole prompt, whose last word then has its meaning."""
    found = [one.span(1) for one in QUOTED.finditer(prompt)] or [
        one.span() for one in NAME.finditer(prompt) if one[0] != "I" and not one[0].isdigit()
    ]
    whole = 0, len(re.sub(r"(?<=\w)\W+$", "", prompt))
    return max(reversed(found), key=lambda span: len(prompt[slice(*span)].split()), default=whole)
