"""ROME (Meng et al., 2022): a rank-one update of one MLP gives a subject a new meaning."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt

from untilt.model import MLP_OUT

from .method import PAPER, RankOne
from .paper import Paper
from .values import Descent

# Higher up, the keys of like things grow alike, and the edit leaks. Lower down, a key hardly knows the whole name.
DEPTH = 0.3


class Rome(RankOne):
    """One rank-one update for each subject, all in one MLP, each met exactly. For many subjects, use `memit`."""

    towards_an_answer = Descent(steps=12, learning_rate=0.25, decay=0.5, turns=3)
    paper = Paper((17 / 48, 17 / 48), MLP_OUT, clamp=3, one_at_a_time=True)  # its layer in GPT-2 XL
    paper_settings = PAPER | {"prefixes": 20}
    method: Literal["rome"] = "rome"
    layer: NonNegativeInt | None = None
    """The layer whose MLP is edited. By default, causal tracing finds it."""

    def _named_layers(self) -> list[int] | None:
        return None if self.layer is None else [self.layer]

    def _default_layers(self, carrying: int) -> list[int]:
        return [round(DEPTH * carrying)]
