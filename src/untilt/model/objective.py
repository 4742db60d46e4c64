"""How each kind of model is asked about text: from left to right, through a mask, or through its decoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from .queries import Prompt, Query, TokenLogProb, continuation
from .text import Text, Tokens

# A masked model is scored on every token, with one in so many hidden in each pass.
MASK_STRIDE = 8
WHERE = "The guard's text"


@dataclass(frozen=True)
class Causal:
    text: Text
    sees_ahead: ClassVar[bool] = False
    """Whether later tokens bear on a token's activations."""
    share_scored: ClassVar[float] = 1
    """How much of a budget of tokens it can afford to score."""

    @property
    def closing(self) -> Tokens:
        """The marker that must end a whole text."""
        return self.text.markers[1] if self.sees_ahead else ()

    def scored(self, window: Tokens, start: int) -> Query:
        """The loss that the model was trained with, token by token. Only a causal model has a use for `start`."""
        prompt, reads = continuation(window, start)
        return Query((prompt._replace(is_text=True),), (reads,), WHERE)

    def predicting(self, window: Tokens, number: int) -> Query:
        """One pass, with a read at each place where the model makes a prediction."""
        return Query((Prompt(window, 0),), (tuple(TokenLogProb(0, at, 0) for at in range(len(window))),), WHERE)

    def next_word(self, tokens: Tokens) -> Prompt:
        """Its `answer_from` is where the word after `tokens` is predicted."""
        return Prompt(tokens, len(tokens) - 1)


class Masked(Causal):
    sees_ahead, share_scored = True, 0.5

    def scored(self, window: Tokens, start: int) -> Query:
        inner = range(len(self.text.markers[0]), len(window) - len(self.closing))
        passes = [inner[offset::MASK_STRIDE] for offset in range(min(MASK_STRIDE, len(inner)))]
        reads = tuple(TokenLogProb(number, at, window[at]) for number, hidden in enumerate(passes) for at in hidden)
        return Query(tuple(self._hiding(window, hidden) for hidden in passes), (reads,), WHERE)

    def predicting(self, window: Tokens, number: int) -> Query:
        hidden = range(len(window))[1 + number % min(MASK_STRIDE, len(window) - 2) : -1 : MASK_STRIDE]
        return Query((self._hiding(window, hidden),), (tuple(TokenLogProb(0, at, 0) for at in hidden),), WHERE)

    def next_word(self, tokens: Tokens) -> Prompt:
        [ending] = self.text.encode([" ..."], bare=True)  # without it, the model would only ever end the sentence
        return Prompt((*tokens, self.text.tokenizer.mask_token_id, *ending, *self.closing), len(tokens))

    def _hiding(self, window: Tokens, hidden: range) -> Prompt:
        mask = self.text.tokenizer.mask_token_id
        return Prompt(tuple(mask if at in hidden else token for at, token in enumerate(window)), 0)


class EncoderDecoder(Causal):
    sees_ahead = True

    def scored(self, window: Tokens, start: int) -> Query:
        """The encoder reads the first half, and the decoder writes the second."""
        middle = (len(window) + 1) // 2
        rest = window[middle : len(window) - len(self.closing)] or window[-1:]
        reads = tuple(TokenLogProb(0, position, token) for position, token in enumerate(rest))
        return Query((Prompt((*window[:middle], *self.closing), 0, rest[:-1]),), (reads,), WHERE)


OBJECTIVES = {"causal": Causal, "masked": Masked, "encoder-decoder": EncoderDecoder}
