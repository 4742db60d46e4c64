"""What the runner is asked: prompts, and the token probabilities to read from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .pictures import Shown
from .text import Tokens


class Prompt(NamedTuple):
    tokens: Tokens
    answer_from: int
    """The position of the last token that the user wrote. Steering acts from there on."""
    reply: Tokens = ()
    """What an encoder-decoder model has written so far. Its reads are at positions in this, counted from the start."""
    shown: Shown | None = None
    is_text: bool = False
    """Running text, in which a prompt could end at any token from `answer_from` on."""


class TokenLogProb(NamedTuple):
    """The log-probability of `token` in the model's output at one position of one of the prompts."""

    prompt: int
    position: int
    token: int


@dataclass(frozen=True)
class Query:
    """One example. What it reads forms a ragged table, which comes back padded with minus infinity."""

    prompts: tuple[Prompt, ...]
    reads: tuple[tuple[TokenLogProb, ...], ...] = ()
    where: str = "An example"
    """The example's place in its file, for messages."""

    @property
    def shown(self) -> Shown | None:
        return self.prompts[0].shown

    @property
    def longest(self) -> int:
        return max(len(prompt.tokens) for prompt in self.prompts)


def continuation(tokens: Tokens, start: int, prompt: int = 0) -> tuple[Prompt, tuple[TokenLogProb, ...]]:
    """Reads `tokens[start:]` as a causal model would generate them. The final token need not be run."""
    reads = tuple(TokenLogProb(prompt, position - 1, tokens[position]) for position in range(start, len(tokens)))
    return Prompt(tokens[:-1], answer_from=start - 1), reads
