"""Where some heads look."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.model import Head, HeadName, Model, load
from untilt.model.attention import patterns
from untilt.model.cache import before_and, spelt, tokens_of
from untilt.report.drawable import Drawable
from untilt.report.wording import Report
from untilt.settings import Settings

from .scan import Scan

LEADERS = 4


class _Heads(Settings):
    heads: list[HeadName] = Field(min_length=1)


class AttentionPatterns(Drawable):
    """`found[head]` is `[query, key]`: how much each token attends to each other."""

    def __init__(self, tokens: list[str], found: dict[str, dict[Head, Float[Tensor, "query key"]]]) -> None:
        self.tokens, self._found = tokens, found
        self.patterns, self.unedited = [*found.values()][-1], next(iter(found.values()))

    def __getitem__(self, head: Any) -> Float[Tensor, "query key"]:
        return self.patterns[_Heads.parse({"heads": [head]}).heads[0]]

    def to_json(self) -> Report:
        def attended(head: Head) -> str:
            share, place = self.patterns[head][-1].max(-1)
            return f"head {head} most to {self.tokens[place]!r} ({share:.0%})"

        grids = [
            {
                "title": f"Where head {head} attends",
                "caption": "Each row is a token, and sums to 1.",
                "x": "key",
                "y": "query",
                "columns": self.tokens,
                "rows": self.tokens,
                "panels": {when: {"values": own[head].tolist()} for when, own in self._found.items()},
            }
            for head in self.patterns
        ]
        return {"summary": f"From the last token: {', '.join(map(attended, self.patterns))}.", "grids": grids}


def attention_patterns(model: Any, text: str, heads: Scan | Iterable[Any] | str) -> AttentionPatterns:
    """Under an edit, the result also has the `unedited` patterns, and draws both.

    Args:
        heads: As in `["4.3", (10, 9)]`, or what `locate` found, of which the four leaders are taken.
    """
    named = heads.top_heads(LEADERS) if isinstance(heads, Scan) else [heads] if isinstance(heads, str | Head) else heads
    chosen, target = _Heads.parse({"heads": list(named)}).heads, Model.required(load(model), "attention_patterns")
    for head in chosen:
        target.architecture.check_head(*head)
    [tokens] = tokens_of(target, [text])

    def look() -> dict[Head, Tensor]:
        by_layer = patterns(target, tokens, {head.layer for head in chosen})
        return {head: by_layer[head.layer][head.head].clone() for head in chosen}

    return AttentionPatterns(spelt(target, tokens), before_and(target, look(), look))
