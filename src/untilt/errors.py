"""The failures that untilt explains to the user, each with its exit code."""

import difflib
from collections.abc import Iterable


class UntiltError(Exception):
    """A failure whose message is meant for the user."""

    exit_code = 1


class InputError(UntiltError, ValueError):
    """A recipe, file, model or argument that cannot be used."""

    exit_code = 2


class GuardError(UntiltError):
    """An edit that damages the model more than the guard allows."""

    exit_code = 3


class GuardWarning(UserWarning):
    """An edit was made as it was asked for, and breaks the guard."""


class NumericalError(UntiltError, ArithmeticError):
    """A value that is not finite, or two computations that should agree and do not."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, or else all of them."""
    choices = list(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """A library's message without the pages of advice that often follow it."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
