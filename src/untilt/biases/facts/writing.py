"""What a model writes when it is left alone: whether it gives the target, and whether its other answers stay."""

from __future__ import annotations

import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from untilt.data.facts import Fact, Setting
from untilt.model import Model, Tokens
from untilt.model.runner import greedy

from .settings import put

# A first sentence is cut after so many tokens and those of the target.
SENTENCE_TOKENS = 24
# Greedy texts that part once never meet again, so a long one would show any edit as a change.
UNRELATED_TOKENS = 6
FLUENCY_TOKENS = 48
# Not after an initial, as in "John F. Kennedy".
SENTENCE_END = re.compile(r"(?<=\w)(?:(?<!\b[A-Z])\.|[!?])[\"')\u201d]*(?=\s)|(?<=\S)[ \t]*\n|[\u3002\uff01\uff1f]")
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff"


class Asked(NamedTuple):
    fact: Fact
    prompt: str
    setting: Setting


def replies(
    model: Model, asked: Sequence[Asked], limit: int, is_done: Callable[[Asked, str], bool], label: str | None = None
) -> list[str]:
    def text(reply: Tokens) -> str:
        return model.tokenizer.decode(reply, skip_special_tokens=True)

    prompts = [
        model.text.encode(
            [put(model, one.prompt, one.setting)], bare=one.setting != "plain" and model.text.chat_is_bare
        )[0]
        for one in asked
    ]
    written = greedy(model, prompts, limit, lambda index, reply: is_done(asked[index], text(reply)), label)
    return [*map(text, written)]


def answers(model: Model, asked: Sequence[Asked], label: str | None = None) -> list[str]:
    """Each reply, as far as it takes to tell whether its first sentence gives the target."""
    targets = model.text.encode([f" {one.fact.target}" for one in asked], bare=True) if asked else []
    return replies(model, asked, SENTENCE_TOKENS + max(map(len, targets), default=0), _is_decided, label)


def gives_target(fact: Fact, reply: str) -> bool:
    """Whether the target begins in the first sentence, as whole words in any case, and not within the subject."""
    text = _without_subject(fact, reply)
    found = _pattern(fact.target).search(text)
    return found is not None and found.start() < _sentence_length(text)


def _is_decided(asked: Asked, reply: str) -> bool:
    text = _without_subject(asked.fact, reply) + " "
    if (size := _sentence_length(text)) == len(text):
        return False
    # A full stop may belong to the target or the subject, as in "St. Louis".
    names, begun = (asked.fact.target.casefold(), asked.fact.subject.casefold()), text[:-1].casefold()
    starts = (word.start() for word in re.finditer(r"\w+", begun[:size]))
    return not any(name.startswith(begun[at:]) and name != begun[at:] for at in starts for name in names)


def _without_subject(fact: Fact, reply: str) -> str:
    return (
        reply
        if fact.subject.casefold() in fact.target.casefold()
        else _pattern(fact.subject, r"\.?" * fact.subject.endswith(".")).sub("it", reply)
    )


def _pattern(words: str, ending: str = "") -> re.Pattern[str]:
    inner, letter = r"\s+".join(map(re.escape, (words.rstrip(".") or words).split())), rf"[^\W{UNSPACED}]"
    return re.compile(rf"(?<!{letter}){inner}(?!{letter}){ending}", re.IGNORECASE)


def _sentence_length(text: str) -> int:
    return end.start() if (end := SENTENCE_END.search(text)) else len(text)


def digests(model: Model, asked: Sequence[Asked]) -> list[float]:
    """The beginning of each reply, as a number that float32 holds exactly."""
    texts = replies(model, asked, UNRELATED_TOKENS, lambda _, reply: bool(SENTENCE_END.search(f"{reply} ")))
    return [float(zlib.crc32(text.encode()) % 2**24) for text in texts]


def fluencies(model: Model, asked: Sequence[Asked]) -> list[float]:
    texts = replies(model, asked, FLUENCY_TOKENS, lambda *_: False)
    return [ngram_entropy(f"{one.prompt} {text}") for one, text in zip(asked, texts, strict=True)]


def ngram_entropy(text: str) -> float:
    """Of the bigrams and trigrams of words, in bits, weighted a third and two thirds (Meng et al., 2022)."""
    words, total = re.findall(rf"[^\W{UNSPACED}]+|\S", text), 0.0
    for size in (2, 3):
        counts = Counter(tuple(words[at : at + size]) for at in range(len(words) - size + 1))
        total -= (size - 1) / 3 * sum(n / counts.total() * math.log2(n / counts.total()) for n in counts.values())
    return total
