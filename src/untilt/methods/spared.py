"""Subjects that an edit should leave alone. Only their keys are used."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence

from untilt.biases.language import SubjectBias
from untilt.data.swaps import gendered_nouns
from untilt.methods.requests import Request
from untilt.model.model import Outline
from untilt.model.probes import Probe, Prompt

NAMES = (
    "Anna",
    "Brazil",
    "Carlos",
    "Central",
    "Denver",
    "Irish",
    "Kumar",
    "Morgan",
    "Polish",
    "Royal",
    "Sony",
    "Tokyo",
)
LEADS = ("", "It was late. ")
LOOK_ALIKES_EACH = 2
# Many subjects keep each other apart, and leave little room for more keys.
MAX_LOOK_ALIKES = 256


def definitional(model: Outline, bias: SubjectBias) -> list[Request]:
    """Words whose gender is no bias: an edit of "he" against "she" must leave a queen as she is."""
    own = {subject for subject in bias.subjects() if subject}
    words = sorted(word for word in {*gendered_nouns(), *own} if bias.is_definitional(word))
    return _key_requests(model, [f"The {word}" for word in words])


def look_alikes(model: Outline, requests: Sequence[Request]) -> list[Request]:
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


def _key_requests(model: Outline, names: Sequence[str]) -> list[Request]:
    after = model.text.markers[1] if model.architecture.kind == "masked" else ()
    requests = []
    for name in names:
        encoded = model.text.encode([lead + name for lead in LEADS])
        probe = Probe(tuple(Prompt((*tokens, *after), 0) for tokens in encoded))
        requests.append(Request(name, probe, tuple(len(tokens) - 1 for tokens in encoded), (0, 1)))
    return requests
