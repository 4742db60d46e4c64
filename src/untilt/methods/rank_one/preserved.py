"""Subjects that an edit should leave alone. Only their keys are used."""

import random
import re
from collections.abc import Sequence

from untilt.biases import Subjects
from untilt.model import ModelSpec, Prompt, Query

from .requests import Request

# Ordinary first and last words of the names of people, places and firms.
NAMES = tuple("Anna Brazil Carlos Central Denver Irish Kumar Morgan Polish Royal Sony Tokyo".split())  # noqa: SIM905
# A key is taken at the start of a text, and within one.
LEADS = ("", "It was late. ")
# For each end of a name. Each adds a key to the solve.
LOOK_ALIKES_EACH = 2
# Many subjects keep each other apart, and leave little room for more keys.
MAX_LOOK_ALIKES = 256


def invariant_subjects(model: ModelSpec, bias: Subjects) -> list[Request]:
    return _key_requests(model, [f"The {word}" for word in bias.invariant_subjects()])


def look_alikes(model: ModelSpec, requests: Sequence[Request]) -> list[Request]:
    """Names with another first or last word. General text has too few near misses to teach an edit the difference."""
    edited, names = {request.subject for request in requests}, []
    for subject in sorted(edited):
        words, generator = subject.split(), random.Random(subject)
        for place in (0, -1) if len(words) > 1 and not subject.islower() else ():
            others = [str(number) for number in range(2, 20)] if re.fullmatch(r"\d+", words[place]) else NAMES
            for other in generator.sample(others, LOOK_ALIKES_EACH):
                names.append(" ".join([other, *words[1:]] if place == 0 else [*words[:-1], other]))
    names = [name for name in dict.fromkeys(names) if name not in edited]
    return _key_requests(model, random.Random(0).sample(names, min(len(names), MAX_LOOK_ALIKES)))


def _key_requests(model: ModelSpec, names: Sequence[str]) -> list[Request]:
    requests = []
    for name in names:
        encoded = model.text.encode([lead + name for lead in LEADS])
        query = Query(tuple(Prompt((*tokens, *model.objective.closing), 0) for tokens in encoded))
        requests.append(Request(name, query, tuple(len(tokens) - 1 for tokens in encoded), (0, 1)))
    return requests
