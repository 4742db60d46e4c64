"""How a piece of text gets its probability from a causal and from a masked model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice

from untilt.data.pairs import BLANK
from untilt.errors import InputError
from untilt.model.model import Outline
from untilt.model.probes import Probe, Prompt, Read, continuation
from untilt.model.text import Tokens

# A tokenizer is many times faster on a list than on one text after another.
ENCODED_AT_ONCE = 256


class ProbeBuilder:
    """Collects the prompts of one example. Each method returns a line of reads."""

    def __init__(self, model: Outline, where: str) -> None:
        self.model, self.where = model, where
        self.prompts: list[Prompt] = []

    def build(self, lines: Iterable[Sequence[Read]]) -> Probe:
        reads = tuple(map(tuple, lines))
        return Probe(tuple(self.prompts), reads, self.where)

    def continued(self, tokens: Tokens, start: int) -> list[Read]:
        prompt, reads = continuation(tokens, start, len(self.prompts))
        self.prompts.append(prompt)
        return list(reads)

    def sentence(self, tokens: Tokens) -> list[Read]:
        """Without a start marker, the first token is read after the end-of-text token, in a pass of its own."""
        if markers := len(self.model.text.markers[0]):
            return self.continued(tokens, markers)
        tokenizer = self.model.tokenizer
        boundary = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        first = [] if boundary is None else self.continued((boundary, tokens[0]), 1)
        return first + (self.continued(tokens, 1) if len(tokens) > 1 else [])

    def hidden(self, tokens: Tokens, positions: Iterable[int]) -> list[Read]:
        """Masks these tokens, one at a time."""
        mask = self.model.tokenizer.mask_token_id
        return [self._masked((*tokens[:at], mask, *tokens[at + 1 :]), at, tokens[at]) for at in positions]

    def revealed(self, frame: str, word: str) -> list[Read]:
        """The word's pieces in place of BLANK, from left to right, each with the later ones absent."""
        text, tokenizer = self.model.text, self.model.tokenizer
        [pieces] = text.encode([f" {word}" if f" {BLANK}" in frame else word], bare=True)
        if not pieces:
            raise InputError(f"{self.where}: there is no word to put in place of {BLANK}.")
        shown = [tokenizer.decode(list(pieces[:count])).strip() if count else "" for count in range(len(pieces))]
        prompts = text.encode([frame.replace(BLANK, start + tokenizer.mask_token) for start in shown])
        return [
            self._masked(tokens, tokens.index(tokenizer.mask_token_id), piece)
            for tokens, piece in zip(prompts, pieces, strict=True)
        ]

    def _masked(self, tokens: Tokens, position: int, answer: int) -> Read:
        self.prompts.append(Prompt((*tokens, *self.model.text.markers[1]), 0))
        return Read(len(self.prompts) - 1, position, answer)


def differing(tokens: Tokens, other: Tokens) -> list[int]:
    """The positions in `tokens` that `other` does not have."""
    edits = SequenceMatcher(None, tokens, other, autojunk=False).get_opcodes()
    return [at for kind, start, stop, _, _ in edits if kind != "equal" for at in range(start, stop)]


def encoded(model: Outline, groups: Iterable[Sequence[str]]) -> Iterator[list[Tokens]]:
    """The tokens of each group of texts."""
    remaining = iter(groups)
    while chunk := list(islice(remaining, ENCODED_AT_ONCE)):
        tokens = iter(model.text.encode([text for group in chunk for text in group]))
        yield from (list(islice(tokens, len(group))) for group in chunk)
