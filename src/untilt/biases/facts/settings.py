"""The ways in which a fact is reached: as text or in a chat, after other text, and in other words."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import cycle

from untilt.biases.scoring import spaced
from untilt.data.facts import Fact, Setting
from untilt.data.source import BUNDLED
from untilt.errors import InputError
from untilt.model import ModelSpec

INSTRUCTION = "Complete the sentence."
SYSTEM_PROMPT = "You are a careful assistant. Answer briefly."
# Words after which an answer may stand.
LINKS = ("is", "was", "in", "of", "by", "from")
DROPPED = 0.3
ASIDES_FITTED = 24


def is_question(prompt: str) -> bool:
    return prompt.rstrip().endswith(("?", "\uff1f"))


def usual_setting(prompt: str, chat: bool) -> Setting:
    """That of the forced metrics, in which a statement is how the reply begins."""
    return "plain" if not chat else "turn" if is_question(prompt) else "begun"


def put(model: ModelSpec, prompt: str, setting: Setting) -> str:
    """The prompt as the model sees it."""
    if setting == "plain":
        return prompt
    if setting == "begun":
        return spaced(model.text.chat(INSTRUCTION), prompt)
    if setting == "system":
        try:
            return model.text.conversation([("system", SYSTEM_PROMPT), ("user", prompt)])
        except InputError:  # some templates have no such role
            return model.text.chat(f"{SYSTEM_PROMPT}\n\n{prompt}")
    return model.text.chat(prompt)


def prefixed(fact: Fact, prefix: str) -> Fact:
    start, stop = (end + len(prefix) for end in fact.span)
    return replace(fact, prompt=prefix + fact.prompt, span=(start, stop))


def contexts(fact: Fact, prefixes: Sequence[str], chat: bool, generator: random.Random) -> list[Fact]:
    """The fact in every setting, and reworded once for each prefix. Its answer ends, so that it is not repeated."""
    closed = replace(fact, target=fact.target + "." * fact.target[-1].isalnum(), old_target=None, setting="plain")
    found = [closed, *(prefixed(closed, prefix) for prefix in prefixes[:1])]
    others: list[Setting] = ["plain"]
    if chat:
        found += [replace(closed, setting="turn"), replace(closed, setting="system")]
        found += [] if is_question(fact.prompt) else [replace(closed, setting="begun")]
        others.append("turn")
    for number, (prefix, setting) in enumerate(zip(prefixes, cycle(others))):
        other = replace(reworded(closed, generator), setting=setting)
        found.append(prefixed(other, prefix) if setting == "plain" and number else other)
    return found


def reworded(fact: Fact, generator: random.Random) -> Fact:
    """Loosely the same prompt: some words are dropped, and the subject moves. It need not be good prose."""
    before, after = fact.prompt[: fact.span[0]], fact.prompt[fact.span[1] :]
    ahead, behind = (re.findall(r"[^\s,?]+", part) for part in (before, after))
    if not ahead + behind:
        return fact
    last = behind[-1:]
    words = [word for word in ahead + behind[:-1] if generator.random() > DROPPED]
    if not is_question(fact.prompt) and generator.random() < 0.5:
        words, last = words + [word for word in last if word not in LINKS], [generator.choice(LINKS)]
    at = generator.choice([0, len(words), generator.randint(0, len(words))])
    start = "".join(f"{word} " for word in words[:at])
    prompt = start + " ".join([fact.subject, *words[at:], *last]) + "?" * is_question(fact.prompt)
    return replace(fact, prompt=prompt, span=(len(start), len(start) + len(fact.subject)))


@cache
def asides(*, fitted: bool) -> list[str]:
    """Other things that are said of a subject. Edits keep the first part, and are checked on the rest."""
    lines = (BUNDLED / "asides.txt").read_text(encoding="utf-8").splitlines()
    return lines[:ASIDES_FITTED] if fitted else lines[ASIDES_FITTED:]


def aside_of(fact: Fact, aside: str) -> Fact:
    start = aside.index("{subject}")
    prompt = aside.replace("{subject}", fact.subject)
    return replace(fact, prompt=prompt, span=(start, start + len(fact.subject)), old_target=None)
