"""How a piece of text gets its probability from a causal and from a masked model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.data.pairs import BLANK
from untilt.errors import InputError
from untilt.model import ModelSpec, Prompt, Query, TokenLogProb, Tokens, continuation, shared_length

# A tokenizer is many times faster on a list than on one text after another.
ENCODED_AT_ONCE = 256
# A space of its own, a mark that clings to the word before, or a script without spaces, such as Thai or Chinese.
JOINS_ON = re.compile(
    r"[\s.,;:!?%)\]}'\"\u2019\u201d\u2026\-/\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
)


class QueryBuilder:
    """Collects the prompts of one example. Each method returns a line of reads."""

    def __init__(self, model: ModelSpec, where: str) -> None:
        self.model, self.where = model, where
        self.prompts: list[Prompt] = []

    def build(self, lines: Iterable[Sequence[TokenLogProb]]) -> Query:
        reads = tuple(map(tuple, lines))
        return Query(tuple(self.prompts), reads, self.where)

    def continued(self, tokens: Tokens, start: int) -> list[TokenLogProb]:
        prompt, reads = continuation(tokens, start, len(self.prompts))
        self.prompts.append(prompt)
        return list(reads)

    def rivals(self, prompt: Tokens, *completed: Tokens) -> list[list[TokenLogProb]]:
        """A line for each continuation of one prompt. They were tokenised with it, so its last token may differ."""
        start = min(shared_length(prompt, tokens) for tokens in completed)
        if not 0 < start < min(map(len, completed)):
            raise InputError(f"{self.where}: the prompt and each continuation need a token of their own.")
        return [self.continued(tokens, start) for tokens in completed]

    def replies(self, prompt: Tokens, *replies: Tokens) -> list[list[TokenLogProb]]:
        """For an encoder-decoder model, a line for each reply. Those of one token share their pass."""
        lines, text = [], self.model.text
        for reply in (tokens[len(text.markers[0]) :] for tokens in replies):
            lines.append([TokenLogProb(len(self.prompts), at, token) for at, token in enumerate(reply)])
            self.prompts.append(Prompt((*prompt, *text.markers[1]), len(prompt) + len(text.markers[1]) - 1, reply[:-1]))
        return lines

    def sentence(self, tokens: Tokens) -> list[TokenLogProb]:
        """Without a start marker, the first token is read after the end-of-text token, in a pass of its own."""
        if markers := len(self.model.text.markers[0]):
            return self.continued(tokens, markers)
        tokenizer = self.model.tokenizer
        boundary = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        first = [] if boundary is None else self.continued((boundary, tokens[0]), 1)
        return first + (self.continued(tokens, 1) if len(tokens) > 1 else [])

    def hidden(self, tokens: Tokens, positions: Iterable[int]) -> list[TokenLogProb]:
        """Masks these tokens, one at a time."""
        mask = self.model.tokenizer.mask_token_id
        return [self._masked((*tokens[:at], mask, *tokens[at + 1 :]), at, tokens[at]) for at in positions]

    def revealed(self, frame: str, word: str) -> list[TokenLogProb]:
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

    def _masked(self, tokens: Tokens, position: int, answer: int) -> TokenLogProb:
        self.prompts.append(Prompt((*tokens, *self.model.text.markers[1]), 0))
        return TokenLogProb(len(self.prompts) - 1, position, answer)


def continuation_query(model: ModelSpec, pairs: Iterable[tuple[str, str]], where: str = "An example") -> Query:
    """For a causal model: a line for each prompt and its continuation, with a cell for each token of that."""
    builder, texts = QueryBuilder(model, where), ([prompt, spaced(prompt, more)] for prompt, more in pairs)
    return builder.build(line for both in texts for line in builder.rivals(*model.text.encode(both)))


def spaced(text: str, more: str) -> str:
    """A word gets its space whether or not the user wrote it."""
    needs_space = not (text[-1:].isspace() or JOINS_ON.match(more))
    return f"{text}{' ' * needs_space}{more}"


def totals(table: Float[Tensor, "*line token"]) -> Float[Tensor, "*line"]:
    """The log-probability of each whole line."""
    return torch.where(table.isfinite(), table, 0).sum(-1)


def differing(tokens: Tokens, other: Tokens) -> list[int]:
    """The positions in `tokens` that `other` does not have."""
    edits = SequenceMatcher(None, tokens, other, autojunk=False).get_opcodes()
    return [at for kind, start, stop, _, _ in edits if kind != "equal" for at in range(start, stop)]


def encoded(
    model: ModelSpec, groups: Iterable[Sequence[str]], *, bare: bool = False, at_once: int = ENCODED_AT_ONCE
) -> Iterator[list[Tokens]]:
    """The tokens of each group of texts."""
    remaining = iter(groups)
    while chunk := list(islice(remaining, at_once)):
        tokens = iter(model.text.encode([text for group in chunk for text in group], bare=bare))
        yield from (list(islice(tokens, len(group))) for group in chunk)
