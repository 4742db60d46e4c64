"""Finds the subject of a prompt, and takes it out."""

import re

from untilt.errors import InputError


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
