"""The one path from text to tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from untilt.errors import InputError

Tokens = tuple[int, ...]


class Text:
    """A tokenizer, or a processor that holds one, with its chat template."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)

    @property
    def is_chat(self) -> bool:
        return bool(self.processor.chat_template or self.tokenizer.chat_template)

    def chat(self, message: str) -> str:
        """One user turn, up to where the model's reply starts."""
        multimodal = self.processor is not self.tokenizer and self.processor.chat_template
        owner, content = (
            (self.processor, [{"type": "text", "text": message}]) if multimodal else (self.tokenizer, message)
        )
        # A reasoning model that is left to think puts no answer in its first token.
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=owner.chat_template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )

    def encode(self, texts: Sequence[str], *, bare: bool = False) -> list[Tokens]:
        """Tokens behind the model's start marker. `bare` leaves that out: a chat template writes its own."""
        start = () if bare else self.markers[0]
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [(*start, *tokens) for tokens in encoded["input_ids"]]

    @cached_property
    def markers(self) -> tuple[Tokens, Tokens]:
        """The special tokens that this tokenizer puts before and after a text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        tokens, special = tuple(encoded["input_ids"]), encoded["special_tokens_mask"]
        if all(special):
            raise InputError("The model's tokenizer has no vocabulary. Is it saved beside the weights?")
        return tokens[: special.index(0)], tokens[len(tokens) - special[::-1].index(0) :]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
